"""The audit on rollouts from a real engine's own route."""

import json
import urllib.request

from endstop import audit_rollouts
from testbed.launch import serve
from tests.support.planted import Sampler, save_trained


def sglang_rows(url, prompts, **settings):
    body = {"input_ids": prompts, "sampling_params": settings, "return_logprob": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/generate", json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request) as reply:
        outputs = [each["meta_info"]["output_token_logprobs"] for each in json.load(reply)]
    return [
        {
            "prompt_token_ids": prompt,
            "token_ids": [token for _, token, _ in output],
            "logprobs": [logprob for logprob, _, _ in output],
        }
        for prompt, output in zip(prompts, outputs, strict=True)
    ]


def test_plain_sglangs_logprobs_are_tempered(tmp_path):
    folder, settings = save_trained(tmp_path / "model"), {"temperature": 0.7, "top_p": 0.9}
    with serve("sglang", folder, log=tmp_path / "log") as url:
        rows = sglang_rows(url, Sampler(folder).prompts(0), max_new_tokens=64, **settings)
    for claimed in ("raw", "processed"):
        [finding] = audit_rollouts(folder, rows, settings, logprobs_mode=claimed).findings
        assert (finding.cause, finding.fitted) == ("logprobs_mode", {"logprobs_mode": "tempered"})
    assert audit_rollouts(folder, rows, settings, logprobs_mode="tempered").findings == []

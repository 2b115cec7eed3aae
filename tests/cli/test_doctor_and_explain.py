import json

import pytest

from scripts import sampling_params_page
from tests.checkpoint.test_eos import A, B, C, write
from tests.support.models import smol_with_eos_zero

TURNS = "{% for m in messages %}TURN{% endfor %}"
CLOSED_BY_B = TURNS.replace("TURN", "<d>{{ m.content }}<b>\n")
GLM = TURNS.replace("TURN", "{{ '<b>' if m.role == 'user' else '<d>' }}{{ m.content }}")
GPT_OSS = TURNS.replace("TURN", "{{ m.content }}{{ '<b>' if loop.last else '<d>' }}")


@pytest.mark.parametrize(
    ("config", "generation", "eos_token", "template", "faults"),
    [
        pytest.param([A], [A, B], "<b>", CLOSED_BY_B, [], id="Llama 3"),
        pytest.param(B, [B, A], "<b>", CLOSED_BY_B, [], id="Qwen"),
        pytest.param(None, [A, B], "<a>", CLOSED_BY_B, [], id="Gemma 3"),
        pytest.param(A, [A, C, B], "<a>", CLOSED_BY_B + "<a>", [], id="Phi 3.5"),
        pytest.param(B, None, "<b>", CLOSED_BY_B.replace("<b>", " <b>"), [], id="Mistral"),
        pytest.param([A, B, C], [A, B, C], "<a>", GLM, [], id="GLM"),
        pytest.param(B, [B, A, C], "<b>", GPT_OSS, [], id="gpt-oss"),
        pytest.param(A, B, "<a>", CLOSED_BY_B, [], id="Kimi K2"),
        pytest.param(
            A, A, "<a>", CLOSED_BY_B, ["an end marker that stops nothing"], id="Llama 3 at launch"
        ),
        pytest.param(
            [A, B], A, "<a>", CLOSED_BY_B, ["an end marker that stops nothing"], id="config only"
        ),
        pytest.param(
            A, None, "<b>", CLOSED_BY_B, ["a grammar that cannot end"], id="a Qwen3.5 fine-tune"
        ),
    ],
)
def test_real_layouts(endstop, tmp_path, config, generation, eos_token, template, faults):
    write(
        tmp_path, {"eos_token_id": config}, generation and {"eos_token_id": generation}, eos_token
    )
    (tmp_path / "chat_template.jinja").write_text(template)
    done = endstop("doctor", tmp_path, "--json")
    report = json.loads(done.out)
    assert [each["name"] for each in report["remarks"] if each["severity"] == "fault"] == faults
    assert (report["end_marker"], done.status) == (B, len(faults))
    assert endstop("doctor", tmp_path, "--fix", tmp_path, "--overwrite").status == 0
    assert endstop("doctor", tmp_path).status == 0


def test_a_fix_overwrites_nothing_unasked(endstop, tmp_path):
    smol_with_eos_zero(tmp_path)
    assert "Fault: a grammar that cannot end" in endstop("doctor", tmp_path).out
    assert endstop("doctor", tmp_path, "--fix", tmp_path).status == 0
    assert json.loads((tmp_path / "generation_config.json").read_text()) == {"eos_token_id": [2, 0]}
    (tmp_path / "generation_config.json").write_text('{"top_p": 0.9}')
    done = endstop("doctor", tmp_path, "--fix", tmp_path)
    assert (done.status, (tmp_path / "generation_config.json").read_text()) == (2, '{"top_p": 0.9}')
    assert "gives top_p 0.9" in done.out
    assert "pad equals EOS" in done.out


def test_explain_shows_what_a_raw_value_does_and_what_is_sent(endstop, tmp_path):
    (tmp_path / "eval.yaml").write_text(
        "generation: {backend: vllm, top_k: -1, model_name: no/such}"
    )
    done = endstop("explain", tmp_path / "eval.yaml", "--backend", "trtllm")
    assert done.out.count("top_k=-1: native; sent as top_k=0. Sent raw: Raises ValueError") == 2


def test_explain_covers_every_path(endstop, probe_folder):
    flags = ["--top-k", 5, "--top-p", 0.5, "--regex", "a+", "--stop", "x", "--logprobs", 0]
    for model in ([], ["--model", probe_folder]):
        paths = json.loads(endstop("explain", *flags, *model, "--json").out)["paths"]
        assert len(paths) == 11
        refused = {path["backend"] for path in paths if path["payload"] is None}
        assert refused == {"megatron"}
    [sglang] = [path for path in paths if path["path"] == "POST /generate"]
    assert sglang["payload"]["sampling_params"]["stop_token_ids"] == [256, 258]
    assert {each["setting"]: each["status"] for each in sglang["settings"]}[
        "top_p"
    ] == "approximate"


def test_the_reference_page_is_not_stale():
    assert sampling_params_page.PAGE.read_text().startswith(sampling_params_page.generated())

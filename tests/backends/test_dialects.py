import pytest

from endstop import Request
from endstop.backends.adapters import OUTSIDE_ENGINES, load_adapter
from endstop.backends.outside.review import review
from endstop.backends.protocol import Job
from endstop.contract.params import SETTINGS
from endstop.prepare import prepare


def dialect_of(engine):
    return load_adapter(engine).dialect


@pytest.mark.parametrize("engine", OUTSIDE_ENGINES)
def test_every_entry_names_a_setting(engine):
    assert dialect_of(engine).settings.keys() == set(SETTINGS)


@pytest.mark.parametrize(
    ("engine", "mode", "settings", "departures"),
    [
        ("vllm", "raw", {"temperature": 1e-9}, {"temperature": "approximate"}),
        ("vllm", "raw", {"temperature": 2.5}, {"temperature": "refused"}),
        ("vllm", "processed", {"logprobs": 0}, {}),
        ("vllm", "raw", {"beam_width": 2}, {"beam_width": "refused"}),
        ("vllm", "processed", {"logprobs": 0, "logprobs_mode": "tempered", "temperature": 0.5}, {}),
        ("vllm", "processed", {"logprobs": 0, "min_tokens": 1}, {"logprobs_mode": "approximate"}),
        ("vllm", None, {"logprobs": 0}, {"logprobs_mode": "approximate"}),
        ("sglang", "tempered", {"logprobs": 0, "top_p": 0.5}, {}),
        ("sglang", "raw", {"logprobs": 0, "logit_bias": {1: 1}}, {"logprobs_mode": "approximate"}),
        ("sglang", "raw", {"bad_words": "ax", "top_p": 0.5}, {"bad_words": "approximate"}),
        ("sglang", "raw", {"bad_words": "a", "top_p": 0.5}, {}),
        ("megatron", "raw", {"top_k": 5, "top_p": 0.5}, {"top_p": "refused"}),
        ("megatron", "raw", {"top_k": 5, "top_p": 0.5, "greedy": True}, {}),
        ("megatron", "raw", {"min_tokens": 5}, {"min_tokens": "approximate"}),
        ("megatron", "raw", {"min_p": 0.1}, {"min_p": "refused"}),
        ("megatron", "raw", {"cache_salt": "a"}, {"cache_salt": "approximate"}),
        ("llamacpp", "raw", {"cache_salt": "a"}, {"cache_salt": "approximate"}),
        ("llamacpp", "raw", {"cache_salt": ""}, {}),
        ("trtllm", "raw", {"seed": 1, "greedy": True}, {}),
    ],
)
def test_verdicts(probe_checkpoint, engine, mode, settings, departures):
    sample = prepare(probe_checkpoint, 99, Request([1], **settings)).sample
    verdicts = [v for v in review(dialect_of(engine), Job(sample), mode) if v.support != "emulated"]
    assert {verdict.setting: verdict.support for verdict in verdicts} == departures
    assert all(verdict.reason and verdict.way_out for verdict in verdicts)

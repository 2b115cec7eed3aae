"""The suite's cases that a backend may refuse or call approximate. It must pass every other."""

_NOT_RAW = {"tempered logprobs", "processed logprobs"}
_OUTPUT_PENALTIES = {"presence_penalty counts the output", "frequency_penalty counts the output"}
_REPETITION = "repetition_penalty counts the prompt"
_TOP_LOGPROBS = {"top logprobs", "top logprobs beside an unlikely token"}
_SEED = "a seed replays its sample"
_SGLANG = {_REPETITION, "top_k before top_p", "raw logprobs", "processed logprobs"}
_TRTLLM = {"tempered logprobs", "prompt logprobs"}
_MEGATRON = {
    *(*_OUTPUT_PENALTIES, *_NOT_RAW, _REPETITION, "logit_bias", "min_p", "top_p before min_p"),
    *("top_k before top_p", *_TOP_LOGPROBS, "prompt logprobs", "grammar endings"),
    *("a grammar starts after the reasoning", "a grammar holds after the reasoning"),
}
DECLARED = {
    "local": set(),
    "vllm": {"top_p before min_p", *_NOT_RAW},
    "sglang": _SGLANG,
    "dynamo": {*_SGLANG, "logit_bias", "prompt logprobs"},
    "llamacpp": {*_OUTPUT_PENALTIES, *_NOT_RAW, "prompt logprobs"},
    "trtllm": _TRTLLM,
    "trtllm-serve": {*_TRTLLM, "processed logprobs", *_TOP_LOGPROBS},
    "megatron": _MEGATRON,
    "megatron-0.19": {*_MEGATRON, _SEED},
}


def surprises(findings, declared):
    """Silent differences, and exceptions that are not on the list or are on it for nothing."""
    findings = list(findings)
    assert len(findings) >= 90
    return [
        each
        for each in findings
        if (each.status in ("refused", "approximate")) != bool({each.name, each.group} & declared)
        or each.status in ("differs", "left out")
        or (each.status == "refused" and "backend refuses" not in each.actual)  # another error
    ]

"""What each engine does by itself with a value. `explain` and the reference page read this."""

from typing import Any

from endstop.contract.layers import FILTERS

UNAIDED = {
    "vllm": {
        "top_k null": "The checkpoint's value on OpenAI routes; an error elsewhere",
        "top_k -1": "Off",
        "top_k 0": "Off",
        "greedy": "Greedy at temperature 0, where it refuses n above 1",
        "filters": "Applies temperature, min-p, top-k, then top-p on what is left",
        "logprobs": "Raw, or processed for the whole engine; at most 20",
        "stop": "Up to 4. Misses a special token's text. Equal ends go by list order",
        "stop_token_ids": "Up to 128, and kept under ignore_eos",
        "min_tokens": "Bans EOS even under ignore_eos",
        "omitted": "OpenAI routes take generation_config.json's values; 16 tokens on completions",
    },
    "sglang": {
        "top_k null": "Off, but a 400 on /v1/completions",
        "top_k -1": "Off",
        "top_k 0": "Refused, unless temperature is 0",
        "greedy": "Temperature 0 becomes temperature 1 with top_k 1",
        "filters": "Applies temperature, then each filter on the uncut distribution",
        "logprobs": "After temperature, bias and grammar, before the filters",
        "stop": "Up to 32. Within a token, list order wins",
        "stop_token_ids": "Dropped under ignore_eos, and masked by a grammar",
        "min_tokens": "Stop strings still end the request inside it",
        "omitted": "Chat takes generation_config.json's values; 128 tokens, or 16 on completions",
    },
    "trtllm": {
        "top_k null": "Off, or greedy if temperature and top_p are null too; refused over HTTP",
        "top_k -1": "Raises ValueError",
        "top_k 0": "Off",
        "greedy": "Greedy at temperature 0, top_k 1, top_p 0 or min_p 1",
        "filters": "Top-k and top-p may be combined",
        "logprobs": "Raw after bias and penalties, or processed in Python; 0 gives none over HTTP",
        "stop": "One tokenization stops the engine. Any other cuts the text, and the ids run on",
        "stop_token_ids": "Stripped from the ids, and dropped under ignore_eos",
        "min_tokens": "Bans end_id alone",
        "omitted": "Python: greedy and 32 tokens. HTTP: temperature 1 and the rest of the context",
    },
    "megatron": {
        "top_k null": "The server's default, then the checkpoint's",
        "top_k -1": "Off",
        "top_k 0": "Off",
        "greedy": "Greedy is top_k 1. In Python, 0.19 divides by a temperature of 0",
        "filters": "Top-k with top-p fails an assertion in the torch sampler. No min-p",
        "logprobs": "Raw, or processed for the whole engine; over HTTP the list starts with a null",
        "stop": "One tokenization only, and its ids and logprobs are stripped",
        "stop_token_ids": "From 0.21; ignored by 0.19's server",
        "min_tokens": "Ignored",
        "omitted": "The server's defaults, then generation_config.json's; 16 tokens on completions",
    },
    "dynamo": {
        "top_k null": "Left to the worker",
        "top_k -1": "Off",
        "top_k 0": "Off",
        "greedy": "Temperature 0 goes to the worker. nvext.greed_sampling samples",
        "filters": "As in the worker",
        "logprobs": "As in the worker",
        "stop": "Up to 32. List order wins. Misses special tokens. Dropped under ignore_eos",
        "stop_token_ids": "Up to 32, and dropped under ignore_eos",
        "min_tokens": "May pass over a stop token and leave it in the ids",
        "omitted": "Left to the worker",
    },
    "llamacpp": {
        "top_k null": "40",
        "top_k -1": "Off",
        "top_k 0": "Off",
        "greedy": "Greedy at temperature 0",
        "filters": "Applies top-k, top-p, min-p, and temperature last",
        "logprobs": "Raw, but missing inside a character and at a stop",
        "stop": "The earliest start wins. Misses a special token's text",
        "stop_token_ids": "Ignored",
        "min_tokens": "Ignored",
        "omitted": "Temperature 0.8, top_k 40, top_p 0.95, min_p 0.05 and no token limit",
    },
}


def unaided_topic(setting: str, value: Any) -> str:
    """The key that tells what becomes of this value, if any does."""
    if setting == "top_k" and value in (-1, 0):
        return f"top_k {value}"
    if (setting, value) in [("temperature", 0), ("top_k", 1), ("greedy", True)]:
        return "greedy"
    if setting in FILTERS and value not in (0, 1):
        return "filters"
    return "logprobs" if setting == "logprobs_mode" else setting

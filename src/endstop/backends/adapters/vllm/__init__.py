"""vLLM: `AsyncLLM` in process, and `vllm serve` by its token route or by /v1/completions."""

from endstop.backends.adapters.vllm.dialects import DIALECT, MIN_P_WITH_TOP_P
from endstop.backends.adapters.vllm.in_process import InProcess
from endstop.backends.adapters.vllm.server import Server
from endstop.backends.outside.adapter import Adapter, RawApi

__all__ = ["ADAPTER", "DIALECT", "MIN_P_WITH_TOP_P"]

RAW_API = RawApi(
    owners=("vllm", "endstop"),
    renamed={"thinking_budget": "thinking_token_budget"},
    later_settings=("thinking_budget", "repetition_detection"),
    added=lambda _: {"return_token_ids": True},
    constraint=lambda name, value: {"structured_outputs": {name.removesuffix("_schema"): value}},
)
UNAIDED = {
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
}
ADAPTER = Adapter(DIALECT, Server, InProcess, RAW_API, UNAIDED)

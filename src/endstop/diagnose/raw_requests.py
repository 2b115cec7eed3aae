"""How a user would write settings for each engine's own /v1/completions, and what never to send."""

import json
import re
from typing import Any

from endstop.contract.params import CONSTRAINTS
from endstop.diagnose.subject import LeftOutError, Settings

ANY_SERVER = "openai"
_RENAMED = {
    "sglang": {"include_stop_str_in_output": "no_stop_trim", "grammar": "ebnf"},
    "llamacpp": {"repetition_penalty": "repeat_penalty"},
    "dynamo": {"json_schema": "guided_json"}
    | {c: f"guided_{c}" for c in ("regex", "grammar", "choice")},
}
_ASKS_FOR_IDS: dict[str, dict[str, Any]] = {
    "vllm": {"return_token_ids": True},
    "sglang": {"return_token_ids": True},
    "dynamo": {"nvext": {"extra_fields": ["completion_token_ids"]}},
}


def raw_body(backend: str, settings: Settings, vocab_size: int) -> dict[str, Any]:
    """Raises `LeftOutError` for what the engine has no field for, or what is known to crash it."""
    if danger := _danger(backend, settings, vocab_size):
        maybe = ", and the server's kind is not known" * (backend == ANY_SERVER)
        raise LeftOutError(f"not sent: {danger}{maybe}")
    body = dict(settings)
    if "logprobs_mode" in body and body.pop("logprobs_mode") != "raw":
        raise LeftOutError("a request cannot choose the mode")
    if body.get("logprobs") == 0:
        body["logprobs"] = 1  # several read 0 as none
    if body.get("logit_bias"):
        body["logit_bias"] = {str(token): bias for token, bias in body["logit_bias"].items()}
    if backend == "megatron" and body.get("top_p", 1) == 1:
        body["top_p"] = 0.0  # its way to say off; 0.19 fails an assertion on 1 beside top_k
    if constraint := next((name for name in CONSTRAINTS if name in body), None):
        body |= _constraint(backend, constraint, body.pop(constraint))
    renamed = _RENAMED.get(backend, {})
    return {renamed.get(name, name): value for name, value in body.items()} | _ASKS_FOR_IDS.get(
        backend, {}
    )


def _danger(backend: str, settings: Settings, vocab_size: int) -> str | None:
    """An unknown server may be any of these engines."""
    constrained = any(name in settings for name in CONSTRAINTS)
    top_k, top_p = settings.get("top_k") or 0, settings.get("top_p", 1)
    dangers = [
        ("megatron", top_k > 0 and top_p < 1, "top_k with top_p stops Megatron's engine"),
        ("megatron", top_k >= vocab_size, "a top_k over the vocabulary stops Megatron's engine"),
        ("megatron", "prompt_logprobs" in settings, "they fail an assertion in Megatron"),
        ("llamacpp", constrained and settings.get("ignore_eos"), "it ends llama.cpp's process"),
        ("sglang", "choice" in settings and settings.get("min_tokens"), "SGLang has no token left"),
        ("dynamo", "choice" in settings and settings.get("min_tokens"), "SGLang has no token left"),
    ]
    return next(
        (why for engine, applies, why in dangers if applies and backend in (engine, ANY_SERVER)),
        None,
    )


def _constraint(backend: str, name: str, value: Any) -> dict[str, Any]:
    if backend == "vllm":
        return {"structured_outputs": {name.removesuffix("_schema"): value}}
    if backend == "dynamo":
        return {name: value}
    if name == "choice":
        name, value = "regex", "|".join(map(re.escape, value))
    if backend == "sglang":
        return {name: json.dumps(value) if name == "json_schema" else value}
    if backend == "trtllm":
        kind, key = {"regex": ("regex", "regex"), "grammar": ("ebnf", "ebnf")}.get(
            name, ("json", "schema")
        )
        return {"response_format": {"type": kind, key: value}}
    if backend == "llamacpp" and name != "regex" and "Token(" not in value:
        return {name: value}
    raise LeftOutError(f"it has no known field for this {name}")

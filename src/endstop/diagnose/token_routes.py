"""The engines' own routes for token ids, which trainers use in place of /v1/completions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from endstop.backends.outside.adapter import Fields
from endstop.backends.outside.server_connection import token_id_in
from endstop.checkpoint import Checkpoint
from endstop.diagnose.subject import Answer


@dataclass(frozen=True)
class TokenRoute:
    """How a user would call one."""

    path: str
    body: Callable[[str | None, list[int], dict[str, Any]], Fields]  # model, prompt, settings
    answers: Callable[[Any, Checkpoint], list[Answer]]


def _vllm_body(model: str | None, prompt: list[int], settings: dict[str, Any]) -> Fields:
    return {"model": model, "token_ids": prompt, "sampling_params": settings}


def _vllm_answers(reply: Any, checkpoint: Checkpoint) -> list[Answer]:
    def token_id(entry: Fields) -> int:
        return entry["token_id"] if "token_id" in entry else token_id_in(entry["token"])

    def answer(choice: Fields) -> Answer:
        token_ids = choice["token_ids"]
        text = "".join(checkpoint.plain_texts.get(token, "") for token in token_ids)
        rows = (choice.get("logprobs") or {}).get("content") or ()
        tops = [{token_id(each): each["logprob"] for each in row["top_logprobs"]} for row in rows]
        return Answer(text, choice["finish_reason"], len(token_ids), token_ids, top_logprobs=tops)

    return list(map(answer, reply["choices"]))


def _sglang_body(model: str | None, prompt: list[int], settings: dict[str, Any]) -> Fields:
    body: dict[str, Any] = {"input_ids": prompt}
    if "logprobs" in settings:
        body |= {"return_logprob": True, "top_logprobs_num": settings.pop("logprobs")}
    if settings.pop("prompt_logprobs", None) is not None:
        body |= {"return_logprob": True, "logprob_start_len": 0}
    renamed = {"max_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}
    renamed["seed"] = "sampling_seed"
    return body | {"sampling_params": {renamed.get(k, k): value for k, value in settings.items()}}


def _sglang_answers(reply: Any, checkpoint: Checkpoint) -> list[Answer]:
    def answer(sample: Fields) -> Answer:
        meta, token_ids = sample["meta_info"], sample["output_ids"]
        tops = meta.get("output_top_logprobs") or ()
        return Answer(
            sample["text"],
            meta["finish_reason"]["type"],
            meta["completion_tokens"],
            token_ids,
            logprobs=[each[0] for each in meta.get("output_token_logprobs") or ()],
            top_logprobs=[{each[1]: each[0] for each in row} for row in tops],
            prompt_logprobs=[each[0] for each in (meta.get("input_token_logprobs") or ())[1:]],
        )

    return list(map(answer, reply if isinstance(reply, list) else [reply]))


TOKEN_ROUTES = {
    "vllm": TokenRoute("/inference/v1/generate", _vllm_body, _vllm_answers),
    "sglang": TokenRoute("/generate", _sglang_body, _sglang_answers),
}

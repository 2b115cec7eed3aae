"""An OpenAI-compatible server as it is: nothing is mended on the way there or back."""

import asyncio
import json
import shlex
from collections.abc import Coroutine
from typing import Any, TypeVar

from endstop.backends.outside.http_client import HttpClient
from endstop.checkpoint import Checkpoint
from endstop.contract.errors import EngineError, RefusedError
from endstop.diagnose.raw_requests import ANY_SERVER, raw_body
from endstop.diagnose.subject import Answer, LeftOutError, Settings

_T = TypeVar("_T")
_TIMEOUT_SECONDS = 120
_OWNERS = {
    "vllm": "vllm",
    "endstop": "vllm",
    "sglang": "sglang",
    "llamacpp": "llamacpp",
    "nvidia": "dynamo",
}


class RawServer:
    tells_stop_reason = False  # each engine spells it its own way, and some not at all

    def __init__(
        self,
        checkpoint: Checkpoint,
        url: str,
        backend: str | None,
        api_key: str | None,
        model: str | None,
    ) -> None:
        self.checkpoint, self.curl = checkpoint, ""
        self.approximate: list[str] = []
        self._http = HttpClient("The server", url, api_key, _TIMEOUT_SECONDS)
        self._runner = asyncio.Runner()
        self.url, self.backend, self._model = self._http.url, backend or ANY_SERVER, model
        self._finds_backend = backend is None

    def __enter__(self) -> "RawServer":
        try:
            listing = self._runner.run(self._http.optional("/v1/models")) or {}
        except BaseException:
            self.__exit__()
            raise
        cards = {card["id"]: card for card in listing.get("data") or ()}
        name = self.checkpoint.model
        self._model = self._model or (name if name in cards else next(iter(cards), name))
        if self._finds_backend:
            self.backend = _OWNERS.get(cards.get(self._model, {}).get("owned_by", ""), ANY_SERVER)
        return self

    def __exit__(self, *exception: object) -> None:
        self._runner.run(self._http.close())
        self._runner.close()

    def ask(self, prompt: list[int], settings: Settings, repeats: int = 1) -> list[Answer]:
        body = self._body(prompt, settings)

        async def replies() -> list[Any]:
            return await asyncio.gather(
                *(self._http.json("/v1/completions", body) for _ in range(repeats))
            )

        return [
            _answer([reply | {"choices": [choice]}], prompt, alone=len(reply["choices"]) == 1)
            for reply in self._run("/v1/completions", body, replies())
            for choice in reply["choices"]
        ]

    def ask_streamed(self, prompt: list[int], settings: Settings) -> Answer:
        body = self._body(prompt, settings) | {"stream": True}

        async def events() -> list[Any]:
            return [
                each async for read in self._http.events("/v1/completions", body) for each in read
            ]

        if not (received := self._run("/v1/completions", body, events())):
            raise RefusedError("The server does not stream.")
        answer = _answer(received, prompt, alone=False)
        answer.token_ids = answer.token_count = None  # streams differ on where they put ids
        return answer

    def derender(self, token_ids: list[int], settings: Settings, streamed: bool) -> str:
        route, text, state = "/v1/completions/derender", "", None
        shared = {
            "model": self._model,
            "completion_request": {"model": self._model, "prompt": [0], **settings},
        }
        steps = [[token] for token in token_ids] if streamed else [token_ids]
        for number, step in enumerate(steps, 1):
            choice = {
                "index": 0,
                "token_ids": step,
                "finish_reason": "stop" if number == len(steps) else None,
            }
            generated = {"request_id": "check", "choices": [choice]}
            own = {"stream": True, "generate_chunk": generated, "stream_state": state}
            body = shared | (own if streamed else {"generate_responses": [generated]})
            if (reply := self._run(route, body, self._http.optional(route, body))) is None:
                raise LeftOutError("it has no derender route")
            state = reply.get("stream_state")
            text += "".join(each["text"] for each in reply.get("chunk", reply)["choices"])
        return text

    def _body(self, prompt: list[int], settings: Settings) -> dict[str, Any]:
        own = raw_body(self.backend, settings, self.checkpoint.model_vocab_size)
        return {"model": self._model, "prompt": prompt, **own}

    def _run(self, route: str, body: dict[str, Any], request: Coroutine[Any, Any, _T]) -> _T:
        words = [
            "curl",
            "-s",
            self.url + route,
            "-H",
            "Content-Type: application/json",
            "-d",
            json.dumps(body),
        ]
        self.curl = shlex.join(words) + (
            ' -H "Authorization: Bearer $ENDSTOP_API_KEY"' * self._http.has_api_key
        )
        try:
            return self._runner.run(request)
        except EngineError as error:
            if error.status in (None, 401, 403):
                raise
            raise RefusedError(str(error)) from None


def _answer(events: list[Any], prompt: list[int], alone: bool) -> Answer:
    answer = Answer("", None, logprobs=[], top_logprobs=[])
    for event in events:
        for choice in event.get("choices") or ():
            answer.text += choice.get("text") or ""
            answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
            given = choice.get("token_ids") or choice.get("generation_token_ids")
            answer.token_ids = given or (event.get("nvext") or {}).get("completion_token_ids")
            _add_logprobs(answer, choice.get("logprobs") or {})
            if rows := choice.get("prompt_logprobs"):
                answer.prompt_logprobs = [
                    row[str(t)]["logprob"] for t, row in zip(prompt[1:], rows[1:], strict=False)
                ]
        if alone:
            answer.token_count = (event.get("usage") or {}).get("completion_tokens")
    return answer


def _add_logprobs(answer: Answer, logprobs: dict[str, Any]) -> None:
    assert answer.logprobs is not None
    assert answer.top_logprobs is not None
    chat_layout = logprobs.get("content") or ()  # llama.cpp's, even on this route
    answer.logprobs += logprobs.get("token_logprobs") or [each["logprob"] for each in chat_layout]
    for row in logprobs.get("top_logprobs") or [each["top_logprobs"] for each in chat_layout]:
        answer.top_logprobs.append(
            row if isinstance(row, dict) else {e["token"]: e["logprob"] for e in row or ()}
        )

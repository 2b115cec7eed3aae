"""An OpenAI-compatible server as it is: nothing is corrected on the way there or back."""

import asyncio
import json
import re
import shlex
from collections.abc import Coroutine
from typing import Any, TypeVar

from endstop.backends.adapters import OUTSIDE_ENGINES, load_adapter
from endstop.backends.outside.adapter import RawApi
from endstop.backends.outside.http_client import HttpClient
from endstop.backends.outside.server_connection import ServerOptions
from endstop.checkpoint import Checkpoint
from endstop.contract.errors import EngineError, RefusedError
from endstop.contract.params import CONSTRAINTS
from endstop.diagnose.case import LeftOutError, Trial
from endstop.diagnose.subject import Answer, Settings, derendered_text
from endstop.server.choice_delta import likeliest_by_text

_T = TypeVar("_T")
ANY_SERVER, _ROUTE = "openai", "/v1/completions"
_RAW_APIS = {name: load_adapter(name).raw_api for name in OUTSIDE_ENGINES}


class RawServer:
    """A server's own /v1/completions, as the contract suite's subject."""

    tells_stop_reason = False  # each engine spells it its own way, and some not at all

    def __init__(
        self, checkpoint: Checkpoint, url: str, backend: str | None, options: ServerOptions
    ) -> None:
        self.checkpoint, self.curl, self._options = checkpoint, "", options
        self.approximate: list[str] = []
        self._http = HttpClient("The server", url, options)
        self._runner = asyncio.Runner()
        self.url, self.backend = self._http.url, backend or ANY_SERVER
        self._model, self._finds_backend = options.served_model_name, backend is None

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
            owner = cards.get(self._model, {}).get("owned_by")
            known = [engine for engine, api in _RAW_APIS.items() if owner in api.owners]
            self.backend = known[0] if known else ANY_SERVER
        return self

    def __exit__(self, *exception: object) -> None:
        self._runner.run(self._http.close())
        self._runner.close()

    def ask(self, prompt: list[int], settings: Settings, repeats: int = 1) -> list[Answer]:
        body = self._body(prompt, settings)

        async def replies() -> list[Any]:
            return await asyncio.gather(*(self._http.json(_ROUTE, body) for _ in range(repeats)))

        whole = self._run(_ROUTE, body, replies())
        each = [(r | {"choices": [c]}, len(r["choices"]) == 1) for r in whole for c in r["choices"]]
        return [_answer([reply], prompt, alone) for reply, alone in each]

    def ask_streamed(self, prompt: list[int], settings: Settings) -> Answer:
        body = self._body(prompt, settings) | {"stream": True}

        async def events() -> list[Any]:
            return [each async for read in self._http.events(_ROUTE, body) for each in read]

        if not (received := self._run(_ROUTE, body, events())):
            raise RefusedError("The server does not stream.")
        answer = _answer(received, prompt, alone=False)
        answer.token_ids = answer.token_count = None  # streams differ on where they put ids
        return answer

    def derender(self, trial: Trial, streamed: bool) -> str:
        def post(body: dict[str, Any]) -> Any:
            route = "/v1/completions/derender"
            if (reply := self._run(route, body, self._http.optional(route, body))) is None:
                raise LeftOutError("it has no derender route")
            return reply

        token_ids = trial.expected.token_ids or []
        return derendered_text(post, self._model, token_ids, trial.settings, streamed)

    def _body(self, prompt: list[int], settings: Settings) -> dict[str, Any]:
        """Raises `LeftOutError` for what the engine has no field for, or is known to crash it."""
        api, is_unknown = _RAW_APIS.get(self.backend, RawApi()), self.backend == ANY_SERVER
        for each in _RAW_APIS.values() if is_unknown else [api]:
            if hazard := each.hazard(settings, self.checkpoint.model_vocab_size):
                raise LeftOutError(
                    f"not sent: {hazard}" + ", and the server's kind is not known" * is_unknown
                )
        body = {"model": self._model, "prompt": prompt, **settings}
        if body.pop("logprobs_mode", "raw") != "raw":
            raise LeftOutError("a request cannot choose the mode")
        if body.get("logprobs") == 0:
            body["logprobs"] = 1  # several read 0 as none
        for name in body.keys() & CONSTRAINTS:
            if (fields := api.constraint(name, body.pop(name))) is None:
                raise LeftOutError(f"it has no known field for this {name}")
            body |= fields
        return {api.renamed.get(k, k): value for k, value in body.items()} | api.added(body)

    def _curl(self, route: str, body: dict[str, Any]) -> str:
        """Secrets stay out of it: a header's value is a shell variable."""
        options, proxy = self._options, self._http.proxy
        words = ["curl", "-s", self.url + route, "-H", "Content-Type: application/json"]
        files = {"--cacert": options.ca_bundle, "--cert": options.client_cert}
        flags = files | {"--key": options.client_key, "--proxy": proxy and proxy.with_user(None)}
        words += [str(word) for pair in flags.items() if pair[1] for word in pair]
        shown = {"authorization": "Bearer $ENDSTOP_API_KEY"}
        shown |= {name.lower(): "$" + re.sub(r"\W", "_", name.upper()) for name in options.headers}
        headers = [f'-H "{name.title()}: {shown[name]}"' for name in self._http.headers]
        return " ".join([shlex.join([*words, "-d", json.dumps(body)]), *headers])

    def _run(self, route: str, body: dict[str, Any], request: Coroutine[Any, Any, _T]) -> _T:
        self.curl = self._curl(route, body)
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
            found = (api.token_ids(event, choice) for api in _RAW_APIS.values())
            answer.token_ids = next(filter(None, found), None)
            _add_logprobs(answer, choice.get("logprobs") or {})
            if rows := choice.get("prompt_logprobs"):
                scored = zip(prompt[1:], rows[1:], strict=False)
                answer.prompt_logprobs = [row[str(token)]["logprob"] for token, row in scored]
        if alone:
            answer.token_count = (event.get("usage") or {}).get("completion_tokens")
    return answer


def _add_logprobs(answer: Answer, logprobs: dict[str, Any]) -> None:
    assert answer.logprobs is not None
    assert answer.top_logprobs is not None
    chat_layout = logprobs.get("content") or ()  # llama.cpp's, even on this route
    answer.logprobs += logprobs.get("token_logprobs") or [each["logprob"] for each in chat_layout]
    for row in logprobs.get("top_logprobs") or [each["top_logprobs"] for each in chat_layout]:
        pairs = ((each["token"], each["logprob"]) for each in row or ())
        answer.top_logprobs.append(row if isinstance(row, dict) else likeliest_by_text(pairs))

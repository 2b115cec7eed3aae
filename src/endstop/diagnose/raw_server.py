"""An OpenAI-compatible server as it is: nothing is corrected on the way there or back."""

import asyncio
import copy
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
from endstop.contract.params import ABOVE_THE_BACKEND, CONSTRAINTS
from endstop.diagnose.case import LeftOutError, Trial
from endstop.diagnose.probe import PERIOD, Probe, is_probe
from endstop.diagnose.subject import Answer, Settings, derendered_text
from endstop.diagnose.token_routes import TOKEN_ROUTES, TokenRoute
from endstop.server.choice_delta import likeliest_by_text

_T = TypeVar("_T")
ANY_SERVER, _ROUTE = "openai", "/v1/completions"
_RAW_APIS = {name: load_adapter(name).raw_api for name in OUTSIDE_ENGINES}
_MAY_BE_SGLANG = ("sglang", "dynamo", ANY_SERVER)
_WITNESSES = 16  # requests at once, so that they reach each worker behind a router


class RawServer:
    """A server's own /v1/completions or token route, as the contract suite's subject."""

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
        self._token_route: TokenRoute | None = None  # in place of /v1/completions
        self._dies_of_min_p: bool | None = None
        self._is_endstop = False

    def __enter__(self) -> "RawServer":
        try:
            self._recognise()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _recognise(self) -> None:
        listing = self._runner.run(self._http.optional("/v1/models")) or {}
        cards = {card["id"]: card for card in listing.get("data") or ()}
        name = self.checkpoint.model
        self._model = self._model or (name if name in cards else next(iter(cards), name))
        owner = cards.get(self._model, {}).get("owned_by")
        self._is_endstop = owner == "endstop"
        if self._finds_backend:
            known = [engine for engine, api in _RAW_APIS.items() if owner in api.owners]
            self.backend = known[0] if known else ANY_SERVER
        is_unknown = self._finds_backend and self.backend == ANY_SERVER
        if (is_unknown or self.backend == "sglang") and self._is_sglang_behind_its_router():
            self.backend = "sglang"
            self._token_route = TOKEN_ROUTES["sglang"]  # the router takes ids on no other route

    def _is_sglang_behind_its_router(self) -> bool:
        """The router calls itself the model's owner, but passes /get_model_info to a worker."""
        is_router = "router_manager" in self._about("/get_server_info")
        return is_router and "is_generation" in self._about("/get_model_info")

    def _about(self, route: str) -> dict[str, Any]:
        """Empty if the server does not have the route, or keeps it from us."""
        try:
            reply = self._runner.run(self._http.json(route))
        except EngineError:
            return {}
        return reply if isinstance(reply, dict) else {}

    def by_token_route(self) -> "RawServer | None":
        """The same server by its route for token ids, if that is a second way in."""
        if self._token_route or self.backend not in TOKEN_ROUTES:
            return None
        other = copy.copy(self)
        other._token_route = TOKEN_ROUTES[self.backend]
        return other

    def __exit__(self, *exception: object) -> None:
        self._runner.run(self._http.close())
        self._runner.close()

    def ask(self, prompt: list[int], settings: Settings, repeats: int = 1) -> list[Answer]:
        body, route = self._body(prompt, settings), self._token_route
        path, post = (route.path, self._http.optional) if route else (_ROUTE, self._http.json)

        async def replies() -> list[Any]:
            return await asyncio.gather(*(post(path, body) for _ in range(repeats)))

        whole = self._run(path, body, replies())
        if route:
            if None in whole:
                raise LeftOutError(f"it has no {path}")
            return [each for reply in whole for each in route.answers(reply, self.checkpoint)]
        each = [(r | {"choices": [c]}, len(r["choices"]) == 1) for r in whole for c in r["choices"]]
        return [_answer([reply], prompt, alone) for reply, alone in each]

    def ask_streamed(self, prompt: list[int], settings: Settings) -> Answer:
        if self._token_route:
            raise LeftOutError("a token route's own stream is not read")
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
        if settings.get("min_p") and self._may_die_of_min_p():
            raise LeftOutError("not sent: min_p kills a deterministic SGLang 0.5, as this may be")
        body = dict(settings)
        if body.pop("logprobs_mode", "raw") != "raw":
            raise LeftOutError("a request cannot choose the mode")
        known = ABOVE_THE_BACKEND if self._is_endstop else api.later_settings
        if lacking := body.keys() & set(ABOVE_THE_BACKEND) - set(known):
            raise LeftOutError(f"it has no known field for {min(lacking)}")
        if body.get("logprobs") == 0:
            body["logprobs"] = 1  # several read 0 as none
        for name in body.keys() & CONSTRAINTS:
            if (fields := api.constraint(name, body.pop(name))) is None:
                raise LeftOutError(f"it has no known field for this {name}")
            body |= fields
        spelled = {api.renamed.get(name, name): value for name, value in body.items()}
        if self._token_route:
            return dict(self._token_route.body(self._model, prompt, spelled))
        return {"model": self._model, "prompt": prompt} | spelled | api.added(body)

    def _may_die_of_min_p(self) -> bool:
        if self._dies_of_min_p is None:
            self._dies_of_min_p = self.backend in _MAY_BE_SGLANG and self._may_be_deterministic_0x()
        return self._dies_of_min_p

    def _may_be_deterministic_0x(self) -> bool:
        info = self._about("/server_info") or self._about("/get_server_info")
        if "enable_deterministic_inference" in info:
            is_0x = str(info.get("version", "0.")).startswith("0.")
            return is_0x and bool(info["enable_deterministic_inference"])
        if not is_probe(self.checkpoint):
            return True
        # A front end hides the flags. That mode shows by giving unseeded requests one seed.
        settings = {"temperature": 1, "top_p": 1, "max_tokens": PERIOD}
        rolls = self.ask([Probe(self.checkpoint).die] * PERIOD, settings, _WITNESSES)
        return len({each.text for each in rolls}) < _WITNESSES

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

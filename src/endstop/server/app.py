"""The routes."""

import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import PurePath
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import Response

from endstop.async_llm import AsyncLLM
from endstop.chat import notices
from endstop.contract.errors import EndstopError, SettingError
from endstop.contract.names import quote
from endstop.contract.params import SETTINGS
from endstop.off_loop import LARGE, off_loop, size_of
from endstop.prepare import PreparedRequest
from endstop.server import bodies, spellings
from endstop.server.auth_and_limits import AuthAndLimits
from endstop.server.derender import derender
from endstop.server.encoding import encoded, encoded_in_pieces, json_response
from endstop.server.errors import HttpError, error_response
from endstop.server.generation import Generation, Generator
from endstop.server.large_bodies import LargeBodyRoute, problem_in
from endstop.server.metrics import Metrics
from endstop.server.render import Renderer
from endstop.server.repeats import MAX_REPEATED_TOKENS, check_repeats
from endstop.server.replies import Reply
from endstop.server.token_replies import TokenReply

_T = TypeVar("_T")


@dataclass(frozen=True)
class Limits:
    """The server's API key, and its bounds on bodies and on samples in flight."""

    api_key: str | None = field(default=None, repr=False)
    max_body_bytes: int = 8 << 20
    max_queue: int = 4096


def create_app(renderer: Renderer, llm: AsyncLLM | None, model: str, limits: Limits) -> FastAPI:
    """Without an LLM, it serves only what a tokenizer can."""
    app, metrics = FastAPI(title="Endstop", version=version("endstop"), redoc_url=None), Metrics()
    app.router.route_class, app.state.max_body_bytes = LargeBodyRoute, limits.max_body_bytes
    app.add_middleware(AuthAndLimits, metrics, limits.api_key, limits.max_body_bytes)
    for kind in (EndstopError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _on_error)
    routes = _Routes(renderer, Generator(llm, metrics, limits.max_queue) if llm else None, model)
    posts: dict[str, Callable[..., Any]] = {
        "/v1/completions": routes.complete,
        "/v1/chat/completions": routes.chat,
        "/inference/v1/generate": routes.generate,
    }
    posts = (posts if llm else {}) | {
        "/v1/completions/render": routes.render_completion,
        "/v1/chat/completions/render": routes.render_chat,
        "/v1/completions/derender": routes.derender_completion,
        "/v1/chat/completions/derender": routes.derender_chat,
        "/tokenize": routes.tokenize,
        "/detokenize": routes.detokenize,
    }
    for path, handler in posts.items():
        app.post(path)(handler)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)

    @app.get("/health")
    async def health() -> Response:
        return json_response(encoded({"status": "ok"}))

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = HttpError(400, problem_in(first, first["loc"][1:]))
    elif isinstance(error, HTTPException):
        response = error_response(HttpError(error.status_code, error.detail))
        response.headers.update(error.headers or {})
        return response
    return error_response(error)


class _Routes:
    def __init__(self, renderer: Renderer, generator: Generator | None, model: str) -> None:
        self._renderer, self._generator, self._model = renderer, generator, model
        self._checkpoint, self._created = renderer.checkpoint, int(time.time())

    async def models(self) -> Response:
        return json_response(encoded({"object": "list", "data": [self._card()]}))

    async def model(self, name: str) -> Response:
        self._check_model(name)
        return json_response(encoded(self._card()))

    async def complete(self, body: bodies.CompletionBody, request: Request) -> Response:
        return await self._one_call(body, request)

    async def chat(self, body: bodies.ChatBody, request: Request) -> Response:
        return await self._one_call(body, request)

    async def render_completion(self, body: bodies.CompletionBody, request: Request) -> Response:
        return await self._answer(body, request, lambda: self._generate_bodies(body))

    async def render_chat(self, body: bodies.ChatBody, request: Request) -> Response:
        return await self._answer(body, request, lambda: self._generate_bodies(body)[0])

    async def generate(self, body: bodies.GenerateBody, request: Request) -> Response:
        def prepared() -> PreparedRequest:
            return self._renderer.prepare(spellings.from_generate_body(body), body)

        assert self._generator
        ready = await self._work(body, request, prepared)
        reply_id = f"generate-tokens-{body.request_id or uuid.uuid4().hex}"
        reply = TokenReply(body, ready.resolved, self._model, reply_id, int(time.time()))
        return Generation(self._generator, body, [ready], reply)

    async def derender_completion(self, body: bodies.CompletionDerenderBody) -> Response:
        return await self._derender(body)

    async def derender_chat(self, body: bodies.ChatDerenderBody) -> Response:
        return await self._derender(body)

    async def tokenize(self, body: bodies.TokenizeBody, request: Request) -> Response:
        def tokens() -> list[int]:
            if (body.prompt is None) == (body.messages is None):
                raise SettingError("Give either prompt or messages.")
            if body.prompt is None:
                return self._checkpoint.render(self._renderer.chat_prompt(body))
            prompt = self._renderer.prompt_of(body.prompt, body.add_special_tokens)
            return self._checkpoint.render(prompt) if body.prompt else []

        def reply() -> dict[str, Any]:
            with notices.collecting() as warnings:
                token_ids, limit = tokens(), self._renderer.context_length
            counted = {"tokens": token_ids, "count": len(token_ids), "max_model_len": limit}
            return counted | ({"warnings": warnings} if warnings else {})

        return await self._answer(body, request, reply)

    async def detokenize(self, body: bodies.DetokenizeBody, request: Request) -> Response:
        def text() -> str:
            token_ids = body.tokens and self._checkpoint.render(body.tokens)
            return self._checkpoint.text_of(token_ids)

        return await self._answer(body, request, lambda: {"prompt": text()})

    async def _one_call(
        self, body: bodies.CompletionBody | bodies.ChatBody, request: Request
    ) -> Response:
        assert self._generator
        rendered = await self._work(body, request, lambda: self._renderer.render(body))
        reply = Reply(rendered, self._checkpoint, self._model, _new_id(body), int(time.time()))
        return Generation(self._generator, body, rendered.requests, reply)

    async def _derender(self, body: bodies.DerenderBody) -> Response:
        """Always in a thread, since a small body can ask for its prompt in each of many choices."""
        self._check_model(body.model)
        work = partial(derender, self._renderer, self._model, body)
        return json_response(await off_loop(lambda: encoded_in_pieces(work())))

    def _generate_bodies(
        self, body: bodies.CompletionBody | bodies.ChatBody
    ) -> list[dict[str, Any]]:
        rendered = self._renderer.render(body)
        if (count := len(rendered.requests)) > 1:
            check_repeats(count * size_of(rendered.params.given(), most=MAX_REPEATED_TOKENS))
        shared = body.model_dump(include={"stream_options", "return_token_ids"})
        shared |= {"model": self._model, "stream": bool(body.stream)}
        own = [
            spellings.to_generate_body(r, self._renderer.policy.params) for r in rendered.requests
        ]
        return [{"request_id": _new_id(body), **each, **shared} for each in own]

    async def _work(self, body: bodies.Body, request: Request, work: Callable[[], _T]) -> _T:
        self._check_model(body.model)
        # Even a small schema can take long to become a grammar.
        has_tools = isinstance(body, bodies.ChatBody) and body.tools
        return await off_loop(work, LARGE if has_tools else request.scope["body_bytes"])

    async def _answer(
        self, body: bodies.Body, request: Request, work: Callable[[], Any]
    ) -> Response:
        encode = encoded if request.scope["body_bytes"] < LARGE else encoded_in_pieces
        return json_response(await self._work(body, request, lambda: encode(work())))

    def _check_model(self, name: str | None) -> None:
        if name and name not in (self._model, PurePath(self._model).name):
            raise HttpError(404, f"This server has {self._model!r}, not {quote(name)}. Use that.")

    def _card(self) -> dict[str, Any]:
        return {
            "id": self._model,
            "object": "model",
            "created": self._created,
            "owned_by": "endstop",
            "max_model_len": self._renderer.context_length,
            "settings": SETTINGS,
        }


def _new_id(body: bodies.Body) -> str:
    return f"{'chatcmpl' if isinstance(body, bodies.ChatBody) else 'cmpl'}-{uuid.uuid4().hex}"

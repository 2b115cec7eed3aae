"""Errors, in the shape of the dialect that the request came in."""

import json
import logging
from enum import Enum, auto
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from endstop.contract import errors
from endstop.sessions.database import SessionsFullError, StorageError
from endstop.sessions.store import NoSessionError

_log = logging.getLogger("endstop")
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}
_ANTHROPIC_TYPES = _TYPES | {413: "request_too_large", 503: "overloaded_error"}
# The first that fits.
_STATUSES: list[tuple[type[Exception], int]] = [
    (errors.SettingError, 400),
    (errors.PromptError, 400),
    (errors.SamplingError, 400),
    (NoSessionError, 404),
    (SessionsFullError, 429),
    (errors.EngineUnavailableError, 503),
    (StorageError, 507),
]


class Shape(Enum):
    """Whose errors a client expects."""

    OPENAI = auto()
    RESPONSES = auto()
    ANTHROPIC = auto()

    @classmethod
    def of(cls, scope: Scope) -> "Shape":
        path, headers = scope.get("path", ""), dict(scope.get("headers", ()))
        if "/v1/messages" in path or b"anthropic-version" in headers:
            return cls.ANTHROPIC
        return cls.RESPONSES if "/v1/responses" in path else cls.OPENAI


class HttpError(errors.EndstopError):
    """An error of the HTTP layer itself, with its status."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code

    @classmethod
    def stopped(cls) -> "HttpError":
        return cls(503, "The server stopped before this request ended. Send it again.")


def status_of(error: Exception) -> int:
    if isinstance(error, HttpError):
        return error.status
    status = next((status for kind, status in _STATUSES if isinstance(error, kind)), None)
    if status is None and isinstance(error, errors.EngineError):
        return 400 if error.status in (400, 422) else 502
    return status or 500


def error_body(error: Exception, shape: Shape = Shape.OPENAI) -> dict[str, Any]:
    status, message = status_of(error), str(error)
    code = (error.code if isinstance(error, HttpError) else None) or status
    if status == 500:
        _log.error("A request failed", exc_info=error)
        message = "The server failed. Its log has the cause."
    elif status == 507:
        _log.error("%s", message)
    elif isinstance(error, errors.ContextLengthError):
        message, code = _overflow_message(error), "context_length_exceeded"
    elif status == 400 and shape is not Shape.ANTHROPIC:
        message = _without_overflow_words(message, shape)
    if shape is Shape.ANTHROPIC:
        kind = _ANTHROPIC_TYPES.get(
            status, "invalid_request_error" if status < 500 else "api_error"
        )
        return {"type": "error", "error": {"type": kind, "message": message}}
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_json(error: Exception, shape: Shape = Shape.OPENAI) -> str:
    return json.dumps(error_body(error, shape))


def _overflow_message(error: errors.ContextLengthError) -> str:
    """Clients know an overflow by its words: Anthropic's first, and then OpenAI's and vLLM's."""
    count, limit = error.prompt_tokens, error.context_length
    return (
        f"prompt is too long: {count} tokens > {limit - 1} maximum. "
        f"This model's maximum context length is {limit} tokens. {error}"
    )


def _without_overflow_words(message: str, shape: Shape) -> str:
    """NeMo-Gym takes a 400 with these for an overflow, and hides it as an empty completion."""
    other = "max_new_tokens" if "max_completion_tokens" in message else "max_completion_tokens"
    other = "max_output_tokens" if shape is Shape.RESPONSES else other
    return message.replace("max_tokens", other).replace("context length", "context size")


class ErrorResponse(Response):
    """It takes its shape from the request that it answers."""

    def __init__(self, error: Exception, headers: dict[str, str] | None = None) -> None:
        super().__init__()
        self._error, self._own_headers = error, headers or {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, text = status_of(self._error), error_json(self._error, Shape.of(scope))
        headers = self._own_headers | ({"Retry-After": "1"} if status in (429, 503) else {})
        await Response(text, status, headers, "application/json")(scope, receive, send)

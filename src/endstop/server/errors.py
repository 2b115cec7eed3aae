"""Errors in OpenAI's shape."""

import json
import logging

from starlette.responses import Response

from endstop.contract import errors

_log = logging.getLogger("endstop")
_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}


class HttpError(errors.EndstopError):
    """An error of the HTTP layer itself, with its status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def status_of(error: Exception) -> int:
    if isinstance(error, HttpError):
        return error.status
    if isinstance(error, errors.SettingError | errors.PromptError | errors.SamplingError):
        return 400
    if isinstance(error, errors.EngineUnavailableError):
        return 503
    if isinstance(error, errors.EngineError):
        return 400 if error.status in (400, 422) else 502
    return 500


def error_json(error: Exception) -> str:
    status, message = status_of(error), str(error)
    overflow = isinstance(error, errors.ContextLengthError)
    if status == 500:
        _log.error("A request failed", exc_info=error)
        message = "The server failed. Its log has the cause."
    elif status == 400 and not overflow:
        message = _without_overflow_words(message)
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    code = "context_length_exceeded" if overflow else status
    return json.dumps({"error": {"message": message, "type": kind, "param": None, "code": code}})


def error_events(error: Exception) -> bytes:
    """How a stream ends when it fails."""
    return b"data: %s\n\ndata: [DONE]\n\n" % error_json(error).encode()


def _without_overflow_words(message: str) -> str:
    """NeMo-Gym takes a 400 with these for an overflow, and hides it as an empty completion."""
    other = "max_new_tokens" if "max_completion_tokens" in message else "max_completion_tokens"
    return message.replace("max_tokens", other).replace("context length", "context size")


def error_response(error: Exception) -> Response:
    status = status_of(error)
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return Response(error_json(error), status, headers, "application/json")

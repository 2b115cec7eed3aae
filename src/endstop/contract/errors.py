"""Every error and warning that Endstop raises."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


class EndstopError(Exception):
    """The base of all of Endstop's errors."""


class SettingError(EndstopError, ValueError):
    """A setting is unknown, out of range or at odds with another."""


class RefusedError(SettingError):
    """The backend cannot honour a setting, or only roughly and `strict` is on."""


class PromptError(EndstopError, ValueError):
    """A prompt cannot be turned into token ids that the model takes."""


class ContextLengthError(PromptError):
    """A prompt leaves no room for output."""

    prompt_tokens = context_length = 0  # the count is a lower bound for a far longer text


class CheckpointError(EndstopError):
    """A checkpoint cannot be found or read."""


class ConfigError(EndstopError, ValueError):
    """A config file cannot be read."""


class InputError(EndstopError, ValueError):
    """An input file, or one row of it, cannot be read."""


class SamplingError(EndstopError):
    """A sequence has no next token: its logits are NaN, or every token is banned."""


NOT_FINITE = "The logits hold NaN or infinity. Check the weights, or use a wider dtype."
ALL_BANNED = "Every token is banned, so none can be sampled. Loosen the constraint or bad_words."


class EngineError(EndstopError):
    """The engine failed or refused a request. The message holds the engine's own."""

    status: int | None = None  # the HTTP status; None if the server gave no answer
    is_engines_fault = False  # and not the request's, so another replica may serve it


def engine_fault(message: str) -> EngineError:
    """For an engine that gives rubbish, or has the wrong model or weights."""
    error = EngineError(message)
    error.is_engines_fault = True
    return error


class EngineUnavailableError(EngineError):
    """The engine is unreachable, overloaded or failing. Asking again later may work."""

    retry_after: float = 0  # seconds, if the server said

    @property
    def is_lost(self) -> bool:
        """Any other status means that it is up: it is busy, or the request may be at fault."""
        return self.status in (None, 502, 503, 504) and not isinstance(self, EnginePausedError)


class EnginePausedError(EngineUnavailableError):
    """The engine takes no requests until its owner resumes it."""


@contextmanager
def as_engine_errors(engine: str) -> Iterator[None]:
    try:
        yield
    except EndstopError:
        raise
    except Exception as error:
        raise EngineError(f"{engine}: {type(error).__name__}: {error}") from error


class GenerationError(EndstopError):
    """Some requests of a call failed.

    `errors` maps each failed request's index to its error. `results` is what the call returns
    under `return_exceptions=True`, and `completions` is the part of it that succeeded.
    """

    def __init__(self, errors: dict[int, EndstopError], results: Sequence[Any]) -> None:
        self.errors = errors
        self.results = list(results)
        self.completions = [each for each in results if not isinstance(each, EndstopError)]
        lines = [f"request {index}: {error}" for index, error in list(errors.items())[:5]]
        if len(errors) > len(lines):
            lines.append(f"and {len(errors) - len(lines)} more")
        count = "1 request" if len(errors) == 1 else f"{len(errors)} requests"
        super().__init__("\n  ".join([f"{count} failed:", *lines]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.errors, self.results)


class ApproximateWarning(UserWarning):
    """A setting is honoured only roughly."""


class ChatWarning(UserWarning):
    """A chat is rendered or read in a way that its sender may not expect."""

"""`Generator`: the LLM as the server's requests share it."""

from collections.abc import AsyncGenerator, Sequence
from typing import Protocol

from endstop.async_llm import AsyncLLM
from endstop.contract.completion import Completion, Delta
from endstop.contract.errors import EndstopError
from endstop.contract.names import quote
from endstop.prepare import PreparedRequest
from endstop.server.errors import HttpError
from endstop.server.metrics import Metrics

Parts = Sequence[Delta | Completion]


def completion_in(part: Delta | Completion) -> Completion | None:
    """If the part is its sample's last."""
    return part.completion if isinstance(part, Delta) else part


class Source(Protocol):
    """Where a reply's tokens come from."""

    def parts(self, requests: list[PreparedRequest], streamed: bool) -> AsyncGenerator[Parts, None]:
        """The deltas that are ready, time and again, or all the completions at once."""


class Generator:
    """An LLM with a bound on the samples that wait for it. Closing `parts` aborts them."""

    def __init__(self, llm: AsyncLLM, metrics: Metrics, max_queue: int) -> None:
        self.llm, self.metrics, self.max_queue = llm, metrics, max_queue
        self.in_flight = 0
        metrics.in_flight.set_function(lambda: self.in_flight)
        metrics.paused.set_function(lambda: llm.is_paused)

    async def parts(
        self, requests: list[PreparedRequest], streamed: bool
    ) -> AsyncGenerator[Parts, None]:
        params, ending = requests[0].resolved, "abort"
        unfinished = samples = len(requests) * params.n
        if self.in_flight and self.in_flight + samples > self.max_queue:
            raise HttpError(429, f"The queue of {self.max_queue:,} samples is full. Retry.")

        def count(completion: Completion) -> None:
            nonlocal unfinished
            unfinished -= 1
            self.metrics.completed(completion)
            if completion.finish_reason == "abort" and requests[0].sample.outlives_aborts:
                self._check_adapter(params.lora)

        self.in_flight += samples
        try:
            # Prompt logprobs come first in a reply, and are known only last.
            if streamed and params.prompt_logprobs is None:
                async with self.llm.stream(requests) as stream:
                    while news := stream.news():
                        await news
                        while deltas := stream.take_ready():
                            for delta in deltas:
                                if delta.completion:
                                    count(delta.completion)
                            yield deltas
            else:
                results = await self.llm.generate(requests, return_exceptions=True)
                completions = [each for each in results if isinstance(each, Completion)]
                for completion in completions:
                    count(completion)
                for error in (each for each in results if isinstance(each, EndstopError)):
                    raise error
                yield completions
        except Exception:
            ending = "error"
            raise
        finally:
            self.in_flight -= samples
            self.metrics.finished(ending, unfinished)

    def _check_adapter(self, name: str | None) -> None:
        """A client that is never shown an abort is told why its reply cannot go on."""
        if name and name not in self.llm.loras:
            raise HttpError(404, f"The adapter {quote(name)} was unloaded before this reply ended.")

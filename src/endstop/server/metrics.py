"""Prometheus metrics."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from endstop.contract.completion import Completion

_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 10, 30, 100, 300, 1000)
_SHORT_SECONDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 100, 300)
_TOKENS_A_SECOND = (1, 2.5, 5, 10, 25, 50, 100, 250, 500, 1000, 10_000)


class Metrics:
    """One server's counters and histograms."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="endstop", registry=registry)
        gauge = partial(Gauge, namespace="endstop", registry=registry)
        histogram = partial(Histogram, namespace="endstop", registry=registry)
        self.in_flight = gauge("samples_in_flight", "Running or waiting")
        self.paused = gauge("paused", "1 from /pause to /resume")
        self.requests = histogram(
            "request_seconds", "HTTP requests", ["route", "status"], buckets=_SECONDS
        )
        self._samples = counter("completions", "Ended samples", ["finish_reason"])
        self._prompt = counter("prompt_tokens", "Of ended samples")
        self._output = counter("generation_tokens", "Of ended samples")
        self._queue = histogram(
            "queue_seconds", "Until the engine took a sample", buckets=_SHORT_SECONDS
        )
        self._first_token = histogram(
            "time_to_first_token_seconds", "With the queue time", buckets=_SHORT_SECONDS
        )
        self._rate = histogram(
            "generation_tokens_per_second", "Of one sample, once begun", buckets=_TOKENS_A_SECOND
        )

    def completed(self, completion: Completion) -> None:
        timing, count = completion.timing, len(completion.token_ids)
        self.finished(completion.finish_reason, 1)
        self._prompt.inc(len(completion.prompt_token_ids))
        self._output.inc(count)
        if timing.started and timing.first_token and timing.last_token:
            self._queue.observe(timing.started - timing.arrived)
            self._first_token.observe(timing.first_token - timing.arrived)
            if timing.last_token > timing.started:
                self._rate.observe(count / (timing.last_token - timing.started))

    def finished(self, reason: str, count: int) -> None:
        if count:
            self._samples.labels(reason).inc(count)

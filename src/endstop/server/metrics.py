"""Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from endstop.contract.completion import Completion

_SECONDS = (0.01, 0.05, 0.25, 1, 2.5, 10, 30, 100, 300, 1000)


class Metrics:
    """One server's counters and histograms."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.in_flight = Gauge("endstop_samples_in_flight", "Running or waiting", registry=registry)
        self.requests = Histogram(
            "endstop_request_seconds",
            "HTTP requests",
            ["route", "status"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._samples = Counter(
            "endstop_completions", "Ended samples", ["finish_reason"], registry=registry
        )
        self._prompt = Counter("endstop_prompt_tokens", "Of ended samples", registry=registry)
        self._output = Counter("endstop_generation_tokens", "Of ended samples", registry=registry)

    def completed(self, completion: Completion) -> None:
        self.finished(completion.finish_reason, 1)
        self._prompt.inc(len(completion.prompt_token_ids))
        self._output.inc(len(completion.token_ids))

    def finished(self, reason: str, count: int) -> None:
        if count:
            self._samples.labels(reason).inc(count)

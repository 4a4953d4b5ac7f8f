"""Prometheus metrics, and a line in the log for each request. Neither holds any of its text."""

import contextlib
import logging
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from outrider.errors import OutriderError
from outrider.server.models import Models
from outrider.speculation.metrics import Metrics

log = logging.getLogger("outrider.progress")

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 180)
_GAUGES = {
    "running": "Sequences in the batch",
    "waiting": "Sequences in the queue",
    "kv_bytes": "Memory of keys and values",
    "cached_kv_bytes": "Of that, what only the prefix cache holds",
    "kv_limit": "The most bytes of keys and values",
}
_TOTALS = {
    "prompt_tokens": "Tokens in prompts",
    "cached_tokens": "Of those, found in the prefix cache",
    "read_ahead_tokens": "Tokens of prompts that were read before they were sent",
    "used_ahead_tokens": "Of those, found in the prefix cache by a request",
    "output_tokens": "Tokens written",
    "steps": "Passes after prefill, per sequence",
    "drafted": "Guesses checked",
    "accepted": "Guesses accepted",
}


class Monitor(Collector):
    def __init__(self, models: Models) -> None:
        self.registry, self._models = CollectorRegistry(), models
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._requests = Counter(
            "outrider_requests", "Ended requests", ["status"], registry=self.registry
        )
        self._whole, self._first, self._each = (
            Histogram(f"outrider_{name}_seconds", about, buckets=_SECONDS, registry=self.registry)
            for name, about in (
                ("request", "From a request's arrival to its end"),
                ("first_token", "To the first token, with the queue"),
                ("token", "An answer's mean time for each later token"),
            )
        )

    def note(self, status: int, seconds: float, answers: Sequence[Metrics] = ()) -> None:
        self._requests.labels(status).inc()
        self._whole.observe(seconds)
        for metrics in (each for each in answers if each.output_tokens):
            self._first.observe(metrics.seconds_to_first_token)
            if metrics.decoded_tokens:
                self._each.observe(metrics.decode_seconds / metrics.decoded_tokens)
        counts = ("prompt_tokens", "output_tokens", "accepted", "drafted")
        log.info(
            "%d in %.2f s: %d prompt tokens, %d written, %d of %d guesses accepted.",
            *(status, seconds, *(sum(getattr(each, name) for each in answers) for name in counts)),
        )

    def collect(self) -> Iterator[Metric]:
        engines, statuses = self._models.engines, []
        metrics = sum((engine.metrics for engine in engines), self._models.unloaded_metrics)
        drafters = {name: None for engine in engines for name in engine.drafters}
        for engine in engines:
            with contextlib.suppress(OutriderError):  # it has just been unloaded
                statuses.append(engine.status())
        for name, about in _GAUGES.items():
            total = sum(getattr(status, name) for status in statuses)
            yield GaugeMetricFamily(f"outrider_{name}", about, total)
        for name, about in _TOTALS.items():
            yield CounterMetricFamily(f"outrider_{name}", about, getattr(metrics, name))
        for name in ("asks", "hits", "drafted", "accepted"):
            family = CounterMetricFamily(f"outrider_drafter_{name}", name, labels=["drafter"])
            for drafter in {**drafters, **metrics.drafters}:
                family.add_metric([drafter], getattr(metrics.drafters.get(drafter), name, 0))
            yield family

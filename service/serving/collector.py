"""The served models' Prometheus metrics, read when scraped. A model's series go when it does."""

import itertools
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from torchkiln.service.serving.registry import Registry
from torchkiln.service.serving.statistics import LATENCY_BOUNDS_S

_LABELS = ("model", "version")


class ModelsCollector(Collector):
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"torchkiln_model_{name}", text, labels=(*_LABELS, *labels))

        requests = counter("requests", "Inference requests.", "outcome")
        calls = counter("calls", "Calls of the model. A batch is one.")
        checks = counter("checks", "Live requests sampled for a check against eager.", "verdict")
        restarts = counter("restarts", "Workers that died or hung.")
        seconds = HistogramMetricFamily("torchkiln_model_request_seconds", "Time to answer.", labels=_LABELS)
        memory = GaugeMetricFamily("torchkiln_model_memory_bytes", "Of its workers.", labels=_LABELS)
        for name, deployment in list(self._registry.deployments.items()):
            labels, figures = [name, str(deployment.record.version)], deployment.statistics
            requests.add_metric([*labels, "answered"], figures.answered.count)
            requests.add_metric([*labels, "error"], figures.failed.count)
            calls.add_metric(labels, figures.calls)
            for verdict, count in deployment.sampler.counts.items():
                checks.add_metric([*labels, verdict], count)
            restarts.add_metric(labels, deployment.worker.losses)
            bounds, counts = (
                (*map(str, LATENCY_BOUNDS_S), "+Inf"),
                itertools.accumulate(figures.latency_buckets),
            )
            seconds.add_metric(labels, list(zip(bounds, counts, strict=True)), figures.answered.seconds)
            memory.add_metric(labels, deployment.memory_bytes)
        yield from (requests, calls, checks, restarts, seconds, memory)

"""Request counts and latencies of one version of a model."""

import bisect
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field

import numpy as np

from torchkiln._schemas.served import RequestLatency, Traffic

LATENCY_BOUNDS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_WINDOW = 1024


@dataclass(slots=True)
class Total:
    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self.count += count
        self.seconds += seconds


@dataclass
class Statistics:
    """`waited` and `computed` count requests. `batches` counts the model's calls, by their rows."""

    answered: Total = field(default_factory=Total)
    failed: Total = field(default_factory=Total)
    waited: Total = field(default_factory=Total)
    computed: Total = field(default_factory=Total)
    batches: defaultdict[int, Total] = field(default_factory=lambda: defaultdict(Total))
    calls: int = 0
    latency_buckets: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS_S) + 1))
    last_request_at: float = 0.0
    _recent_s: deque[float] = field(default_factory=lambda: deque(maxlen=_WINDOW))

    def count_request(self, seconds: float, *, answered: bool) -> None:
        self.last_request_at = time.time()
        (self.answered if answered else self.failed).add(seconds)
        if answered:
            self._recent_s.append(seconds)
            self.latency_buckets[bisect.bisect_left(LATENCY_BOUNDS_S, seconds)] += 1

    def count_call(self, rows: list[int], batched: bool, waited_s: float, computed_s: float) -> None:
        self.waited.add(waited_s, len(rows))
        self.computed.add(computed_s * (len(rows) if batched else 1), len(rows))
        sizes = [sum(rows)] if batched else rows
        self.calls += len(sizes)
        for size in sizes:
            self.batches[size].add(computed_s / len(sizes))

    def traffic(self, restarts: int) -> Traffic:
        latency = None
        if self._recent_s:
            median, p95, p99 = 1000 * np.percentile(self._recent_s, (50, 95, 99))
            latency = RequestLatency(median=median, p95=p95, p99=p99)
        return Traffic(
            requests=self.answered.count,
            errors=self.failed.count,
            calls=self.calls,
            restarts=restarts,
            latency_ms=latency,
        )

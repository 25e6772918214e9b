"""Time whole Python calls, alternating between the sides that are compared."""

import contextlib
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from torchkiln._schemas.report import Histogram, Latency
from torchkiln._system.memory import gc_paused
from torchkiln.backend.runtime.resources import default_threads

MIN_SAMPLES = 5
MAX_SAMPLES = 100_000
TURN_S = 0.01
LATENCY_BINS = 40
OVERLAP_SHARE = 0.1  # of the time, spent waiting for a core

Thunk = Callable[[], object]


@dataclass(frozen=True)
class Samples:
    seconds: list[list[float]]  # for each side, equally many
    overlapped: bool


def time_in_turns(sides: Sequence[Thunk], budget_s: float) -> Samples:
    """Warm each side up, then let them take short turns until the budget is spent.

    Turns cancel drift in the machine's speed. A turn is several calls of a quick model, so
    that it is measured with its weights in cache, as it would run alone.
    """
    started = time.perf_counter()
    waited = _waited_s()
    slowest = max(_warm_up(side, budget_s / 20) for side in sides)
    calls = max(1, int(min(TURN_S, budget_s / 10) / slowest))
    seconds: list[list[float]] = [[] for _ in sides]
    with gc_paused():
        while len(seconds[0]) < MIN_SAMPLES or (
            time.perf_counter() - started < budget_s and len(seconds[0]) < MAX_SAMPLES
        ):
            for side, samples in zip(sides, seconds, strict=True):
                samples += [time_call(side) for _ in range(calls)]
    waited = _waited_s() - waited
    return Samples(seconds, overlapped=waited > OVERLAP_SHARE * (time.perf_counter() - started))


def time_call(call: Thunk) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def _warm_up(call: Thunk, budget_s: float) -> float:
    """Thunk for `budget_s`, and return the quickest call's time."""
    deadline = time.perf_counter() + budget_s
    quickest = time_call(call)
    while time.perf_counter() < deadline:
        quickest = min(quickest, time_call(call))
    return max(quickest, 1e-7)


def _waited_s() -> float:
    """How long this process's threads have been ready to run but without a core, where the kernel says."""
    nanoseconds = 0
    with contextlib.suppress(OSError):
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(OSError):  # the thread has ended
                nanoseconds += int((thread / "schedstat").read_text().split()[1])
    return nanoseconds / 1e9


def latencies(seconds: Sequence[Sequence[float]]) -> list[Latency]:
    """Each side's distribution, on shared histogram edges."""
    sides = [np.asarray(side) * 1e3 for side in seconds]
    low = min(float(side.min()) for side in sides)
    high = max(float(np.percentile(side, 99)) for side in sides)
    edges = np.linspace(low, max(high, low * 1.01), LATENCY_BINS + 1)
    return [
        Latency(
            median=float(np.median(side)),
            p05=float(np.percentile(side, 5)),
            p95=float(np.percentile(side, 95)),
            histogram=Histogram(
                edges=edges.tolist(), counts=np.histogram(side.clip(low, high), edges)[0].tolist()
            ),
        )
        for side in sides
    ]


@contextlib.contextmanager
def torch_threads(threads: int | None) -> Iterator[int]:
    """Set PyTorch's thread count for a while, and yield it. None gives the default."""
    before, count = torch.get_num_threads(), threads or default_threads()
    torch.set_num_threads(count)
    try:
        yield count
    finally:
        torch.set_num_threads(before)


def cpu_name() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()

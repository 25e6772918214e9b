"""The compiler's targets that `torchkiln bench` does not show.

    python -m benchmarks.compiler_targets [NAME...]

Every measurement is made in a new process. The exit status is 1 if a target is missed.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import nn

import torchkiln
from benchmarks.harness import median_seconds
from torchkiln._bench.catalogue import EAGER, OURS, STANDARD_MODELS, installed_peers
from torchkiln._bench.measure import measure_model
from torchkiln._bench.models import build_model
from torchkiln._bench.runner import reset_peak_mb, status_mb
from torchkiln._system.memory import keep_heap
from torchkiln.frontend.loading.load import load

Measurement = tuple[bool, str]  # whether the target is met, and the figures


def in_new_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def matmul(models: list[str]) -> Iterator[Measurement]:
    result = measure_model("matmul", [OURS, EAGER, *installed_peers()], 1, 2.0, lambda stage: None)
    if result.errors or result.profile is None:
        raise RuntimeError(result.errors)
    rates = {name: 2 * 1024**3 / side.latency_ms.median / 1e6 for name, side in result.sides.items()}
    peak = max(result.profile.peak_gflops, *rates.values())
    listed = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items())
    yield rates[OURS] >= 0.85 * peak, f"{rates[OURS] / peak:.0%} of {peak:.0f} GFLOP/s, target 85% ({listed})"


def _compile_stages(name: str, seed: int) -> tuple[bool, dict[str, float]]:
    timing = torchkiln.compare(*build_model(name, seed), timing_budget_s=0).timing
    return timing.cached, {stage.stage: stage.seconds for stage in timing.compile_stages}


def warm(models: list[str]) -> Iterator[Measurement]:
    for name in models:
        in_new_process(_compile_stages, name, 0)
        cached, stages = in_new_process(_compile_stages, name, 1)
        capture = stages.pop("capture")
        listed = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in stages.items())
        total = sum(stages.values())
        yield (
            cached and total < 2,
            f"{name}: {total:.2f} s beyond {capture:.2f} of capture, target 2 ({listed})",
        )


def _running_mb(name: str, compiled: bool) -> tuple[float, float]:
    """Peak memory beyond the loaded model, and the size of the packed weights."""
    compile_model = torchkiln.compile  # imports the compiler, which is no part of running
    model, args = build_model(name)
    loaded = reset_peak_mb()
    call = compile_model(model, args) if compiled else model
    reset_peak_mb()
    with torch.inference_mode():
        for _ in range(3):
            call(*args)
    packed = call._bound.build.executable.manifest.constant_bytes if compiled else 0
    return status_mb("VmHWM") - loaded, packed / 2**20


def memory(models: list[str]) -> Iterator[Measurement]:
    for name in models:
        (ours, weights), (eager, _) = (in_new_process(_running_mb, name, side) for side in (True, False))
        bound = weights + 1.25 * eager + 64
        yield (
            ours <= bound,
            f"{name}: {ours:.0f} MB, target {bound:.0f} (packed {weights:.0f}, eager {eager:.0f})",
        )


def _growth_mb(name: str) -> float:
    model, args = build_model(name)
    compiled = torchkiln.compile(model, args)
    resident = []
    for calls in (500, 10_000):
        for _ in range(calls):
            compiled(*args)
        resident.append(reset_peak_mb())
    return resident[1] - resident[0]


def growth(models: list[str]) -> Iterator[Measurement]:
    for name in ("mlp", "one_conv"):
        grown = in_new_process(_growth_mb, name)
        yield grown < 1, f"{name}: {grown:+.2f} MB over 10,000 calls"


def _cold_compile_s(layers: int) -> float:
    def stack(count: int, first: int) -> tuple[nn.Module, tuple[torch.Tensor]]:
        widths = range(first, first + 8 * count, 8)
        blocks = (nn.Sequential(nn.Linear(width, width + 8), nn.ReLU()) for width in widths)
        return nn.Sequential(*blocks).eval(), (torch.randn(16, first),)

    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHKILN_CACHE_DIR"] = cache
        torchkiln.compile(*stack(1, 24))  # what is paid once in a process would flatter the ratio
        model, args = stack(layers, 64)
        started = time.perf_counter()
        torchkiln.compile(model, args)(*args)
        return time.perf_counter() - started


def scaling(models: list[str]) -> Iterator[Measurement]:
    few, many = in_new_process(_cold_compile_s, 10), in_new_process(_cold_compile_s, 100)
    yield (
        many <= 12 * few,
        f"100 layers compile in {many:.1f} s, {many / few:.1f} times as long as 10, target 12",
    )


def _median_us(sides: tuple[Callable[..., object], ...], *args: torch.Tensor) -> list[float]:
    keep_heap()
    return [median * 1e6 for median in median_seconds(sides, args, 2.0)]


def _uploaded_and_original_us() -> list[float]:
    model, args = build_model("mlp")
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(torch.export.export(model, args), Path(folder) / "mlp.pt2")
        uploaded = load(Path(folder) / "mlp.pt2").eager
    return _median_us((uploaded, model), *args)


def uploaded_eager(models: list[str]) -> Iterator[Measurement]:
    uploaded, original = in_new_process(_uploaded_and_original_us)
    ratio = uploaded / original
    yield (
        abs(ratio - 1) <= 0.2,
        f"mlp's archive takes {ratio:.2f} times its module's {original:.0f} us, target 0.8 to 1.2",
    )


def _smallest_call_us() -> list[float]:
    model, x = nn.ReLU(), torch.ones(1)
    return _median_us((torchkiln.compile(model, (x,)), model), x)


def overhead(models: list[str]) -> Iterator[Measurement]:
    ours, eager = in_new_process(_smallest_call_us)
    yield ours < 10, f"a ReLU of one element takes {ours:.1f} us, and {eager:.1f} in eager, target 10"


TARGETS = {
    target.__name__: target for target in (matmul, warm, memory, growth, scaling, uploaded_eager, overhead)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"some of {', '.join(TARGETS)} (default: all)"
    )
    parser.add_argument("--models", nargs="+", default=list(STANDARD_MODELS)[:6], help="for warm and memory")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(TARGETS):
        parser.error(f"unknown target {unknown.pop()}")
    missed = False
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHKILN_CACHE_DIR"] = cache
        for name in arguments.names or TARGETS:
            for met, figures in TARGETS[name](arguments.models):
                print(f"{'met' if met else 'MISSED':<7}{name:<15}{figures}", flush=True)
                missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

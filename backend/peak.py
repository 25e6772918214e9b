"""Measures what this machine can do, as the yardstick for a kernel's speed."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from torchkiln.backend import mlir, steps
from torchkiln.backend.codegen.writer import POINTER, SSAValue, Writer
from torchkiln.backend.native.jit import build_native
from torchkiln.backend.pipelines.definitions import VECTORS_TO_LLVM
from torchkiln.backend.runtime import arena
from torchkiln.backend.target import find_target

_CHAINS = 12  # independent sums: enough to keep every FMA unit busy
_FMA_STEPS = 1_000_000
_STREAM_BYTES = 128 << 20  # more than a processor's caches hold
_TRIALS = 6


@dataclass(frozen=True)
class Peak:
    """Float32 multiply-adds in registers, and reading from main memory."""

    gflops: float
    gigabytes_per_second: float


def measure_peak(threads: int) -> Peak:
    target = find_target()
    lanes = target.vector_bytes // 4
    module = mlir.parse(_loop("multiply", lanes, streams=False) + _loop("stream", lanes, streams=True))
    steps.run(VECTORS_TO_LLVM, module, steps.unobserved)
    library, _ = build_native(module, target, ("multiply", "stream"))
    memory = arena.allocate(_STREAM_BYTES)
    memory.fill(0)
    share = _STREAM_BYTES // threads // target.vector_bytes // _CHAINS * _CHAINS * target.vector_bytes

    def best_seconds(function: Callable[[int], None], count: int) -> float:
        def work(thread: int) -> tuple[float, float]:
            arguments = np.array([memory.ctypes.data + thread * share, count], np.int64)
            table = arguments.ctypes.data + np.array([0, 8], np.int64)
            start = time.perf_counter()
            function(table.ctypes.data)
            return start, time.perf_counter()

        with ThreadPoolExecutor(threads) as pool:
            trials = [np.array(list(pool.map(work, range(threads)))) for _ in range(_TRIALS)]
        return float(min(np.ptp(times) for times in trials))

    flops = threads * _FMA_STEPS * _CHAINS * lanes * 2
    return Peak(
        flops / best_seconds(library.function("multiply"), _FMA_STEPS) / 1e9,
        threads
        * share
        / best_seconds(library.function("stream"), share // target.vector_bytes // _CHAINS)
        / 1e9,
    )


def _loop(name: str, lanes: int, streams: bool) -> str:
    """A function of an address and a count of steps. It reads its operands and stores its sums there."""
    writer, memory, count = Writer(), SSAValue("%memory", POINTER), SSAValue("%count", "i64")

    def place(number: SSAValue | int) -> SSAValue:
        return writer.offset(memory, number, f"vector<{lanes}xf32>")

    def step(number: SSAValue, sums: list[SSAValue]) -> list[SSAValue]:
        if not streams:
            return [writer.multiply_add(factor, factor, value) for value in sums]
        # Several streams at once, as a kernel has, keep more reads in flight than one.
        places = [
            writer.op("arith.addi", number, writer.op("arith.muli", count, writer.constant(n)))
            for n in range(_CHAINS)
        ]
        return [
            writer.op("arith.addf", value, writer.load(place(at), "f32", lanes))
            for value, at in zip(sums, places, strict=True)
        ]

    factor, *sums = (writer.load(place(number), "f32", lanes) for number in range(_CHAINS + 1))
    for number, value in enumerate(writer.loop(writer.constant(0), count, sums, step)):
        writer.store(value, place(number))
    return "\n".join(
        [f"func.func @{name}({memory}: {POINTER}, {count}: i64) {{", *writer.lines, "return", "}\n"]
    )

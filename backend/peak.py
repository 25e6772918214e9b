"""Measures what this machine can do, as the yardstick for a kernel's speed."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from torchkiln.backend import mlir, steps
from torchkiln.backend.codegen.writer import POINTER, SSAValue, Writer
from torchkiln.backend.native.jit import build_native
from torchkiln.backend.pipelines.definitions import VECTORS_TO_LLVM
from torchkiln.backend.runtime import arena
from torchkiln.backend.target import Target, find_target

_CHAINS = 12  # independent sums: enough to keep every FMA unit busy
_FMA_STEPS = 1_000_000
_STREAM_BYTES = 128 << 20  # more than a processor's caches hold
_TRIALS = 6
_Loop = Callable[[int, int], None]  # takes an address and a number of steps


@dataclass(frozen=True)
class Peak:
    """The rates of float32 multiply-adds in registers, and of reading from main memory."""

    gflops: float
    gigabytes_per_second: float


def measure_peak(threads: int) -> Peak:
    target = find_target()
    multiply, stream = _compile_loops(target)
    memory = arena.allocate(_STREAM_BYTES)
    memory.fill(0)
    step_bytes = _CHAINS * target.vector_bytes
    stream_steps = _STREAM_BYTES // threads // step_bytes

    def steps_per_second(loop: _Loop, count: int) -> float:
        def work(thread: int) -> tuple[float, float]:
            start = time.perf_counter()
            loop(memory.ctypes.data + thread * stream_steps * step_bytes, count)
            return start, time.perf_counter()

        with ThreadPoolExecutor(threads) as pool:
            trials = [np.array(list(pool.map(work, range(threads)))) for _ in range(_TRIALS)]
        return threads * count / float(min(np.ptp(times) for times in trials))

    step_flops = 2 * step_bytes // 4
    return Peak(
        step_flops * steps_per_second(multiply, _FMA_STEPS) / 1e9,
        step_bytes * steps_per_second(stream, stream_steps) / 1e9,
    )


def _compile_loops(target: Target) -> tuple[_Loop, _Loop]:
    """Two native loops. At each step one multiplies and adds _CHAINS vectors, and the other reads as many."""
    lanes = target.vector_bytes // 4
    module = mlir.parse(_loop("multiply", lanes, streams=False) + _loop("stream", lanes, streams=True))
    steps.run(VECTORS_TO_LLVM, module, steps.unobserved)
    library, _ = build_native(module, target, ("multiply", "stream"))

    def call(name: str, address: int, count: int) -> None:
        arguments = np.array([address, count], np.int64)
        table = arguments.ctypes.data + np.array([0, 8], np.int64)
        library.function(name)(table.ctypes.data)

    return partial(call, "multiply"), partial(call, "stream")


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

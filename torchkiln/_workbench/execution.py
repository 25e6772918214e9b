"""Runs lowered code, compares it with the reference pipeline's, and times it."""

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch

from torchkiln._bound import as_array
from torchkiln._measure.timing import latencies, time_in_turns
from torchkiln._parity.check import output_name
from torchkiln._parity.judge import judge_output
from torchkiln._workbench.report import Comparison, Times
from torchkiln._workbench.subjects import CallValues
from torchkiln.backend.runtime.executable import Executable
from torchkiln.backend.runtime.instance import Array


class BoundExecutable:
    """An executable bound to weights and inputs, with the `outputs` and `seconds` of a first call."""

    def __init__(self, executable: Executable, values: CallValues, threads: int) -> None:
        instance = executable.bind([as_array(weight) for weight in values.weights], threads)
        inputs = [as_array(tensor).copy() for tensor in values.inputs]
        self.call: Callable[[], list[Array]] = functools.partial(instance, *inputs)
        started = time.perf_counter()
        self.outputs = [_tensor(*pair) for pair in zip(self.call(), values.dtypes, strict=True)]
        self.seconds = time.perf_counter() - started


def _tensor(array: Array, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:  # only the lowest bit of an i1 in memory means anything
        return torch.from_numpy(np.asarray(array.view(np.uint8) & 1)).bool()
    return torch.from_numpy(array).view(dtype)


def compare(ours: BoundExecutable, reference: BoundExecutable) -> Comparison:
    judged = [
        judge_output(output_name(index), mine, theirs, summarise=False)
        for index, (mine, theirs) in enumerate(zip(ours.outputs, reference.outputs, strict=True))
    ]
    # Floats that differ have no float64 result to be judged by here.
    verdicts = {each.verdict for each in judged} - {"pass"}
    return Comparison(verdict="fail" if verdicts else "pass", outputs=judged)


def measure(sides: Sequence[BoundExecutable], budget_s: float, threads: int) -> Times:
    samples = time_in_turns([side.call for side in sides], budget_s)
    ours, *others = latencies(samples.seconds)
    return Times(
        threads=threads,
        samples=len(samples.seconds[0]),
        compiled_ms=ours,
        reference_ms=next(iter(others), None),
        overlapped=samples.overlapped,
    )

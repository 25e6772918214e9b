"""Measures a candidate's real code: its error, its speed and each layer's time."""

import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from torchkiln._bound import BoundModel
from torchkiln._errors import TorchKilnError
from torchkiln._inputs.datasets import Sample, naming
from torchkiln._inputs.snapshots import copy_call
from torchkiln._measure.timing import time_in_turns
from torchkiln._parity.check import ParityChecker
from torchkiln._parity.relative_error import largest_relative_error
from torchkiln._precision.layers import WeightedLayer
from torchkiln._torch.shapes import optimization_hint
from torchkiln.backend.runtime.manifest import KernelProfile
from torchkiln.frontend.program.structure import Call

_TIMING_S, _PROFILES = 0.1, 4
# More than any call spends outside its kernels, unless it has loops.
_CALL_OVERHEAD_S = 1e-4
_STANDARD_ERRORS = 3
_LEAST_MARGIN = 0.05
# A candidate that is far over the budget is given up after this many samples.
_FEWEST_SAMPLES = 8


@dataclass(frozen=True)
class MeasuredError:
    """`bound` is what the mean of as many unseen samples is expected to stay below."""

    mean: float
    bound: float
    samples: int

    @classmethod
    def of(cls, errors: Sequence[float], count: int) -> "MeasuredError":
        """From the first `errors` of `count` samples."""
        mean = statistics.fmean(errors)
        # The spread of a few samples says little, so they have a wide margin whatever it is.
        least = mean * max(_LEAST_MARGIN, 1 / count)
        return cls(mean, mean + max(least, _uncertainty(errors, count)), len(errors))


def _uncertainty(errors: Sequence[float], count: int) -> float:
    """Of the difference between two means, each of `count` samples."""
    return _STANDARD_ERRORS * statistics.stdev(errors) * math.sqrt(2 / count) if len(errors) > 1 else 0


def measure_error(
    checker: ParityChecker, samples: Iterable[Sample], count: int, max_error: float
) -> MeasuredError:
    errors: list[float] = []
    for sample in samples:
        with naming(sample.name):
            version = checker.for_call(sample.call)
            eager = version.run_eager(sample.call).outputs
        try:
            compiled = version.run_compiled(sample.call).outputs
        except TorchKilnError:
            compiled = []
        errors.append(largest_relative_error(compiled, eager))
        if (
            len(errors) >= _FEWEST_SAMPLES
            and statistics.fmean(errors) - _uncertainty(errors, len(errors)) > max_error
        ):
            break
    return MeasuredError.of(errors, count)


@dataclass(frozen=True)
class MeasuredSpeed:
    """`shares` has each layer's part of a call."""

    speedup: float
    exact_s: float
    shares: dict[str, float]


def measure_speed(
    exact: BoundModel, candidate: BoundModel, call: Call, layers: Sequence[WeightedLayer]
) -> MeasuredSpeed:
    """The two take turns. Other work only ever adds time, so the least of each is taken.

    On a busy machine no long call runs undisturbed, but each of its kernels does at some time.
    """
    sides = exact, candidate
    with torch.inference_mode():
        calls = time_in_turns([functools.partial(_run, each, copy_call(call)) for each in sides], _TIMING_S)
    own = copy_call(call)
    rounds = [[each.profile(each.flatten(own.args, own.kwargs)) for each in sides] for _ in range(_PROFILES)]
    kernels = [
        [min(runs, key=lambda run: run.seconds) for runs in zip(*profiles, strict=True)]
        for profiles in zip(*rounds, strict=True)
    ]
    exact_s, candidate_s = (
        min(*whole, sum(kernel.seconds for kernel in parts) + _CALL_OVERHEAD_S if parts else math.inf)
        for whole, parts in zip(calls.seconds, kernels, strict=True)
    )
    return MeasuredSpeed(exact_s / candidate_s, exact_s, _shares(kernels[1], layers))


def _run(bound: BoundModel, call: Call) -> None:
    bound.run([*bound.flatten(call.args, call.kwargs), *(each.clone() for each in bound.state)])


def _shares(profile: Sequence[KernelProfile], layers: Sequence[WeightedLayer]) -> dict[str, float]:
    """Layers in one kernel share its time by their work."""
    total = sum(each.seconds for each in profile)
    kernels = [(set(each.kernel.nodes), each.seconds / total) for each in profile if total]
    shares = dict.fromkeys((layer.name for layer in layers), 0.0)
    # Where kernels cannot be told apart, the whole call counts as one.
    for nodes, share in kernels or [({layer.node.name for layer in layers}, 1.0)]:
        work = {each.name: _products(each) for each in layers if {each.node.name, each.result.name} & nodes}
        for name, products in work.items():
            shares[name] += share * products / sum(work.values())
    return shares


def rows_of(layer: WeightedLayer) -> int:
    """How many times a call uses each of the layer's weights, at the example's sizes."""
    result = layer.node.meta["val"]
    elements = optimization_hint(result.numel()) if isinstance(result, torch.Tensor) else 1
    return max(1, elements // layer.shape[0])


def _products(layer: WeightedLayer) -> int:
    return 1 if layer.kind == "embedding" else rows_of(layer) * math.prod(layer.shape)

"""Measures a candidate's real code: its error, its speed and each layer's time."""

import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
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
from torchkiln.frontend.program.structure import Call

_TIMING_S = 0.3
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
    def of(cls, errors: Sequence[float]) -> "MeasuredError":
        mean, count = statistics.fmean(errors), len(errors)
        # The spread of a few samples says little, so they have a wide margin whatever it is.
        least = mean * max(_LEAST_MARGIN, 1 / count)
        return cls(mean, mean + max(least, _uncertainty(errors)), count)


def _uncertainty(errors: Sequence[float]) -> float:
    """Of the difference between two means, each of this many samples."""
    return _STANDARD_ERRORS * statistics.stdev(errors) * math.sqrt(2 / len(errors)) if len(errors) > 1 else 0


def measure_error(checker: ParityChecker, samples: Iterable[Sample], max_error: float) -> MeasuredError:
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
        if len(errors) >= _FEWEST_SAMPLES and statistics.fmean(errors) - _uncertainty(errors) > max_error:
            break
    return MeasuredError.of(errors)


def time_beside(exact: BoundModel, candidate: BoundModel, call: Call) -> tuple[float, float]:
    """The seconds of a call of each. Other work only ever adds time, so it is the lower quartile."""
    with torch.inference_mode():
        sides = [functools.partial(_run, each, copy_call(call)) for each in (exact, candidate)]
        first, second = (float(np.percentile(each, 25)) for each in time_in_turns(sides, _TIMING_S).seconds)
    return first, second


def _run(bound: BoundModel, call: Call) -> None:
    bound.run([*bound.flatten(call.args, call.kwargs), *(each.clone() for each in bound.state)])


def layer_seconds(
    bound: BoundModel, call: Call, layers: Sequence[WeightedLayer], call_seconds: float
) -> dict[str, float]:
    """Each layer's part of a call's time. Layers in one kernel share its time by their work."""
    own = copy_call(call)
    profile = bound.profile(bound.flatten(own.args, own.kwargs))
    total = sum(each.seconds for each in profile)
    # Where kernels cannot be told apart, the whole call counts as one.
    kernels = [(set(each.kernel.nodes), each.seconds / total) for each in profile if total]
    seconds: dict[str, float] = dict.fromkeys((layer.name for layer in layers), 0.0)
    for nodes, share in kernels or [({layer.node.name for layer in layers}, 1.0)]:
        work = {each.name: products_of(each) for each in layers if {each.node.name, each.result.name} & nodes}
        for name, products in work.items():
            seconds[name] += call_seconds * share * products / sum(work.values())
    return seconds


def rows_of(layer: WeightedLayer) -> int:
    """How many times a call uses each of the layer's weights, at the example's sizes."""
    result = layer.node.meta["val"]
    elements = optimization_hint(result.numel()) if isinstance(result, torch.Tensor) else 1
    return max(1, elements // layer.shape[0])


def products_of(layer: WeightedLayer) -> int:
    return 1 if layer.kind == "embedding" else rows_of(layer) * math.prod(layer.shape)

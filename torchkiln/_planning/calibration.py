"""Chooses how to quantise each layer's input: its smoothing, centring and range.

Smoothing moves the size of outlying channels from the input into the weights, as SmoothQuant does. Each
choice is judged by the variance that rounding would add to the layer's result: a step's square over 12.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from torchkiln._parity.dataset import OnProgress
from torchkiln._planning.programs import Programs
from torchkiln._planning.simulation import EagerEmitter
from torchkiln._planning.spool import Spool
from torchkiln._planning.statistics import InputStatistics, gather_statistics
from torchkiln._precision.layers import WeightedLayer
from torchkiln._precision.narrowing import LayerChoice, exact_weight_and_bias
from torchkiln._precision.operations import LEVELS
from torchkiln._schemas.precision import LEAST_RANGE, InputPlan, LayerPrecision

# SmoothQuant's α: the share of a channel's size that goes to the weights.
_STRENGTHS = (0.25, 0.5, 0.75)
# A range from the dataset is faster than one from each call, and is taken up to this many times its noise.
_STATIC_NOISE = 1.5
# A channel that is quiet in calibration may not be later, so none is magnified as if it were below this.
_QUIETEST = 0.25
# The share of images whose extremes a convolution's range covers.
_COVERED = 0.98
_MOST_ROWS = 1024
_DIGITS = 4


@dataclass(frozen=True)
class _WeightSummary:
    """A weight's magnitudes, as [blocks, outputs, channels]. Each output of a block has one scale."""

    largest: torch.Tensor
    energy: torch.Tensor  # for each channel, the sum of its weights' squares
    taps: int

    @classmethod
    def of(cls, layer: WeightedLayer, weight: torch.Tensor, is_int4: bool) -> "_WeightSummary":
        blocks = weight.reshape(layer.groups, -1, weight.shape[1], weight[0, 0].numel())
        blocks = blocks[:, :: -(-blocks.shape[1] // _MOST_ROWS)].double().nan_to_num(0, 0, 0)
        largest = blocks.abs().amax(3)
        if is_int4:
            largest = largest[0].unflatten(1, (-1, layer.int4_group_size)).transpose(0, 1)
        return cls(largest, blocks.square().sum((1, 3)).flatten(), blocks.shape[3])

    def noise(self, smoothing: torch.Tensor, variance: torch.Tensor, levels: int) -> torch.Tensor:
        blocks = len(self.largest)
        steps = (self.largest * smoothing.view(blocks, 1, -1)).amax(2) / levels
        seen = (variance / smoothing.square()).view(blocks, -1).sum(1) * self.taps
        return (steps.square().sum(1) * seen).sum()


class Calibration:
    def __init__(
        self,
        layers: Sequence[WeightedLayer],
        statistics: Mapping[str, InputStatistics],
        weights: EagerEmitter,
    ) -> None:
        self._layers, self._statistics, self._weights = layers, statistics, weights
        self._input_plan = functools.cache(self._choose)

    def choice(self, layer: WeightedLayer, asked: LayerPrecision) -> LayerChoice:
        precision, statistics = layer.nearest(asked)[0], self._statistics.get(layer.name)
        if statistics is None or precision in ("exact", "bfloat16"):
            return LayerChoice(layer, precision)
        # Smoothing would give a tied weight a second copy.
        is_smoothed = precision == "int8" or (precision == "int4-weights" and not layer.is_tied)
        return LayerChoice(layer, precision, self._input_plan(statistics, precision if is_smoothed else None))

    def _choose(self, statistics: InputStatistics, precision: LayerPrecision | None) -> InputPlan:
        mean = _rounded(statistics.mean)
        if precision is None:
            return InputPlan(mean=mean.tolist())
        readers = [each for each in self._layers if self._statistics.get(each.name) is statistics]
        is_int4 = precision == "int4-weights"
        weights = [
            _WeightSummary.of(each, exact_weight_and_bias(self._weights, each)[0], is_int4)
            for each in readers
        ]
        if is_int4:
            return _for_int4(statistics, weights, mean)
        return _for_int8(statistics, weights, mean, is_linear=readers[0].kind == "linear")


def calibrate(
    programs: Programs, dataset: Spool, indices: Sequence[int], on_progress: OnProgress
) -> Calibration:
    statistics = gather_statistics(programs.bind(dataset.read(indices)), len(indices), on_progress)
    return Calibration(programs.layers, statistics, EagerEmitter.of_weights(programs.first))


def _for_int4(statistics: InputStatistics, weights: list[_WeightSummary], mean: torch.Tensor) -> InputPlan:
    variance = statistics.variance
    smoothing = min(
        _smoothings(variance.sqrt(), weights),
        key=lambda each: float(sum(weight.noise(each, variance, 8) for weight in weights)),
    )
    return InputPlan(mean=mean.tolist(), smoothing=_unless_ones(smoothing))


def _for_int8(
    statistics: InputStatistics, weights: list[_WeightSummary], mean: torch.Tensor, is_linear: bool
) -> InputPlan:
    lows, highs, variance = statistics.lows.double(), statistics.highs.double(), statistics.variance
    energy = torch.stack([weight.energy for weight in weights]).sum(0)
    options: list[tuple[float, bool, torch.Tensor, list[float] | None]] = []
    for centred in (False, True) if is_linear else (False,):
        shift = mean * centred
        low, high = statistics.low - shift, statistics.high - shift
        for smoothing in _smoothings(torch.maximum(high, -low), weights):
            # A zero is exact, unless it is shifted.
            gain = (energy * smoothing.square() * (1 if centred else statistics.share_not_zero)).sum()
            of_weights = sum(weight.noise(smoothing, variance, 127) for weight in weights)
            least = ((lows - shift) / smoothing).amin(1).clamp(max=0)
            most = ((highs - shift) / smoothing).amax(1).clamp(min=0)
            if is_linear:
                by_call = of_weights + gain * ((most - least) / LEVELS).square().mean()
                options.append((float(by_call) * _STATIC_NOISE, centred, smoothing, None))
                ends = (low / smoothing).min().clamp(max=0), (high / smoothing).max().clamp(min=0)
            else:  # The most extreme images may saturate a little, for finer steps in all the others.
                ends = least.quantile(1 - _COVERED), most.quantile(_COVERED)
            noise = of_weights + gain * ((ends[1] - ends[0]) / LEVELS).square()
            options.append((float(noise), centred, smoothing, _rounded(torch.stack(ends)).tolist()))
    _, centred, smoothing, fixed = min(options, key=lambda option: option[0])
    return InputPlan(
        mean=mean.tolist(),
        centred=centred,
        smoothing=_unless_ones(smoothing),
        range=(fixed[0], fixed[1]) if fixed and fixed[1] - fixed[0] >= LEAST_RANGE else None,
    )


def _smoothings(size: torch.Tensor, weights: list[_WeightSummary]) -> list[torch.Tensor]:
    """The factors to try for channels of these sizes, of which the first changes nothing."""
    size = size.double()
    largest = torch.stack([weight.largest.amax(1).flatten() for weight in weights]).amax(0)
    found = [torch.ones_like(size)]
    if size.any() and largest.any():
        size, largest = (each / each[each > 0].median() for each in (size, largest))
        size, largest = size.clamp(_QUIETEST, 1e6), largest.clamp(_QUIETEST, 1e6)
        found += [_rounded(size**strength / largest ** (1 - strength)) for strength in _STRENGTHS]
    return found


def _unless_ones(smoothing: torch.Tensor) -> list[float] | None:
    return None if bool((smoothing == 1).all()) else smoothing.tolist()


def _rounded(numbers: torch.Tensor) -> torch.Tensor:
    """With few digits, so that the plan is short."""
    return torch.tensor([float(f"{each:.{_DIGITS}g}") for each in numbers.tolist()], dtype=torch.float64)

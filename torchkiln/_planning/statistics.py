"""What each layer's input looks like over the calibration samples. Its size does not grow with theirs."""

import contextlib
from collections.abc import Iterable, Iterator

import torch

from torchkiln._errors import Code, TorchKilnError
from torchkiln._inputs.datasets import naming
from torchkiln._parity.dataset import OnProgress
from torchkiln._planning.programs import BoundSample
from torchkiln._precision.layers import WeightedLayer
from torchkiln.frontend.program.evaluation import reason, run_node, walk_graph

# How many rows of a linear layer's input, or images of a convolution's, are kept.
_KEPT = 256


class InputStatistics:
    """By channel. `lows` and `highs` have the extremes of some images, or some rows themselves."""

    def __init__(self, layer: WeightedLayer, samples: int) -> None:
        self._is_image, self._channels = layer.kind == "convolution", layer.channels
        self._kept_of_each = max(1, _KEPT // samples)
        self._random = torch.Generator().manual_seed(0)
        self.count = 0
        self._sums = torch.zeros(3, layer.channels, dtype=torch.float64)
        self.low = torch.full((layer.channels,), torch.inf, dtype=torch.float32)
        self.high = -self.low
        self._lows: list[torch.Tensor] = []
        self._highs: list[torch.Tensor] = []

    def add(self, x: torch.Tensor) -> None:
        x = x.float().nan_to_num(0, 0, 0)
        x = x.flatten(2) if self._is_image else x.reshape(-1, self._channels, 1)
        lows, highs = (x.amin(2), x.amax(2)) if self._is_image else (x[..., 0], x[..., 0])
        self.low, self.high = self.low.minimum(lows.amin(0)), self.high.maximum(highs.amax(0))
        self.count += x.shape[0] * x.shape[2]
        self._sums += torch.stack([each.sum((0, 2)) for each in (x, x.square(), x.sign().abs())])
        kept = torch.randperm(len(x), generator=self._random)[: self._kept_of_each]
        self._lows.append(lows[kept])
        self._highs.append(highs[kept] if self._is_image else self._lows[-1])

    @property
    def mean(self) -> torch.Tensor:
        return self._sums[0] / self.count

    @property
    def variance(self) -> torch.Tensor:
        return (self._sums[1] / self.count - self.mean.square()).clamp(min=0)

    @property
    def share_not_zero(self) -> torch.Tensor:
        return self._sums[2] / self.count

    @property
    def lows(self) -> torch.Tensor:
        return torch.cat(self._lows)

    @property
    def highs(self) -> torch.Tensor:
        return torch.cat(self._highs)


def gather_statistics(
    samples: Iterable[BoundSample], count: int, on_progress: OnProgress
) -> dict[str, InputStatistics]:
    """By layer. Layers that read one input have one object."""
    found: dict[str, InputStatistics] = {}
    for done, sample in enumerate(samples, 1):
        wanted: dict[tuple[torch.fx.Node, str], InputStatistics] = {}
        for layer in sample.layers:
            if layer.can_be_calibrated:
                known = found.get(layer.name) or InputStatistics(layer, count)
                found.setdefault(layer.name, wanted.setdefault((layer.x, layer.kind), known))
        with running(sample):
            for node, value in walk_graph(sample.program.graph, sample.operands, run_node):
                for kind in ("linear", "convolution"):
                    if (statistics := wanted.pop((node, kind), None)) and value.numel():
                        statistics.add(value)
                if not wanted:  # The last layer, often the largest, need not run.
                    break
        on_progress(done, count)
    return {name: each for name, each in found.items() if each.count}


@contextlib.contextmanager
def running(sample: BoundSample) -> Iterator[None]:
    """Names the sample on which the model's graph raises."""
    with naming(sample.name), torch.no_grad():
        try:
            yield
        except (RuntimeError, IndexError, ValueError) as error:
            raise TorchKilnError(f"The model raises {reason(error)}", code=Code.MODEL_RAISED) from error

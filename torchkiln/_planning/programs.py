"""The exact program of each sample, to run in PyTorch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from torchkiln._build import BuildSource
from torchkiln._errors import TorchKilnError
from torchkiln._inputs.datasets import Sample, naming
from torchkiln._precision.layers import WeightedLayer, find_layers
from torchkiln._versions import MOST_VERSIONS
from torchkiln.frontend.program.program import Program


@dataclass(frozen=True)
class BoundSample:
    """`operands` are the values of the program's placeholders."""

    name: str
    program: Program
    layers: list[WeightedLayer]
    operands: list[torch.Tensor]


class Programs:
    """A sample that needs another version of the code needs another program too."""

    def __init__(self, source: BuildSource, program: Program) -> None:
        self._source, self.first = source, program
        self.layers = find_layers(program)
        self._known = [(program, self.layers)]

    def bind(self, samples: Iterable[Sample]) -> Iterator[BoundSample]:
        for sample in samples:
            with naming(sample.name):
                bound = self._bind(sample)
            yield bound

    def _bind(self, sample: Sample) -> BoundSample:
        call, refusals = sample.call, []
        for program, layers in self._known:
            try:
                inputs = program.signature.flatten(call.args, call.kwargs)
            except TorchKilnError as refusal:
                refusals.append(refusal)
            else:
                weights, state = (
                    [w.read().detach() for w in each] for each in (program.weights, program.state)
                )
                return BoundSample(sample.name, program, layers, [*weights, *inputs, *state])
        if not self._source.kind_of(self.first, call):
            raise refusals[0]
        program = self._source.capture(call)
        program.signature.flatten(call.args, call.kwargs)
        self._known = [*self._known[: MOST_VERSIONS - 1], (program, find_layers(program))]
        return self._bind(sample)

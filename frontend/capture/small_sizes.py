"""Judges a graph at sizes 0 and 1, which export assumes that no dynamic size has, and records no guard for.

Refusing those sizes would refuse a batch of one. So each pattern of them is tried when it first comes.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch

from torchkiln._errors import TorchKilnError
from torchkiln.frontend.calling.contract import Contract, Shape, SmallSizes
from torchkiln.frontend.calling.sizes import evaluate_rule, small_sizes, untested_small_sizes
from torchkiln.frontend.capture.agreement import agrees
from torchkiln.frontend.capture.example import ExampleCall
from torchkiln.frontend.normalising.size_rules import InputSizes
from torchkiln.frontend.program.program import Program

# Each pattern costs two runs in eager. Those with the fewest small sizes come first.
_MOST_PATTERNS = 32
_MOST_CANDIDATES = 20_000


@dataclass
class SmallSizeCheck:
    program: Program
    example: ExampleCall
    sizes: InputSizes
    _passed: set[SmallSizes] = field(default_factory=lambda: {()}, init=False)

    @property
    def contract(self) -> Contract:
        return self.program.binder.contract

    def check(self, tensors: Sequence[torch.Tensor]) -> None:
        small = small_sizes(self.contract.inputs, [tensor.shape for tensor in tensors])
        if small not in self._passed:
            if not agrees(self.program, self.example.with_tensors(tensors)):
                raise untested_small_sizes(self.contract.inputs, small)
            self._passed.add(small)

    def patterns(self) -> tuple[SmallSizes, ...]:
        """The patterns that the graph is right for, found on made-up inputs."""
        patterns: dict[SmallSizes, bool] = {}
        for shapes in itertools.islice(self._small_shapes(), _MOST_CANDIDATES):
            pattern = small_sizes(self.contract.inputs, shapes)
            is_new = pattern and pattern not in patterns
            if is_new and all(evaluate_rule(rule, shapes) for rule in self.contract.rules):
                patterns[pattern] = any(self._passes(shapes, fill) for fill in (1, 0))
            if len(patterns) == _MOST_PATTERNS:
                break
        return tuple(pattern for pattern, passes in patterns.items() if passes)

    def _small_shapes(self) -> Iterator[list[Shape]]:
        example = self.sizes.examples
        symbols = sorted(example, key=str)
        # Rules often tie sizes that the example has equal, so those are first made small together.
        alike = [[s for s in symbols if example[s] == n] for n in dict.fromkeys(map(example.get, symbols))]
        for small, groups in itertools.product(((1,), (1, 0)), (alike, [[symbol] for symbol in symbols])):
            for count in range(1, len(groups) + 1):
                for chosen in itertools.combinations(groups, count):
                    for picks in itertools.product(small, repeat=count):
                        picked = {s: pick for group, pick in zip(chosen, picks, strict=True) for s in group}
                        values = example | picked
                        shapes = [tuple(int(n.xreplace(values)) for n in each) for each in self.sizes.shapes]
                        if all(size >= 0 for shape in shapes for size in shape):
                            yield shapes

    def _passes(self, shapes: Sequence[Shape], fill: int) -> bool:
        """`fill` is the value of every integer, which may be an index."""
        generator = torch.Generator().manual_seed(0)
        dtypes = [getattr(torch, spec.dtype) for spec in self.contract.inputs]
        tensors = [
            torch.rand(shape, generator=generator).to(dtype)
            if dtype.is_floating_point
            else torch.full(shape, fill, dtype=dtype)
            for dtype, shape in zip(dtypes, shapes, strict=True)
        ]
        try:
            self.check(tensors)
        except TorchKilnError:
            return False
        return True

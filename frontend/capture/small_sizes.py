"""Judges a graph at sizes 0 and 1, which export assumes that no dynamic size has, and records no guard for.

Refusing those sizes would refuse a batch of one. So each pattern of them is judged when it first comes. The
graph is right for it if tracing would give the same graph: each node has the shape that the model's code saw,
and each comparison of sizes comes out as it did. If one does not, the model is traced again to compare.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import sympy
import torch

from torchkiln._errors import TorchKilnError
from torchkiln.frontend.calling.contract import Contract, Shape, SmallSizes, Tree
from torchkiln.frontend.calling.sizes import evaluate_rule, size_name, small_sizes, untested_small_sizes
from torchkiln.frontend.capture.agreement import agrees
from torchkiln.frontend.capture.example import ExampleCall
from torchkiln.frontend.normalising.size_rules import InputSizes
from torchkiln.frontend.program.equivalence import ValueNumbering
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.structure import Call
from torchkiln.frontend.tracing.comparisons import SizeComparison

# Each pattern costs two runs in eager. Those with the fewest small sizes come first.
_MOST_PATTERNS = 32
_MOST_CANDIDATES = 20_000


@dataclass
class SmallSizeCheck:
    program: Program
    example: ExampleCall
    sizes: InputSizes
    comparisons: Sequence[SizeComparison] | None  # None if they do not show all that the model did with sizes
    trace_again: Callable[[ExampleCall], Program]
    _verdicts: dict[SmallSizes, bool] = field(default_factory=lambda: {(): True}, init=False)

    @property
    def contract(self) -> Contract:
        return self.program.binder.contract

    def check(self, tensors: Sequence[torch.Tensor]) -> None:
        shapes = [tensor.shape for tensor in tensors]
        small = small_sizes(self.contract.inputs, shapes)
        if small not in self._verdicts:
            example = self.example.with_tensors(tensors)
            self._verdicts[small] = agrees(self.program, example, self.sizes.solve(shapes)) and (
                self._compares_alike(small) or self._traces_alike(small, example)
            )
        if not self._verdicts[small]:
            raise untested_small_sizes(self.contract.inputs, small)

    def _compares_alike(self, small: SmallSizes) -> bool:
        if self.comparisons is None:
            return False
        sizes = self.sizes.given(small)
        for symbol in {symbol for size in sizes.values() for symbol in size.free_symbols}:
            at_least_two = sympy.Dummy(integer=True, nonnegative=True) + 2
            sizes = {key: size.xreplace({symbol: at_least_two}) for key, size in sizes.items()}
        involved = {symbol for symbol, size in sizes.items() if size.is_number}
        return all(
            each.condition(sizes) == sympy.true for each in self.comparisons if each.symbols & involved
        )

    def _traces_alike(self, small: SmallSizes, example: ExampleCall) -> bool:
        try:
            other = self.trace_again(example.with_small_axes_fixed())
        except Exception:  # Another version will fail in the same way, and say why.
            return False
        ours, theirs, numbering = self.contract, other.binder.contract, ValueNumbering()
        fingerprints = {
            numbering.fingerprint(
                program,
                program.placeholders[len(program.weights) :],
                [Tree(kind="result", index=index) for index in range(len(program.results))],
                InputSizes([node.meta["val"] for node in program.inputs]).given(small),
            )
            for program in (self.program, other)
        }
        fixed = {size_name(index, axis): str(size) for index, axis, size in small}
        rules = {
            re.sub(r"size_\d+_\d+", lambda name: fixed.get(name[0], name[0]), rule) for rule in ours.rules
        }
        return (
            len(fingerprints) == 1
            and (ours.result.model_dump(), ours.mutated) == (theirs.result.model_dump(), theirs.mutated)
            and rules.issuperset(theirs.rules)
        )

    def other_calls(self) -> Iterator[Call]:
        """A made-up call for each pattern of ones at which the model's code takes another branch."""
        passing = self.patterns()
        for pattern, shapes in self._candidates().items():
            if pattern not in passing and all(n for *_, n in pattern) and not self._compares_alike(pattern):
                yield self.example.call(self._made_up(shapes, 0))

    def patterns(self) -> tuple[SmallSizes, ...]:
        """The patterns that the graph is right for, found on made-up inputs."""
        candidates = self._candidates().items()
        return tuple(p for p, shapes in candidates if any(self._passes(shapes, fill) for fill in (1, 0)))

    def _candidates(self) -> dict[SmallSizes, list[Shape]]:
        found: dict[SmallSizes, list[Shape]] = {}
        for shapes in itertools.islice(self._small_shapes(), _MOST_CANDIDATES):
            pattern = small_sizes(self.contract.inputs, shapes)
            is_new = pattern and pattern not in found
            if is_new and all(evaluate_rule(rule, shapes) for rule in self.contract.rules):
                found[pattern] = shapes
            if len(found) == _MOST_PATTERNS:
                break
        return found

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
        try:
            self.check(self._made_up(shapes, fill))
        except TorchKilnError:
            return False
        return True

    def _made_up(self, shapes: Sequence[Shape], fill: int) -> list[torch.Tensor]:
        """`fill` is the value of every integer, which may be an index."""
        generator = torch.Generator().manual_seed(0)
        dtypes = [getattr(torch, spec.dtype) for spec in self.contract.inputs]
        return [
            torch.rand(shape, generator=generator).to(dtype)
            if dtype.is_floating_point
            else torch.full(shape, fill, dtype=dtype)
            for dtype, shape in zip(dtypes, shapes, strict=True)
        ]

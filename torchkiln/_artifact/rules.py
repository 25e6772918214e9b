"""Restates what capture assumed about sizes, so that an artifact can check it without PyTorch."""

import ast
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from torchkiln._artifact.description import SmallSizes, Tensor
from torchkiln._artifact.sizes import Shape, holds, size_name, small_sizes
from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.shapes import FloorDiv, PythonPrinter
from torchkiln.frontend.calling.sizes import SizeRules
from torchkiln.frontend.program.binding import Binder

# Each pattern of small sizes costs two runs in eager. Those with the fewest small sizes come first.
_MOST_PATTERNS = 32
_MOST_CANDIDATES = 20_000


def rules_of(sizes: SizeRules, inputs: Sequence[Tensor], examples: Sequence[Shape]) -> tuple[str, ...]:
    try:
        rules = [PythonPrinter().doprint(each) for each in _conditions(sizes) if each is not sympy.true]
        if sizes.guards:
            naming = _NamingSizes(sizes.scope([_Sized.of(index, spec) for index, spec in enumerate(inputs)]))  # type: ignore[misc]
            rules += [ast.unparse(naming.visit(ast.parse(guard, mode="eval"))) for guard in sizes.guards]
        for rule in rules:
            holds(rule, examples)
    except Exception as error:
        raise TorchKilnError(
            f"The model's conditions on its sizes cannot be checked without PyTorch: {error!r}.",
            code=Code.UNSUPPORTED_MODEL,
            stage="save",
            hint="Compile it with fewer dynamic axes.",
        ) from error
    return tuple(dict.fromkeys(rules))


def _size(index: int, axis: int) -> sympy.Symbol:
    return sympy.Symbol(size_name(index, axis), integer=True)


def _conditions(sizes: SizeRules) -> Iterator[sympy.Basic]:
    values: dict[sympy.Symbol, sympy.Expr] = {}
    for axis in sorted(sizes.axes, key=lambda axis: (not axis.size.is_Symbol, len(axis.size.free_symbols))):
        size = _size(axis.position, axis.index)
        if len(unknown := axis.size.free_symbols - values.keys()) == 1:
            (symbol,) = unknown
            step, start = sympy.Poly(axis.size, symbol).all_coeffs()
            values[symbol] = FloorDiv(size - start, step).xreplace(values)
            if start:
                yield values[symbol] >= 0
        if len(unknown) <= 1:
            yield sympy.Eq(size, axis.size.xreplace(values))
        low, high = sizes.ranges.get(axis.size, (0, math.inf))
        if low > 2:  # See `SizeRules._check_range`.
            yield size >= int(low)
        if high < 2**63 - 2:
            yield size <= int(high)
    for condition in sizes.conditions:
        yield condition.xreplace(values)


@dataclass(frozen=True)
class _Sized:
    """Stands for an input in a guard."""

    shape: tuple[Any, ...]

    @classmethod
    def of(cls, index: int, spec: Tensor) -> "_Sized":
        return cls(
            tuple(_size(index, axis) if size is None else size for axis, size in enumerate(spec.shape))
        )

    def size(self) -> tuple[Any, ...]:
        return self.shape

    def stride(self) -> tuple[Any, ...]:
        return tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def storage_offset(self) -> int:
        return 0


class _NamingSizes(ast.NodeTransformer):
    """Turns a path such as `L['x'].size()[0]` into what it leads to."""

    def __init__(self, scope: Mapping[str, Any]) -> None:
        self._scope = scope

    def visit(self, node: ast.AST) -> Any:
        root = node
        while isinstance(root, ast.Subscript | ast.Attribute | ast.Call):
            root = root.func if isinstance(root, ast.Call) else root.value
        if not (isinstance(root, ast.Name) and root.id == "L"):
            return self.generic_visit(node)
        return ast.parse(repr(eval(ast.unparse(node), {"L": self._scope})), mode="eval").body


def agreeing_small_sizes(
    binder: Binder, inputs: Sequence[Tensor], rules: Sequence[str], examples: Sequence[Shape]
) -> tuple[SmallSizes, ...] | None:
    """A compiled model tries sizes of 0 and 1 beside eager when they first come. An artifact cannot."""
    if binder.verify is None:
        return None
    candidates = itertools.islice(_small_shapes(binder.sizes, examples), _MOST_CANDIDATES)
    allowed = (shapes for shapes in candidates if all(holds(rule, shapes) for rule in rules))
    patterns: dict[SmallSizes, bool] = {}
    for shapes in allowed:
        if (pattern := small_sizes(inputs, shapes)) and pattern not in patterns:
            patterns[pattern] = any(_agrees(binder, shapes, fill) for fill in (1, 0))
        if len(patterns) == _MOST_PATTERNS:
            break
    return tuple(pattern for pattern, agrees in patterns.items() if agrees)


def _small_shapes(sizes: SizeRules, examples: Sequence[Shape]) -> Iterator[list[Shape]]:
    example = {a.size: examples[a.position][a.index] for a in sizes.axes if a.size.is_Symbol}
    symbols = sorted({symbol for axis in sizes.axes for symbol in axis.size.free_symbols}, key=str)
    # Rules often tie sizes that the example has equal, so those are first made small together.
    alike = [[s for s in symbols if example.get(s) == n] for n in dict.fromkeys(map(example.get, symbols))]
    for small, groups in itertools.product(((1,), (1, 0)), (alike, [[symbol] for symbol in symbols])):
        for count in range(1, len(groups) + 1):
            for chosen in itertools.combinations(groups, count):
                for picks in itertools.product(small, repeat=count):
                    values = {symbol: example.get(symbol, 2) for symbol in symbols}
                    values |= {s: pick for group, pick in zip(chosen, picks, strict=True) for s in group}
                    shapes = list(map(list, examples))
                    for axis in sizes.axes:
                        shapes[axis.position][axis.index] = int(axis.size.xreplace(values))
                    if all(size >= 0 for shape in shapes for size in shape):
                        yield list(map(tuple, shapes))


def _agrees(binder: Binder, shapes: Sequence[Shape], fill: int) -> bool:
    """`fill` is the value of every integer, which may be an index."""
    assert binder.verify is not None
    generator = torch.Generator().manual_seed(0)
    tensors = [
        torch.rand(shape, generator=generator).to(spec.dtype)
        if spec.dtype.is_floating_point
        else torch.full(shape, fill, dtype=spec.dtype)
        for spec, shape in zip(binder.inputs, shapes, strict=True)
    ]
    try:
        binder.verify(tensors)
    except TorchKilnError:
        return False
    return True

"""Builds operations on whole tensors: Linalg generics, tensor operations and scf loops.

A loop index is a sympy symbol, so a rule indexes a tensor with ordinary arithmetic. An affine index becomes
an indexing map, which the backend can schedule; any other becomes a `tensor.extract`.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import sympy
import torch
from torch_mlir import ir

from torchkiln.frontend.lowering.builder.scalars import Scalar, check, element_type, emit, integer_attribute
from torchkiln.frontend.lowering.builder.sizes import SizeBuilder, from_index, require_equal
from torchkiln.frontend.lowering.steps.graph import Shape, Size, Value, plain
from torchkiln.frontend.lowering.steps.sizes import same_size

Index: TypeAlias = list[Any]  # for each axis an int, a sympy expression or an integer Scalar


@dataclass(frozen=True, eq=False)
class Tensor(Value):
    """A tensor of the step graph, with the SSA value that holds it."""

    value: ir.Value


def tensor_type(shape: Sequence[Size], dtype: torch.dtype) -> ir.Type:
    return ir.RankedTensorType.get(_static(shape), element_type(dtype))


def _static(sizes: Sequence[Any]) -> list[int]:
    return [size if isinstance(size, int) else ir.ShapedType.get_dynamic_size() for size in sizes]


def _segments(*counts: int) -> ir.Attribute:
    return ir.DenseI32ArrayAttr.get(counts)


@dataclass
class _GenericOp:
    """A `linalg.generic` whose body is being built. It gains an input for each affine read."""

    body: ir.Block
    extents: dict[sympy.Symbol, Size]
    inputs: list[ir.Value] = field(default_factory=list)
    maps: list[ir.AffineMap] = field(default_factory=list)
    bounded: set[sympy.Symbol] = field(default_factory=set)  # the loops whose extent an operand's shape gives
    loads: list[tuple[Any, Size]] = field(default_factory=list)  # each position that is read, with its size

    def read(self, tensor: Tensor, index: Index) -> ir.Value | None:
        terms = [self._affine(position, size) for position, size in zip(index, tensor.shape, strict=True)]
        if any(term is None for term in terms):
            return None
        self.inputs.append(tensor.value)
        self.maps.append(ir.AffineMap.get(len(self.extents), 0, terms))
        self.bounded.update(position for position in index if position in self.extents)
        return self.body.add_argument(element_type(tensor.dtype), ir.Location.current)

    def _affine(self, position: Any, size: Size) -> ir.AffineExpr | None:
        if isinstance(position, Scalar):
            return None
        if isinstance(position, int):
            return ir.AffineConstantExpr.get(position)
        loops = list(self.extents)
        if position in self.extents:  # Linalg takes a loop's extent from any axis that it alone indexes
            return (
                ir.AffineDimExpr.get(loops.index(position))
                if same_size(self.extents[position], size)
                else None
            )
        factors = dict(position.as_coefficients_dict())
        offset = factors.pop(1, 0)
        if not all(loop in self.extents and factor.is_Integer for loop, factor in factors.items()):
            return None
        if any(factor < 0 for factor in factors.values()):  # Linalg's verifier misjudges the bounds of these
            return None
        terms = [
            ir.AffineDimExpr.get(place) * int(factors[i]) for place, i in enumerate(loops) if i in factors
        ]
        return sum(terms[1:], terms[0]) + int(offset)


class Builder(SizeBuilder):
    """Emits operations at the current insertion point and location."""

    def __init__(self, seed: Tensor | None) -> None:
        super().__init__()
        self.seed = seed
        self.random_streams = itertools.count(1)
        self._generic: _GenericOp | None = None
        self._broadcast_from: dict[ir.Value, Tensor] = {}

    def _dynamic(self, sizes: Sequence[Any]) -> list[ir.Value]:
        return [self.index(size) for size in sizes if not isinstance(size, int)]

    def _tensor(
        self,
        name: str,
        shape: Sequence[Size],
        dtype: torch.dtype,
        *operands: ir.Value,
        **attributes: ir.Attribute,
    ) -> Tensor:
        shape = tuple(map(plain, shape))
        return Tensor(shape, dtype, emit(name, tensor_type(shape, dtype), *operands, **attributes))

    def empty(self, shape: Sequence[Size], dtype: torch.dtype) -> Tensor:
        return self._tensor("tensor.empty", shape, dtype, *self._dynamic([plain(size) for size in shape]))

    def full(self, shape: Sequence[Size], dtype: torch.dtype, number: Any) -> Tensor:
        element, empty = self.scalar(number, dtype), self.empty(shape, dtype)
        operands, attributes = [element.value, empty.value], {"operandSegmentSizes": _segments(1, 1)}
        fill = ir.Operation.create("linalg.fill", [empty.value.type], operands, attributes, regions=1)
        body = fill.regions[0].blocks.append(element.value.type, element.value.type)
        ir.Operation.create("linalg.yield", [], [body.arguments[0]], ip=ir.InsertionPoint(body))
        return Tensor(empty.shape, dtype, fill.result)

    def load(self, tensor: Tensor, index: Sequence[Any]) -> Scalar:
        """Reads one element.

        Within `tabulate` and `reduce`, an index made of loop indices and dynamic sizes is checked. The caller
        keeps a Scalar in bounds, and may count on the axis not being empty.
        """
        index = [plain(position) for position in index]
        value = None
        if self._generic:
            self._generic.loads += zip(index, tensor.shape, strict=True)
            value = self._generic.read(tensor, index)
        if value is None:
            value = emit("tensor.extract", element_type(tensor.dtype), tensor.value, *map(self.index, index))
        return Scalar(value, tensor.dtype)

    def broadcast(self, operand: Any, index: Index, dtype: torch.dtype) -> Scalar:
        """An element of a tensor broadcast to the shape that `index` runs over, or a number; in `dtype`."""
        if not isinstance(operand, Tensor):
            return self.scalar(operand, dtype)
        return self.load(operand, aligned(operand.shape, index)).to(dtype)

    def expand(self, tensor: Tensor, shape: Sequence[Size], dtype: torch.dtype) -> Tensor:
        result = self.tabulate(shape, dtype, lambda index: self.broadcast(tensor, index, dtype))
        if dtype == tensor.dtype:
            self._broadcast_from[result.value] = self.before_broadcast(tensor)
        return result

    def before_broadcast(self, tensor: Tensor) -> Tensor:
        """What `expand` made the tensor from, or else the tensor itself."""
        return self._broadcast_from.get(tensor.value, tensor)

    def tabulate(
        self, shape: Sequence[Size], dtype: torch.dtype, element: Callable[[Index], Scalar]
    ) -> Tensor:
        """The tensor that holds `element(index)` at each index."""
        return self._linalg(self.empty(shape, dtype), (), lambda index, _: element(index), lambda _, new: new)

    def reduce(
        self,
        shape: Sequence[Size],
        dtype: torch.dtype,
        extents: Sequence[Size],
        element: Callable[[Index, Index], Scalar],
        combine: Callable[[Scalar, Scalar], Scalar] = Scalar.__add__,
        start: float = 0,
    ) -> Tensor:
        """At each index, `element(index, inner)` combined over every `inner` within `extents`."""
        initial = self.full(shape, dtype, start)
        return (
            initial if 0 in extents else self._linalg(initial, tuple(map(plain, extents)), element, combine)
        )

    def _linalg(
        self,
        initial: Tensor,
        extents: Shape,
        element: Callable[[Index, Index], Scalar],
        combine: Callable[[Scalar, Scalar], Scalar],
    ) -> Tensor:
        if initial.empty:
            return initial
        loops = [
            sympy.Symbol(f"i{n}", integer=True, nonnegative=True) for n in range(initial.rank + len(extents))
        ]
        outer, inner = loops[: initial.rank], loops[initial.rank :]
        # The inputs are known only once the body is built, so it is built in a placeholder operation.
        placeholder = ir.Operation.create("scf.execute_region", regions=1)
        generic = _GenericOp(
            placeholder.regions[0].blocks.append(), dict(zip(loops, initial.shape + extents, strict=True))
        )
        try:
            self._generic = generic
            with ir.InsertionPoint(generic.body):
                for axis, loop in enumerate(loops):
                    self.symbols[loop] = emit("linalg.index", ir.IndexType.get(), dim=integer_attribute(axis))
                new = element(outer, inner).to(initial.dtype)
        finally:
            self._generic = None
        self._check_bounds(generic)
        if window := [loop for loop in inner if loop not in generic.bounded]:
            generic.read(self.empty([generic.extents[loop] for loop in window], initial.dtype), window)
        with ir.InsertionPoint(generic.body):
            old = Scalar(generic.read(initial, outer), initial.dtype)
            ir.Operation.create("linalg.yield", [], [combine(old, new).value])
        kinds = ["parallel"] * len(outer) + ["reduction"] * len(inner)
        attributes = {
            "indexing_maps": ir.ArrayAttr.get([ir.AffineMapAttr.get(each) for each in generic.maps]),
            "iterator_types": ir.ArrayAttr.get(
                [ir.Attribute.parse(f"#linalg.iterator_type<{k}>") for k in kinds]
            ),
            "operandSegmentSizes": _segments(len(generic.inputs) - 1, 1),
        }
        op = ir.Operation.create(
            "linalg.generic", [initial.value.type], generic.inputs, attributes, regions=1
        )
        generic.body.append_to(op.regions[0])
        placeholder.erase()
        return Tensor(initial.shape, initial.dtype, op.result)

    def _check_bounds(self, generic: _GenericOp) -> None:
        """Stops a call whose sizes would take a load out of bounds. Export leaves no guard for 0 and 1."""
        for position, size in generic.loads:
            if position in generic.extents and same_size(generic.extents[position], size):
                continue
            last = 0 if isinstance(position, Scalar) else _largest(position, generic.extents)
            if last is None or (isinstance(last, int) and isinstance(size, int) and last < size):
                continue
            extents = [extent for extent in generic.extents.values() if not isinstance(extent, int)]
            key = sympy.Tuple(last, size, *extents)
            if key not in self.checked_sizes:
                self.checked_sizes.add(key)
                reached, limit = self.scalar(last), self.scalar(size)
                is_idle = [self.scalar(extent).eq(0) for extent in extents]
                holds = functools.reduce(operator.or_, is_idle, reached < limit)
                check(holds, "index {0} is out of range for size {1}", reached, limit)

    def cast(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        return self.tabulate(tensor.shape, dtype, lambda index: self.load(tensor, index))

    def reshape(self, tensor: Tensor, shape: Sequence[Size]) -> Tensor:
        shape = tuple(map(plain, shape))
        if shape == tensor.shape:
            return tensor
        message = "{0} elements cannot take a shape that has {1}"
        require_equal(self, math.prod(tensor.shape), math.prod(shape), message)
        if tensor.empty or 0 in shape:
            return self.empty(shape, tensor.dtype)
        if not shape or not tensor.shape:
            return self.tabulate(shape, tensor.dtype, lambda _: self.load(tensor, [0] * tensor.rank))
        sizes_type = ir.RankedTensorType.get([len(shape)], ir.IndexType.get())
        sizes = emit("tensor.from_elements", sizes_type, *map(self.index, shape))
        return self._tensor("tensor.reshape", shape, tensor.dtype, tensor.value, sizes)

    def slice(
        self, tensor: Tensor, starts: Sequence[Size], shape: Sequence[Size], steps: Sequence[Size]
    ) -> Tensor:
        operands, attributes = self._window([tensor.value], starts, shape, steps)
        return self._tensor("tensor.extract_slice", shape, tensor.dtype, *operands, **attributes)

    def insert(self, tensor: Tensor, starts: Sequence[Size], shape: Sequence[Size], part: Tensor) -> Tensor:
        """`tensor` with `part` in place of a slice. `part` may lack the slice's axes of size 1."""
        operands, attributes = self._window([part.value, tensor.value], starts, shape, [1] * tensor.rank)
        return self._tensor("tensor.insert_slice", tensor.shape, tensor.dtype, *operands, **attributes)

    def _window(
        self, tensors: list[ir.Value], *lists: Sequence[Size]
    ) -> tuple[list[ir.Value], dict[str, ir.Attribute]]:
        """The operands and attributes of a slice operation, from its offsets, sizes and strides."""
        lists = tuple([plain(size) for size in sizes] for sizes in lists)
        dynamic = [self._dynamic(sizes) for sizes in lists]
        attributes = {
            f"static_{name}": ir.DenseI64ArrayAttr.get(_static(sizes))
            for name, sizes in zip(("offsets", "sizes", "strides"), lists, strict=True)
        }
        attributes["operandSegmentSizes"] = _segments(*[1] * len(tensors), *map(len, dynamic))
        return [*tensors, *itertools.chain(*dynamic)], attributes

    def pad(self, tensor: Tensor, before: Sequence[Size], after: Sequence[Size], number: Any) -> Tensor:
        """Pads with `number`. No amount may be negative."""
        before, after = [plain(size) for size in before], [plain(size) for size in after]
        if all(size == 0 for size in before + after):
            return tensor
        shape = tuple(plain(sum(sizes)) for sizes in zip(before, tensor.shape, after, strict=True))
        if tensor.empty:
            return self.full(shape, tensor.dtype, number)
        element, low, high = self.scalar(number, tensor.dtype), self._dynamic(before), self._dynamic(after)
        attributes = {
            "static_low": ir.DenseI64ArrayAttr.get(_static(before)),
            "static_high": ir.DenseI64ArrayAttr.get(_static(after)),
            "operandSegmentSizes": _segments(1, len(low), len(high)),
        }
        result = tensor_type(shape, tensor.dtype)
        op = ir.Operation.create("tensor.pad", [result], [tensor.value, *low, *high], attributes, regions=1)
        body = op.regions[0].blocks.append(*[ir.IndexType.get()] * tensor.rank)
        ir.Operation.create("tensor.yield", [], [element.value], ip=ir.InsertionPoint(body))
        return Tensor(shape, tensor.dtype, op.result)

    def concatenate(self, tensors: Sequence[Tensor], axis: int, shape: Shape) -> Tensor:
        values = [tensor.value for tensor in tensors]
        return self._tensor("tensor.concat", shape, tensors[0].dtype, *values, dim=integer_attribute(axis))

    def never_empty(self, tensor: Tensor, axis: int) -> Tensor:
        """The tensor, with a spare last element on an axis that may be empty, for loads that are not used."""
        size = tensor.shape[axis]
        spare = int(not isinstance(size, int) or size == 0)
        return self.pad(tensor, [0] * tensor.rank, replaced([0] * tensor.rank, axis, spare), 0)

    def retype(self, tensor: Tensor, shape: Shape) -> Tensor:
        """The same tensor, under other expressions for its sizes."""
        if _static(shape) == _static(tensor.shape):
            return Tensor(shape, tensor.dtype, tensor.value)
        return self._tensor("tensor.cast", shape, tensor.dtype, tensor.value)

    @contextmanager
    def _unchecked(self) -> Iterator[None]:
        """A loop within a generic may run no times, so its own bounds must keep its loads safe."""
        loads = list(self._generic.loads) if self._generic else []
        yield
        if self._generic:
            self._generic.loads = loads

    def loop(
        self, extents: Sequence[Any], carried: Sequence[Any], body: Callable[..., Sequence[Any]]
    ) -> list[Any]:
        """Run `carried = body(index, *carried)` for each index within `extents`, in row-major order.

        What is carried is Scalars, and so is the index.
        """
        if any(isinstance(extent, int) and extent == 0 for extent in extents):
            return list(carried)
        if not extents:
            return list(body([], *carried))
        values = [item.value for item in carried]
        types, bounds = [value.type for value in values], map(self.index, (0, extents[0], 1))
        op = ir.Operation.create("scf.for", types, [*bounds, *values], regions=1)
        block = op.regions[0].blocks.append(ir.IndexType.get(), *types)
        counter, *arguments = block.arguments
        with ir.InsertionPoint(block), self._unchecked():
            first = from_index(counter)
            results = self.loop(
                extents[1:], with_values(carried, arguments), lambda rest, *c: body([first, *rest], *c)
            )
            ir.Operation.create("scf.yield", [], [item.value for item in results])
        return with_values(carried, op.results)


def _largest(position: Size, extents: dict[sympy.Symbol, Size]) -> Size | None:
    """The position's largest value over the loops. None if it is not monotonic, or a rule's own counter."""
    if isinstance(position, int):
        return position
    ends = {}
    for symbol in position.free_symbols:
        if isinstance(symbol, sympy.Dummy):
            return None
        if symbol in extents:
            slope = position.diff(symbol)
            if slope.is_nonnegative is None and not slope.is_nonpositive:
                return None
            ends[symbol] = sympy.sympify(extents[symbol] - 1 if slope.is_nonnegative else 0)
    return plain(position.xreplace(ends))


def with_values(items: Sequence[Any], values: Sequence[ir.Value]) -> list[Any]:
    """The same tensors or Scalars, held by other SSA values."""
    return [replace(item, value=value) for item, value in zip(items, values, strict=True)]


def aligned(shape: Shape, index: Index) -> Index:
    """Where an operand of `shape` is read for the result at `index`, by the rules of broadcasting."""
    trailing = index[len(index) - len(shape) :]
    return [0 if size == 1 else position for size, position in zip(shape, trailing, strict=True)]


def replaced(items: Sequence[Any], axis: int, item: Any) -> list[Any]:
    """A copy of an index or a shape, with another entry for one axis."""
    copy = list(items)
    copy[axis] = item
    return copy


def flat_position(index: Index, shape: Sequence[Size]) -> Size:
    """The position of an index in row-major order."""
    flat = index[0] if index else 0
    for position, size in zip(index[1:], shape[1:], strict=True):
        flat = flat * size + position
    return flat


def unflattened(b: Builder, flat: Scalar, shape: Sequence[Size]) -> list[Scalar]:
    """The index at a position in row-major order."""
    index = []
    for size in map(b.scalar, reversed(shape[1:])):
        index.append(flat % size)
        flat = flat / size
    return [flat, *reversed(index)][: len(shape)]

"""Builds scf code from an imperative algorithm: variables, arrays, loops and branches.

    r = Routine(b)
    counts = r.array(b.full([4], torch.int64, 0))
    with r.kernel(x.shape[0]) as i, r.if_(b.load(x, [i]) > 0):
        counts[0] += 1
    return counts.tensor

Each loop or branch carries exactly the variables that it assigns to. Arrays are buffers, not tensors, because
upstream's bufferization takes time exponential in the number of loops and branches that a tensor passes.
LLVM vectorises an innermost `for_` that has no branch.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch_mlir import ir

from torchkiln.frontend.lowering.builder.scalars import Operand, Scalar, element_type, emit, integer_attribute
from torchkiln.frontend.lowering.builder.sizes import from_index
from torchkiln.frontend.lowering.builder.tensors import Builder, Tensor, tensor_type
from torchkiln.frontend.lowering.steps.graph import Shape, Size, plain


@dataclass(eq=False)
class _VariableSlot:
    value: ir.Value


class Variable(Scalar):
    """A mutable Scalar. `now` is a snapshot, which later assignments do not change."""

    _cell: _VariableSlot

    def __init__(self, cell: _VariableSlot, dtype: torch.dtype) -> None:
        self.__dict__.update(_cell=cell, dtype=dtype)

    @property
    def value(self) -> ir.Value:
        return self._cell.value

    @property
    def now(self) -> Scalar:
        return Scalar(self.value, self.dtype)

    def set(self, new: Operand) -> None:
        self._cell.value = self.like(new).to(self.dtype).value


@dataclass(eq=False)
class _ArrayStorage:
    """An array's `buffer` inside the `kernel` loop, and its `tensor`, if it has one, before and after."""

    shape: Shape
    dtype: torch.dtype
    tensor: ir.Value | None = None
    buffer: ir.Value | None = None

    def allocate(self, dynamic_sizes: Sequence[ir.Value]) -> None:
        kind, segments = (
            tensor_type(self.shape, self.dtype),
            ir.DenseI32ArrayAttr.get([len(dynamic_sizes), 0]),
        )
        buffer_type = ir.MemRefType.get(kind.shape, kind.element_type)
        self.buffer = emit("memref.alloc", buffer_type, *dynamic_sizes, operandSegmentSizes=segments)
        if self.tensor is not None:
            operands, attributes = [self.tensor, self.buffer], {"writable": ir.UnitAttr.get()}
            ir.Operation.create("bufferization.materialize_in_destination", [], operands, attributes)


@dataclass(frozen=True)
class Array:
    """A mutable array, for use inside the `kernel` loop. The caller keeps every index in bounds."""

    _b: Builder
    _storage: _ArrayStorage
    _leading: tuple[Any, ...] = ()

    @property
    def shape(self) -> Shape:
        return self._storage.shape[len(self._leading) :]

    @property
    def dtype(self) -> torch.dtype:
        return self._storage.dtype

    @property
    def tensor(self) -> Tensor:
        assert self._storage.tensor is not None, "scratch is no tensor"
        return Tensor(self.shape, self.dtype, self._storage.tensor)

    def part(self, *leading: Any) -> "Array":
        """The same array, with its first indices fixed."""
        return replace(self, _leading=self._leading + leading)

    def _place(self, index: Any) -> list[ir.Value]:
        positions = [*self._leading, *(index if isinstance(index, tuple) else [index])]
        return [self._storage.buffer, *map(self._b.index, positions)]

    def __getitem__(self, index: Any) -> Scalar:
        return Scalar(emit("memref.load", element_type(self.dtype), *self._place(index)), self.dtype)

    def __setitem__(self, index: Any, element: Any) -> None:
        ir.Operation.create(
            "memref.store", [], [self._b.scalar(element, self.dtype).value, *self._place(index)]
        )

    def swap(self, first: Any, second: Any) -> None:
        self[first], self[second] = self[second], self[first]


@dataclass
class _PendingBlock:
    """A block under construction, with the variables that it assigns to and their values before it."""

    placeholder: ir.Operation
    block: ir.Block
    cells: list[_VariableSlot] = field(default_factory=list)
    initials: list[ir.Value] = field(default_factory=list)

    @property
    def types(self) -> list[ir.Type]:
        return [value.type for value in self.initials]

    def move_to(self, region: ir.Region) -> None:
        self.block.append_to(region)
        self.placeholder.erase()

    def assign(self, values: Sequence[ir.Value]) -> None:
        for cell, value in zip(self.cells, values, strict=True):
            cell.value = value


class Routine:
    """Builds one imperative algorithm."""

    def __init__(self, b: Builder) -> None:
        self.b = b
        self._cells: list[_VariableSlot] = []
        self._storages: list[_ArrayStorage] = []

    def _cell(self, value: ir.Value) -> _VariableSlot:
        self._cells.append(_VariableSlot(value))
        return self._cells[-1]

    def array(self, initial: Tensor) -> Array:
        return self._array(_ArrayStorage(initial.shape, initial.dtype, initial.value))

    def result(self, shape: Sequence[Size], dtype: torch.dtype) -> Array:
        """An uninitialised array, which the `kernel` loop fills."""
        return self.array(self.b.empty(shape, dtype))

    def scratch(self, shape: Sequence[Size], dtype: torch.dtype) -> Array:
        """An uninitialised array, which lasts only for the `kernel` loop. Each thread has its own."""
        return self._array(_ArrayStorage(tuple(map(plain, shape)), dtype))

    def _array(self, storage: _ArrayStorage) -> Array:
        self._storages.append(storage)
        return Array(self.b, storage)

    def zeros(self, shape: Sequence[Size], dtype: torch.dtype) -> Array:
        return self.array(self.b.full(shape, dtype, 0))

    def variable(self, initial: Any, dtype: torch.dtype | None = None) -> Variable:
        """A new variable, whose scope is the enclosing loop or branch."""
        dtype = dtype or (initial.dtype if isinstance(initial, Scalar) else torch.int64)
        return Variable(self._cell(self.b.scalar(initial, dtype).value), dtype)

    @contextmanager
    def kernel(self, count: Size) -> Iterator[Scalar]:
        """The loop around a whole algorithm. Arrays are made before it, and read as tensors after it."""
        with self._region(), self.for_(0, count) as index:
            yield index

    @contextmanager
    def tasks(self, count: Size, cycles: int) -> Iterator[Scalar]:
        """A `kernel` loop that threads share, at about so many cycles for each element of its tensors.

        No step may use what another one writes, hold a check, or expect anything in scratch.
        """
        with self._region():
            with self.for_(0, count) as index:
                yield index
            *_, loop = ir.InsertionPoint.current.block.operations
            loop.attributes["torchkiln.tasks"] = integer_attribute(cycles)

    @contextmanager
    def _region(self) -> Iterator[None]:
        storages, outer = self._storages, [(cell, cell.value) for cell in self._cells]
        sizes = [[self.b.index(n) for n in each.shape if not isinstance(n, int)] for each in storages]
        results = [each for each in storages if each.tensor is not None]
        kinds = [tensor_type(each.shape, each.dtype) for each in results]
        marks = dict.fromkeys(("no_inline", "torchkiln.routine"), ir.UnitAttr.get())
        region = ir.Operation.create("scf.execute_region", kinds, attributes=marks, regions=1)
        with ir.InsertionPoint(region.regions[0].blocks.append()):
            for storage, dynamic in zip(storages, sizes, strict=True):
                storage.allocate(dynamic)
            yield
            own = dict.fromkeys(("restrict", "writable"), ir.UnitAttr.get())
            tensors = [
                emit("bufferization.to_tensor", kind, each.buffer, **own)
                for kind, each in zip(kinds, results, strict=True)
            ]
            ir.Operation.create("scf.yield", [], tensors)
        for storage, result in zip(results, region.results, strict=True):
            storage.tensor = result
        for cell, value in outer:
            cell.value = value

    @contextmanager
    def for_(self, start: Any, stop: Any, *, backwards: bool = False) -> Iterator[Scalar]:
        """`for i in range(start, stop)`."""
        start, stop = self.b.scalar(start), self.b.scalar(stop)
        bounds, mirror = [self.b.index(bound) for bound in (start, stop, 1)], start + stop - 1
        with self._body(ir.IndexType.get()) as body:
            counter = from_index(body.block.arguments[0])
            yield mirror - counter if backwards else counter
        op = ir.Operation.create("scf.for", body.types, [*bounds, *body.initials], regions=1)
        body.move_to(op.regions[0])
        body.assign(op.results)

    @contextmanager
    def while_(self, condition: Callable[[], Scalar]) -> Iterator[None]:
        """`while condition()`. Both sides of `&` are computed, so both must be safe."""
        with self._body() as body:
            yield
        op = ir.Operation.create("scf.while", body.types, body.initials, regions=2)
        test = op.regions[0].blocks.append(*body.types)
        body.assign(test.arguments)
        with ir.InsertionPoint(test):
            ir.Operation.create("scf.condition", [], [condition().value, *test.arguments])
        body.move_to(op.regions[1])
        body.assign(op.results)

    @contextmanager
    def if_(self, condition: Scalar) -> Iterator[None]:
        tested = condition.value
        with self._body(takes_arguments=False) as body:
            yield
        op = ir.Operation.create("scf.if", body.types, [tested], regions=2)
        body.move_to(op.regions[0])
        ir.Operation.create(
            "scf.yield", [], body.initials, ip=ir.InsertionPoint(op.regions[1].blocks.append())
        )
        body.assign(op.results)

    def sum(self, start: Any, stop: Any, term: Callable[[Scalar], Scalar]) -> Scalar:
        """The sum of `term(i)` over `range(start, stop)`, in float64, and in any order that suits vectors."""
        total = self.variable(0, torch.float64)
        with self.for_(start, stop) as i:
            total.set(total + term(i))
            total.value.owner.attributes["fastmath"] = ir.Attribute.parse("#arith.fastmath<reassoc>")
        return total.now

    @contextmanager
    def _body(self, *leading: ir.Type, takes_arguments: bool = True) -> Iterator[_PendingBlock]:
        """Builds a block in a placeholder operation, since what it assigns to is known only afterwards."""
        placeholder = ir.Operation.create("scf.execute_region", regions=1)
        cells, outer = list(self._cells), [cell.value for cell in self._cells]
        body = _PendingBlock(
            placeholder, placeholder.regions[0].blocks.append(*leading, *(value.type for value in outer))
        )
        inner = list(body.block.arguments)[len(leading) :]
        for cell, argument in zip(cells, inner, strict=True):
            cell.value = argument
        with ir.InsertionPoint(body.block):
            yield body
            changed = [n for n, cell in enumerate(cells) if cell.value != inner[n]]
            ir.Operation.create("scf.yield", [], [cells[n].value for n in changed])
        for n in reversed(range(len(cells))):
            cells[n].value = outer[n]
            if n not in changed or not takes_arguments:
                inner[n].replace_all_uses_with(outer[n])
                body.block.erase_argument(len(leading) + n)
        body.cells, body.initials = [cells[n] for n in changed], [outer[n] for n in changed]
        self._cells = cells

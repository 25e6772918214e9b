"""What both forms of the attention kernel use."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.codegen.arithmetic import compute
from torchkiln.backend.codegen.elementary import decay
from torchkiln.backend.codegen.evaluator import Evaluator, Lane
from torchkiln.backend.codegen.microkernel import Point, at, write_stores
from torchkiln.backend.codegen.writer import SSAValue
from torchkiln.backend.loop_ir.expr import Expr
from torchkiln.backend.loop_ir.index import Index, Var, minimum, product
from torchkiln.backend.loop_ir.program import Nest

Values = list[SSAValue]
_LONGEST_UNROLLED = 8


class Area:
    """A row-major array in the thread's scratch memory. An index may leave out the last axes."""

    def __init__(self, owner: "AttentionWriter", start: int, shape: Sequence[int]) -> None:
        self._owner = owner
        self._start = start
        self._strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def _pointer(self, indices: Sequence[Index | int]) -> SSAValue:
        address = Index.of(self._start)
        for index, stride in zip(indices, self._strides, strict=False):
            address += Index.of(index) * stride
        return self._owner.evaluator.pointer(self._owner.tiling.scratch, address)

    def vector(self, *indices: Index | int) -> SSAValue:
        return self._owner.writer.load(self._pointer(indices), self._owner.dtype, self._owner.lanes)

    def scalar(self, *indices: Index | int) -> SSAValue:
        return self._owner.writer.load(self._pointer(indices), self._owner.dtype)

    def store(self, value: SSAValue, *indices: Index | int) -> None:
        self._owner.writer.store(value, self._pointer(indices))


class AttentionWriter:
    def __init__(self, evaluator: Evaluator, nest: Nest) -> None:
        assert nest.attention is not None
        assert nest.attention.tiling is not None
        self.evaluator, self.writer = evaluator, evaluator.writer
        self.nest, self.attention, self.tiling = nest, nest.attention, nest.attention.tiling
        self.dtype, self.lanes = self.attention.score.dtype, self.tiling.lanes
        *self.outer, self.query, self.column = nest.loops
        (self.key,), self.feature = nest.reduced, self.attention.feature
        self.lowest = float(np.finfo(f"f{BY_MLIR[self.dtype].size}").min)
        self._full = Lane(self.lanes, Index.of(self.lanes))
        self._used = 0

    def area(self, *shape: int) -> Area:
        start, self._used = self._used, self._used + math.ceil(math.prod(shape) / self.lanes) * self.lanes
        assert self._used <= (product(self.tiling.scratch.shape).static or 0)
        return Area(self, start, shape)

    def padded(self, var: Var) -> int:
        return math.ceil((var.extent.static or 0) / self.lanes) * self.lanes

    def splat(self, number: float) -> SSAValue:
        return self.writer.constant(number, self.dtype, self.lanes)

    def named(self, index: Index, extent: Index) -> Index:
        """The index as one value, which the caller knows to lie below `extent`."""
        return (
            index if index.static is not None else self.evaluator.named(self.evaluator.index(index), extent)
        )

    def lane(self, start: Index, extent: Index) -> Lane:
        """The lanes of a vector that starts at a multiple of their number."""
        return self._full if extent % self.lanes == 0 else Lane(self.lanes, self.up_to(extent - start))

    def up_to(self, count: Index) -> Index:
        return minimum(count, Index.of(self.lanes))

    def vector(self, expr: Expr, point: Point, along: Var, start: Index, lane: Lane) -> SSAValue:
        """`expr` with its lanes along a loop. Idle lanes hold zero."""
        value = self.writer.broadcast(
            self.evaluator.value(at(point | {along: start + lane.index})(expr)), self.lanes
        )
        if value.dtype == "i1":
            value = self.writer.select(value, self.splat(1), self.splat(0))
        return value if lane.is_full else self.writer.select(self.evaluator.mask(lane), value, self.splat(0))

    def repeat(
        self, count: Index, most: int, body: Callable[[Index, Values], Values], carried: Values
    ) -> Values:
        """A loop whose count is known only when it runs, and is at most `most`."""
        limits = None if count == most else (self.writer.constant(0), self.evaluator.index(count))
        return self.evaluator.loop(Index.of(most), body, carried, limits)

    def each(self, count: Index, most: int, body: Callable[[Index], object]) -> None:
        def step(number: Index, _: Values) -> Values:
            body(number)
            return []

        self.repeat(count, most, step, [])

    def along(
        self, var: Var, body: Callable[[Index, Lane, Values], Values], carried: Values, unrolled: bool = True
    ) -> Values:
        """Run `body` on each vector of a static loop, with the vector's start and lanes."""
        whole, rest = divmod(var.extent.static or 0, self.lanes)
        if unrolled and whole <= _LONGEST_UNROLLED:
            for number in range(whole):
                carried = body(Index.of(number * self.lanes), self._full, carried)
        else:
            carried = self.evaluator.loop(
                Index.of(whole), lambda n, values: body(n * self.lanes, self._full, values), carried
            )
        return (
            body(Index.of(whole * self.lanes), Lane(self.lanes, Index.of(rest)), carried) if rest else carried
        )

    def for_key_blocks(self, body: Callable[[Index, Index], None]) -> None:
        """Run `body` on each block's first key and its number of keys."""
        length, size = self.key.extent, self.tiling.keys

        def block(number: Index, _: Values) -> Values:
            count = Index.of(size) if length % size == 0 else minimum(length - number * size, Index.of(size))
            body(number * size, self.named(count, Index.of(size + 1)))
            return []

        self.evaluator.loop(length.ceil_div(size), block)

    def products(self, scalars: Values, vectors: Values, sums: Values) -> Values:
        """One step of a register tile, whose sums lie row by row."""
        rows = [self.writer.broadcast(scalar, self.lanes) for scalar in scalars]
        pairs = ((row, vector) for row in rows for vector in vectors)
        return [self.writer.multiply_add(*pair, old) for pair, old in zip(pairs, sums, strict=True)]

    def power(self, score: SSAValue, maximum: SSAValue) -> SSAValue:
        below = self.writer.op("arith.subf", score, maximum)
        if self.dtype == "f32":
            return decay(self.writer, below)
        return compute(self.writer, "math.exp", self.dtype, [below])

    def store_row(self, point: Point, sums: Callable[[Index], SSAValue], total: SSAValue) -> None:
        """Make the stores of one query, from the sums at each column and the sum of the powers."""

        def store(start: Index, lane: Lane, _: Values) -> Values:
            where = point | {self.column: start + lane.index}
            write_stores(self.evaluator, self.nest, at(where, [sums(start), total], lane))
            return []

        self.along(self.column, store, [], unrolled=False)

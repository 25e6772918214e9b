"""Attention for a few queries, as in a decoder's step. Lanes run along a head, and each key is read once."""

import math

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.codegen.attention.common import AttentionWriter, Values
from torchkiln.backend.codegen.elementary import at_least
from torchkiln.backend.codegen.evaluator import Evaluator, Lane
from torchkiln.backend.codegen.microkernel import Point, at
from torchkiln.backend.codegen.reductions import across_lanes
from torchkiln.backend.codegen.tasks import ThreadShare, for_each_task
from torchkiln.backend.codegen.writer import SSAValue
from torchkiln.backend.loop_ir.expr import Expr, Rewriter, loads
from torchkiln.backend.loop_ir.index import ZERO, Index, Var, minimum
from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.runtime.cpu import CACHE_LINE

_MOST_PREFETCHED = 256


class FewQueries(AttentionWriter):
    def __init__(self, evaluator: Evaluator, nest: Nest) -> None:
        super().__init__(evaluator, nest)
        group, keys, lanes = self.tiling.group, self.tiling.keys, self.lanes
        self._queries = self.area(group, self.padded(self.feature))
        self._sums = self.area(group, self.padded(self.column))
        # A maximum and a scale fill a vector. A total, like a dot product, is still to be summed across one.
        self._maxima, self._scales, self._totals = (self.area(group, lanes) for _ in range(3))
        self._dots = self.area(group, lanes, lanes)
        self._scores = self.area(group, keys)

    def write(self, team: ThreadShare | None) -> None:
        counts = [var.extent for var in self.outer]
        counts[-1:] = [count // self.tiling.group for count in counts[-1:]]
        for_each_task(self.evaluator, [*counts, self.query.extent], team, self._task)

    def _task(self, digits: list[Index]) -> None:
        group = self.tiling.group
        point = dict(zip([*self.outer, self.query], digits, strict=True))

        def head(number: Index) -> Point:
            return point | {var: point[var] * group + number for var in self.outer[-1:]}

        def key_block(first: Index, count: Index) -> None:
            vectors = count.ceil_div(self.lanes), self.tiling.keys // self.lanes
            self.each(*vectors, lambda n: self._multiply(point, first, n * self.lanes))
            self.each(Index.of(group), group, lambda n: self._soften(head(n), n, first, count))
            self._add_values(point, first, count)

        def finish(number: Index) -> None:
            total = across_lanes(self.writer, "arith.addf", [self._totals.vector(number)])
            self.store_row(head(number), lambda column: self._sums.vector(number, column), total)

        self.each(Index.of(group), group, lambda n: self._start(head(n), n))
        self.for_key_blocks(key_block)
        self.each(Index.of(group), group, finish)

    def _start(self, point: Point, head: Index) -> None:
        def copy(start: Index, lane: Lane, _: Values) -> Values:
            self._queries.store(
                self.vector(self.attention.query, point, self.feature, start, lane), head, start
            )
            return []

        def clear(start: Index, lane: Lane, _: Values) -> Values:
            self._sums.store(self.splat(0), head, start)
            return []

        self.along(self.feature, copy, [], unrolled=False)
        self.along(self.column, clear, [], unrolled=False)
        self._maxima.store(self.splat(self.lowest), head)
        self._totals.store(self.splat(0), head)

    def _at_key(self, point: Point, key: Index) -> Point:
        return point | {self.key: self.named(key, self.key.extent)}

    def _prefetch(self, expr: Expr, point: Point, along: Var) -> None:
        """Keys and values take turns, and memory would idle at each change if one did not fetch the other."""
        for read in loads([expr]):
            if read.indices[0].stride(along) == 1 and not read.children:
                start = Rewriter(point | {along: ZERO}).index(read.indices[0])
                for offset in range(
                    0, min(along.extent.offset, _MOST_PREFETCHED), CACHE_LINE // BY_MLIR[read.dtype].size
                ):
                    self.writer.prefetch(self.evaluator.pointer(read.buffer, start + offset))

    def _multiply(self, point: Point, block: Index, first: Index) -> None:
        """The dot products of one vector's worth of keys."""
        group, lanes = self.tiling.group, self.lanes

        def multiply(key: Index) -> None:
            where = self._at_key(point, block + first + key)
            self._prefetch(self.attention.value, where, self.column)

            def step(start: Index, lane: Lane, sums: Values) -> Values:
                keys = self.vector(self.attention.key, where, self.feature, start, lane)
                pairs = ((self._queries.vector(head, start), old) for head, old in enumerate(sums))
                return [self.writer.multiply_add(query, keys, old) for query, old in pairs]

            for head, dots in enumerate(self.along(self.feature, step, [self.splat(0)] * group)):
                self._dots.store(dots, head, key)

        def add_up(head: Index) -> None:
            self._scores.store(self._summed([self._dots.vector(head, n) for n in range(lanes)]), head, first)

        self.each(self.lane(block + first, self.key.extent).active, lanes, multiply)
        self.each(Index.of(group), group, add_up)

    def _summed(self, vectors: Values) -> SSAValue:
        """A vector whose nth lane is the sum of the nth vector's lanes."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            halves = [
                [self.writer.shuffle(*pair, range(n, 2 * self.lanes, 2)) for n in (0, 1)] for pair in pairs
            ]
            vectors = [self.writer.op("arith.addf", *both) for both in halves]
        return vectors[0]

    def _soften(self, point: Point, head: Index, first: Index, count: Index) -> None:
        """Turn one head's dot products into powers."""
        writer, lanes = self.writer, self.lanes

        def score(number: Index, maxima: Values) -> Values:
            start = number * lanes
            lane = self.lane(first + start, self.key.extent)
            dots = self._scores.vector(head, start)
            where = point | {self.key: self.named(first + start, self.key.extent) + lane.index}
            scores = self.evaluator.value(at(where, [dots], lane)(self.attention.score))
            if not lane.is_full:
                scores = writer.select(self.evaluator.mask(lane), scores, self.splat(-math.inf))
            self._scores.store(scores, head, start)
            return [at_least(writer, maxima[0], scores)]

        def exponentiate(number: Index, totals: Values) -> Values:
            powers = self.power(self._scores.vector(head, number * lanes), after)
            self._scores.store(powers, head, number * lanes)
            return [writer.op("arith.addf", totals[0], powers)]

        vectors, most, before = count.ceil_div(lanes), self.tiling.keys // lanes, self._maxima.vector(head)
        maxima = self.repeat(vectors, most, score, [before])
        after = writer.broadcast(across_lanes(writer, "arith.maximumf", maxima), lanes)
        (total,), scale = self.repeat(vectors, most, exponentiate, [self.splat(0)]), self.power(before, after)
        self._maxima.store(after, head)
        self._scales.store(scale, head)
        self._totals.store(writer.multiply_add(self._totals.vector(head), scale, total), head)

    def _add_values(self, point: Point, first: Index, count: Index) -> None:
        writer, lanes, heads = self.writer, self.lanes, range(self.tiling.group)

        def strip(columns: list[tuple[Index, Lane]]) -> None:
            def step(key: Index, sums: Values) -> Values:
                where = self._at_key(point, first + key)
                ahead = minimum(first + key + self.tiling.keys, self.key.extent - 1)
                self._prefetch(self.attention.key, self._at_key(point, ahead), self.feature)
                values = [self.vector(self.attention.value, where, self.column, *each) for each in columns]
                return self.products([self._scores.scalar(head, key) for head in heads], values, sums)

            cells = [(head, start) for head in heads for start, _ in columns]
            olds = [writer.op("arith.mulf", self._sums.vector(*c), self._scales.vector(c[0])) for c in cells]
            for cell, value in zip(cells, self.repeat(count, self.tiling.keys, step, olds), strict=True):
                self._sums.store(value, *cell)

        def columns(start: Index, size: int) -> list[tuple[Index, Lane]]:
            return [(start + n, Lane(lanes, Index.of(min(lanes, size - n)))) for n in range(0, size, lanes)]

        # As many sums as a register tile has, at most.
        width = max(1, self.tiling.rows * 2 // len(heads)) * lanes
        whole, rest = divmod(self.column.extent.static or 0, width)
        self.each(Index.of(whole), whole, lambda n: strip(columns(n * width, width)))
        if rest:
            strip(columns(Index.of(whole * width), rest))

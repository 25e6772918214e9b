"""Attention with a query in each lane, so that the softmax needs no sum across lanes.

Queries are transposed on the way in, and sums on the way out. Keys and values are broadcast.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from torchkiln.backend.codegen.attention.common import Area, AttentionWriter, Values
from torchkiln.backend.codegen.elementary import at_least
from torchkiln.backend.codegen.evaluator import Computed, Evaluator, Lane
from torchkiln.backend.codegen.microkernel import Point, at
from torchkiln.backend.codegen.tasks import ThreadShare, for_each_task
from torchkiln.backend.codegen.transposes import transposed
from torchkiln.backend.codegen.writer import SSAValue
from torchkiln.backend.loop_ir.attention import fixed_parts, is_gentle
from torchkiln.backend.loop_ir.expr import Expr, Rewriter, walk
from torchkiln.backend.loop_ir.index import ZERO, Index, Var, maximum, minimum
from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.schedules.attention import score_tables

# A masked key is skipped only if that changes nothing: a NaN or an infinity behind a mask spreads in eager.
# While sums of squares stay below the first figure, no dot product moves a gentle score by the second.
_MODERATE = 1e24
_OUT_OF_REACH = 1e37


@dataclass(frozen=True)
class _Block:
    """`count` keys from `first`, for the queries from `query`. `is_moderate` says that both are so."""

    point: Point
    query: Index
    first: Index
    count: Index
    is_moderate: SSAValue


class ManyQueries(AttentionWriter):
    def __init__(self, evaluator: Evaluator, nest: Nest) -> None:
        super().__init__(evaluator, nest)
        tiling, lanes = self.tiling, self.lanes
        features, columns = self.padded(self.feature), self.padded(self.column)
        self._queries = self.area(tiling.span, features, lanes)
        self._sums = self.area(tiling.span, columns, lanes)
        self._maxima, self._totals = self.area(tiling.span, lanes), self.area(tiling.span, lanes)
        self._keys, self._values = self.area(tiling.keys, features), self.area(tiling.keys, columns)
        self._scores = self.area(tiling.keys, tiling.vectors, lanes)
        self._tables = {part: self.area(tiling.keys, tiling.vectors, lanes) for part in score_tables(nest)}
        score = self.attention.score
        self._may_skip = self.key in score.free and is_gentle(score)

    def write(self, team: ThreadShare | None) -> None:
        blocks = self.query.extent.ceil_div(self.tiling.span * self.lanes)
        for_each_task(self.evaluator, [*(var.extent for var in self.outer), blocks], team, self._task)

    def _task(self, digits: list[Index]) -> None:
        span, width = self.tiling.span, self.tiling.vectors
        first = digits.pop() * span * self.lanes
        point = dict(zip(self.outer, digits, strict=True))
        left = (self.query.extent - first).ceil_div(self.lanes)
        vectors = self.named(minimum(left, Index.of(span)), Index.of(span + 1))
        (squares,) = self.repeat(
            vectors, span, lambda v, carried: self._start(point, first, v, carried), [self.splat(0)]
        )

        def key_block(start: Index, count: Index) -> None:
            size = self.writer.op("arith.addf", squares, self._pack(point, start, count))
            is_large = self.writer.any(self.writer.compare("uge", size, self.splat(_MODERATE)))
            is_moderate = self.writer.compare("eq", is_large, self.writer.constant(0, "i1"))
            block = _Block(point, first, start, count, is_moderate)
            whole, total = vectors // width, self.query.extent.ceil_div(self.lanes)
            if (total // width) != 0:
                self.each(whole, span // width, lambda n: self._panel(block, n * width, width))
            if total % width != 0:
                rest = functools.partial(self._panel, block, count=1)
                self.each(
                    vectors % width, width, lambda n: rest(self.named(whole * width + n, Index.of(span)))
                )

        self.for_key_blocks(key_block)
        self.each(vectors, span, lambda v: self._finish(point, first, v))

    def _rows_from(self, start: Index) -> list[Index]:
        """The queries of one vector. Those past the end repeat the last."""
        length = self.query.extent
        rows = [start + number for number in range(self.lanes)]
        return (
            rows if length % self.lanes == 0 else [self.named(minimum(r, length - 1), length) for r in rows]
        )

    def _squared(self, vector: SSAValue, squares: SSAValue) -> SSAValue:
        return self.writer.multiply_add(vector, vector, squares) if self._may_skip else squares

    def _start(self, point: Point, first: Index, vector: Index, squares: Values) -> Values:
        """Transpose one vector of queries and clear its sums."""
        rows = self._rows_from(first + vector * self.lanes)

        def square(start: Index, lane: Lane, carried: Values) -> Values:
            query = self.attention.query
            lines = [self.vector(query, point | {self.query: row}, self.feature, start, lane) for row in rows]
            carried = [functools.reduce(lambda total, line: self._squared(line, total), lines, carried[0])]
            for number, line in enumerate(transposed(self.writer, lines)):
                self._queries.store(line, vector, start + number)
            return carried

        columns = self.padded(self.column)
        self.each(Index.of(columns), columns, lambda n: self._sums.store(self.splat(0), vector, n))
        self._maxima.store(self.splat(self.lowest), vector)
        self._totals.store(self.splat(0), vector)
        return self.along(self.feature, square, squares, unrolled=False)

    def _pack(self, point: Point, first: Index, count: Index) -> SSAValue:
        """Copy a block of keys and values, which may lie far apart, and give the sum of their squares."""
        length, height = self.key.extent, self.tiling.rows

        def row(number: Index, carried: Values) -> Values:
            key = first + number if length % height == 0 else minimum(first + number, length - 1)
            where = point | {self.key: self.named(key, length)}

            def copy(expr: Expr, var: Var, area: Area) -> SSAValue:
                def vector(start: Index, lane: Lane, squares: Values) -> Values:
                    value = self.vector(expr, where, var, start, lane)
                    area.store(value, number, start)
                    return [self._squared(value, squares[0])]

                return self.along(var, vector, [self.splat(0)])[0]

            keys = copy(self.attention.key, self.feature, self._keys)
            values = copy(self.attention.value, self.column, self._values)
            return [self.writer.op("arith.addf", carried[0], self.writer.op("arith.addf", keys, values))]

        return self.repeat(count.ceil_div(height) * height, self.tiling.keys, row, [self.splat(0)])[0]

    def _panel(self, block: _Block, first: Index, count: int) -> None:
        """Take a block of keys into the sums of `count` vectors of queries."""
        writer, keys = self.writer, self.tiling.keys
        vectors = [first + number for number in range(count)]
        starts = [block.query + vector * self.lanes for vector in vectors]
        if self._tables:
            self.each(
                Index.of(count), count, lambda n: self._fill_tables(block, starts[0] + n * self.lanes, n)
            )
        scorers = [self._scorer(block, start, number) for number, start in enumerate(starts)]
        before = [self._maxima.vector(vector) for vector in vectors]
        live = self._live_keys(block, starts, scorers, before) if self._may_skip else block.count

        def score(key: Index, maxima: Values) -> Values:
            scores = [scorer(key, self._scores.vector(key, n)) for n, scorer in enumerate(scorers)]
            for number, value in enumerate(scores):
                self._scores.store(value, key, number)
            # A NaN need not be the maximum: its own power is NaN.
            return [at_least(writer, old, new) for old, new in zip(maxima, scores, strict=True)]

        def exponentiate(key: Index, totals: Values) -> Values:
            powers = [self.power(self._scores.vector(key, n), top) for n, top in enumerate(after)]
            for number, value in enumerate(powers):
                self._scores.store(value, key, number)
            return [writer.op("arith.addf", *pair) for pair in zip(totals, powers, strict=True)]

        with writer.when(writer.compare("sgt", self.evaluator.index(live), writer.constant(0))):
            height = self.tiling.rows
            self.each(live.ceil_div(height), keys // height, lambda tile: self._dots(vectors, tile * height))
            after = self.repeat(live, keys, score, before)
            totals = self.repeat(live, keys, exponentiate, [self.splat(0)] * count)
            scales = [self.power(old, new) for old, new in zip(before, after, strict=True)]
            for vector, top, total, scale in zip(vectors, after, totals, scales, strict=True):
                self._maxima.store(top, vector)
                self._totals.store(writer.multiply_add(self._totals.vector(vector), scale, total), vector)
            tiles = self.column.extent.ceil_div(height)
            self.each(
                tiles, tiles.offset, lambda tile: self._add_values(vectors, scales, tile * height, live)
            )

    def _fill_tables(self, block: _Block, query: Index, vector: Index) -> None:
        rows = self._rows_from(query)

        def square(number: Index) -> None:
            start = block.first + number * self.lanes
            lane, start = self.lane(start, self.key.extent), self.named(start, self.key.extent)
            for part, area in self._tables.items():
                lines = [
                    self.vector(part, block.point | {self.query: r}, self.key, start, lane) for r in rows
                ]
                for offset, line in enumerate(transposed(self.writer, lines)):
                    area.store(line, number * self.lanes + offset, vector)

        self.each(block.count.ceil_div(self.lanes), self.tiling.keys // self.lanes, square)

    def _scorer(self, block: _Block, query: Index, vector: int) -> Callable[[Index, SSAValue], SSAValue]:
        """A function from a key of the block and its dot products to their scores."""
        score, lane = self.attention.score, self.lane(query, self.query.extent)
        point = block.point | {self.query: self.named(query, self.query.extent) + lane.index}
        # What is the same for every key is worked out here, outside the loops over them.
        for part in walk(part for part in fixed_parts(score) if part not in self._tables):
            if self.key not in part.free:
                self.evaluator.value(at(point)(part))

        def scorer(key: Index, dots: SSAValue) -> SSAValue:
            known: dict[Expr, Expr] = {}
            for part, area in self._tables.items():
                value = area.vector(key, vector)
                is_flag = part.dtype == "i1"
                known[part] = Computed(
                    self.writer.compare("one", value, self.splat(0)) if is_flag else value, lane
                )
            where = point | {self.key: self.named(block.first + key, self.key.extent)}
            return self.evaluator.value(at(where, [dots], lane)(Rewriter(before=known.get)(score)))

        return scorer

    def _live_keys(
        self,
        block: _Block,
        starts: list[Index],
        scorers: list[Callable[[Index, SSAValue], SSAValue]],
        maxima: Values,
    ) -> Index:
        """The number of keys that are left once the masked ones at the block's end are dropped."""
        writer, limit = self.writer, Index.of(self.tiling.keys + 1)
        masks = [self.evaluator.mask(self.lane(start, self.query.extent)) for start in starts]

        def ends_masked(count: SSAValue) -> SSAValue:
            last = self.named(maximum(self.evaluator.named(count, limit) - 1, ZERO), limit - 1)
            seen = []
            for scorer, top, mask in zip(scorers, maxima, masks, strict=True):
                reach = writer.op("arith.addf", scorer(last, self.splat(0)), self.splat(_OUT_OF_REACH))
                seen.append(writer.op("arith.andi", writer.compare("uge", reach, top), mask))
            is_seen = writer.any(functools.reduce(functools.partial(writer.op, "arith.ori"), seen))
            is_left = writer.op(
                "arith.andi", writer.compare("sgt", count, writer.constant(0)), block.is_moderate
            )
            return writer.op("arith.andi", is_left, writer.compare("eq", is_seen, writer.constant(0, "i1")))

        return self.evaluator.named(writer.count_down(self.evaluator.index(block.count), ends_masked), limit)

    def _dots(self, vectors: list[Index], first: Index) -> None:
        keys = [first + number for number in range(self.tiling.rows)]

        def step(feature: Index, sums: Values) -> Values:
            queries = [self._queries.vector(vector, feature) for vector in vectors]
            return self.products([self._keys.scalar(key, feature) for key in keys], queries, sums)

        sums = iter(
            self.evaluator.loop(self.feature.extent, step, [self.splat(0)] * len(keys) * len(vectors))
        )
        for key in keys:
            for number in range(len(vectors)):
                self._scores.store(next(sums), key, number)

    def _add_values(self, vectors: list[Index], scales: Values, first: Index, keys: Index) -> None:
        columns = [first + number for number in range(self.tiling.rows)]
        cells = [(vector, column) for column in columns for vector in vectors]

        def step(key: Index, sums: Values) -> Values:
            powers = [self._scores.vector(key, number) for number in range(len(vectors))]
            return self.products([self._values.scalar(key, column) for column in columns], powers, sums)

        olds = zip(cells, scales * len(columns), strict=True)
        sums = [self.writer.op("arith.mulf", self._sums.vector(*cell), scale) for cell, scale in olds]
        for cell, value in zip(cells, self.repeat(keys, self.tiling.keys, step, sums), strict=True):
            self._sums.store(value, *cell)

    def _finish(self, point: Point, first: Index, vector: Index) -> None:
        lanes, start = self.lanes, first + vector * self.lanes

        def square(number: Index) -> None:
            places = [number * lanes + offset for offset in range(lanes)]
            lines = transposed(self.writer, [self._sums.vector(vector, place) for place in places])
            for place, line in zip(places, lines, strict=True):
                self._sums.store(line, vector, place)

        def row(number: Index) -> None:
            where = point | {self.query: self.named(start + number, self.query.extent)}
            total = self._totals.scalar(vector, number)
            self.store_row(where, lambda column: self._sums.vector(vector, column + number), total)

        squares = self.column.extent.ceil_div(lanes)
        self.each(squares, squares.offset, square)
        self.each(self.lane(start, self.query.extent).active, lanes, row)

"""Finds attention, however the model spells it, and makes it one nest that never stores its scores.

The nests of a softmax are told apart by the row-major position of each access, so reshapes do not matter.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from torchkiln.backend.loop_ir.attention import Attention
from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.contraction import combiner_of, float_contraction_of
from torchkiln.backend.loop_ir.expr import (
    Accumulator,
    Apply,
    Constant,
    Expr,
    Load,
    Rewriter,
    accumulator,
    apply,
    constant,
    is_op,
    loads,
    walk,
)
from torchkiln.backend.loop_ir.index import Index, Var, flatten, product, total, unflatten
from torchkiln.backend.loop_ir.loops import digits, split_divisions
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, readers_of, sections_of, writers_of
from torchkiln.backend.loop_ir.scalar_ops import LIBM
from torchkiln.backend.rewrites.fusion import drop_unread
from torchkiln.backend.schedules.attention import tile_attention

_LOWEST = {"f32": float(np.finfo(np.float32).min), "f64": float(np.finfo(np.float64).min)}
# A mask of up to this many operations is worked out again for each head, rather than stored.
_LARGEST_MASK = 40


class _NoMatch(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NoMatch


def fuse_attention(program: LoopProgram) -> None:
    readers, writers = readers_of(program.nests), writers_of(program.nests)
    sections = sections_of(program.nests)
    producers = {
        nest.writes[0]: nest
        for nest, section in zip(program.nests, sections, strict=True)
        if section % 2 == 0 and _is_producer(nest) and len(writers[nest.writes[0]]) == 1
    }
    found = False
    for position, nest in enumerate(program.nests):
        try:
            _require(sections[position] % 2 == 0 and not nest.is_constant)
            fused = _Matcher(producers, readers).fused(nest)
        except _NoMatch:
            continue
        program.nests[position], found = tile_attention(fused, program.target), True
    if found:
        drop_unread(program)


def _is_producer(nest: Nest) -> bool:
    is_plain = len(nest.stores) == 1 and not (nest.stores[0].guard or nest.condition or nest.length)
    return is_plain and nest.writes[0].is_movable and nest.writes[0].border is None


def _position(read: Load) -> Index:
    return flatten(read.indices, read.buffer.shape)


def _at(producer: Nest, read: Load) -> Nest:
    """The producer's work for the one element that `read` names."""
    stored = _position(producer.stores[0].place)
    found = digits(stored, producer.loops, product(read.buffer.shape))
    _require(len(found) == len(producer.loops) and stored == total(v.index * step for v, step in found))
    loops = [var for var, _ in found]
    if [var.extent for var in loops] == [size for size in read.buffer.shape if size != 1]:
        values = [index for index, size in zip(read.indices, read.buffer.shape, strict=True) if size != 1]
    else:
        values = unflatten(_position(read), [var.extent for var in loops])
    return producer.rewritten(Rewriter(dict(zip(loops, values, strict=True))), loops=())


def _without_widening(expr: Expr) -> Expr:
    return expr.args[0] if is_op(expr, "arith.extf") else expr


class _Matcher:
    """Works back from the product of the weights and the values. `_absorbed` gathers the nests before it."""

    def __init__(self, producers: dict[Buffer, Nest], readers: dict[Buffer, list[Nest]]) -> None:
        self._producers = producers
        self._readers = readers
        self._absorbed: dict[Nest, None] = {}

    def fused(self, last: Nest) -> Nest:
        contraction = float_contraction_of(last)
        _require(contraction and len(last.reduced) == len(last.stores) == 1 and not last.condition)
        assert contraction is not None
        (key,), dtype = last.reduced, contraction.accumulator_type
        _require(dtype in _LOWEST and not any(read.buffer.is_constant for read in loads(contraction.factors)))
        weight, value = sorted(contraction.factors, key=lambda factor: not self._has_power(factor))
        _require(self._has_power(weight))
        columns = [var for var in last.loops if var not in weight.free]
        _require(len(columns) == 1 and columns[0].extent.static and columns[0] in value.free)

        weight = self._expanded(weight)
        power = next((part for part in (weight, *weight.args[:2]) if is_op(part, "math.exp")), None)
        _require(power and is_op(power.args[0], "arith.subf"))
        assert power is not None
        scores, maximum = power.args[0].args
        if not (isinstance(scores, Load) and isinstance(maximum, Load)):
            raise _NoMatch
        is_clamped = self._check_maximum(maximum, scores, key)
        with_sum = self._sum_replacer(power, key)
        # Only a scale that is the same for every key can wait until after the sum.
        result = accumulator(dtype)
        if weight is not power:
            _require(is_op(weight, "arith.mulf") or (is_op(weight, "arith.divf") and weight.args[0] is power))
            assert isinstance(weight, Apply)
            scale = weight.args[1 - weight.args.index(power)]
            _require(key not in scale.free and with_sum(scale) is not scale)
            result = apply(weight.op, result, with_sum(scale))
        if contraction.initial is not constant(dtype, 0):
            result = apply("arith.addf", contraction.initial, result)
        if not is_clamped:
            # There, -inf less its own maximum is NaN.
            is_empty = apply("arith.cmpf oeq", accumulator(dtype, 1), constant(dtype, 0), dtype="i1")
            result = apply("arith.select", is_empty, constant(dtype, math.nan), result)
        summed = last.rewritten(Rewriter(before={accumulator(dtype): result}.get), reductions=())
        stores = tuple(replace(store, value=with_sum(store.value)) for store in summed.stores)

        attention = self._attention(scores, value, key, columns[0])
        loops = (*(var for var in last.loops if var not in columns), *columns)
        nodes = tuple(dict.fromkeys(node for n in (*reversed(self._absorbed), last) for node in n.nodes))
        fused = Nest(loops, stores, (key,), nodes=nodes, kind="attention", attention=attention)
        # Weights that something else reads are stored anyway.
        inside = {*self._absorbed, last}
        for nest in self._absorbed:
            _require(nest.writes[0] not in fused.reads and inside.issuperset(self._readers[nest.writes[0]]))
        return _with_query_loop(fused)

    def _has_power(self, factor: Expr, depth: int = 2) -> bool:
        if not isinstance(factor, Load):
            return is_op(factor, "math.exp") or any(self._has_power(arg, depth) for arg in factor.args)
        producer = self._producers.get(factor.buffer)
        if producer is None or not producer.is_elementwise or depth == 0:
            return False
        return self._has_power(producer.stores[0].value, depth - 1)

    def _absorb(self, read: Load) -> Nest:
        _require(read.buffer in self._producers)
        self._absorbed[self._producers[read.buffer]] = None
        return _at(self._producers[read.buffer], read)

    def _expanded(self, weight: Expr) -> Expr:
        """The expression with each stored power written out."""

        def written_out(expr: Expr) -> Expr | None:
            if is_op(expr, "math.exp"):
                return expr
            is_power = isinstance(expr, Load) and self._has_power(expr)
            return (
                rewriter(self._absorb(expr).stores[0].value) if isinstance(expr, Load) and is_power else None
            )

        rewriter = Rewriter(before=written_out)
        return rewriter(weight)

    def _row_reduction(self, read: Load, op: str, key: Var) -> tuple[Nest, Expr]:
        """The reduction that gives `read`, and its term at `key`."""
        _require(key not in read.free)
        nest = self._absorb(read)
        combiner = combiner_of(nest)
        _require(combiner and combiner.op == op and [var.extent for var in nest.reduced] == [key.extent])
        assert combiner is not None
        return nest, Rewriter({nest.reduced[0]: key.index})(combiner.term)

    def _check_maximum(self, maximum: Load, scores: Load, key: Var) -> bool:
        """Require the largest of the row's scores, and tell whether it is kept above -inf."""
        nest, term = self._row_reduction(maximum, "arith.maximumf", key)
        _require(_alike(term, scores))
        running, lowest = accumulator(scores.dtype), constant(scores.dtype, _LOWEST[scores.dtype])
        initial, stored = nest.reductions[0].initial, nest.stores[0].value
        _require(initial in (constant(scores.dtype, -math.inf), lowest))
        _require(stored in (running, apply("arith.maximumf", running, lowest)))
        return initial is lowest or stored is not running

    def _sum_replacer(self, power: Expr, key: Var) -> Rewriter:
        """A rewriter that puts accumulator 1 in place of the stored sum of the powers."""

        def replaced(expr: Expr) -> Expr | None:
            producer = self._producers.get(expr.buffer) if isinstance(expr, Load) else None
            if not isinstance(expr, Load) or producer is None:
                return None
            combiner = combiner_of(producer)
            if producer.is_elementwise and product(expr.buffer.shape) != self._rows(power):
                return None
            if producer.is_elementwise:
                own = _at(producer, expr).stores[0].value
                return None if rewriter(own) is own else rewriter(self._absorb(expr).stores[0].value)
            if combiner is None or not self._has_power(combiner.term) or is_op(combiner.term, "arith.mulf"):
                return None
            nest, term = self._row_reduction(expr, "arith.addf", key)
            initial = _without_widening(nest.reductions[0].initial)
            _require(_alike(_without_widening(self._expanded(term)), power))
            _require(isinstance(initial, Constant) and initial.value == 0)
            total = accumulator(power.dtype, 1)
            wide = total if term.dtype == power.dtype else apply("arith.extf", total, dtype=term.dtype)
            return Rewriter(before={accumulator(term.dtype): wide}.get)(nest.stores[0].value)

        rewriter = Rewriter(before=replaced)
        return rewriter

    @staticmethod
    def _rows(power: Expr) -> Index:
        maximum = power.args[0].args[1]
        assert isinstance(maximum, Load)
        return product(maximum.buffer.shape)

    def _attention(self, scores: Load, value: Expr, key: Var, column: Var) -> Attention:
        products: list[Nest] = []
        whole = product(scores.buffer.shape)

        def is_square(read: Load) -> bool:
            return key in read.free and not read.free <= {key, *value.free}

        def written_out(expr: Expr) -> Expr | None:
            if not isinstance(expr, Load) or (producer := self._producers.get(expr.buffer)) is None:
                return None
            is_own = product(expr.buffer.shape) == whole and len(self._readers[expr.buffer]) == 1
            if expr is scores or is_own:
                if producer.is_elementwise and (expr is scores or self._has_product(producer)):
                    return rewriter(self._absorb(expr).stores[0].value)
                if float_contraction_of(producer) and not products:
                    products.append(self._absorb(expr))
                    return rewriter(products[0].stores[0].value)
            return self._cheap_mask(expr, is_square) if is_square(expr) else None

        rewriter = Rewriter(before=written_out)
        score = rewriter(scores)
        _require(products and len(products[0].reduced) == 1)
        dot, (feature,) = float_contraction_of(products[0]), products[0].reduced
        assert dot is not None
        query, keys = sorted(dot.factors, key=lambda factor: key in factor.free)
        _require(dot.initial is constant(scores.dtype, 0) and feature.extent.static)
        _require(key not in query.free and all(feature in factor.free for factor in dot.factors))
        _require(column not in score.free and any(isinstance(e, Accumulator) for e in walk([score])))
        return Attention(self._narrow(query), self._narrow(keys), score, self._narrow(value), feature)

    def _narrow(self, operand: Expr) -> Expr:
        """The operand read from half precision, if it is a widened copy. The kernel widens as it reads."""
        producer = self._producers.get(operand.buffer) if isinstance(operand, Load) else None
        if isinstance(operand, Load) and producer and producer.is_elementwise:
            with contextlib.suppress(_NoMatch):
                value = _at(producer, operand).stores[0].value
                if is_op(value, "arith.extf") and isinstance(value.args[0], Load):
                    return value
        return operand

    def _has_product(self, nest: Nest) -> bool:
        sources = (self._producers.get(buffer) for buffer in nest.reads)
        return any(source and source.reductions and source.points == nest.points for source in sources)

    def _cheap_mask(self, read: Load, is_square: Callable[[Load], bool]) -> Expr | None:
        """The element written out, if that takes few operations and leaves no square to be stored."""

        def written_out(expr: Expr) -> Expr | None:
            producer = self._producers.get(expr.buffer) if isinstance(expr, Load) else None
            if not (isinstance(expr, Load) and is_square(expr) and producer and producer.is_elementwise):
                return None
            return rewriter(_at(producer, expr).stores[0].value)

        rewriter = Rewriter(before=written_out)
        try:
            mask = rewriter(read)
        except _NoMatch:
            return None
        parts = walk([mask])
        is_dear = any(isinstance(part, Apply) and part.op in LIBM for part in parts)
        is_gathered = any(part.children and is_square(part) for part in loads([mask]))
        return None if is_dear or is_gathered or len(parts) > _LARGEST_MASK else mask


def _alike(first: Expr, second: Expr) -> bool:
    """Whether two expressions are the same, but for the shapes through which they load."""
    if isinstance(first, Load) and isinstance(second, Load):
        return first.buffer is second.buffer and _position(first) == _position(second)
    if isinstance(first, Apply) and isinstance(second, Apply):
        return first.op == second.op and all(map(_alike, first.args, second.args))
    return first is second


def _with_query_loop(nest: Nest) -> Nest:
    """Order the loops: those that choose the keys, those that share them, the query, the column."""
    (key,), column = nest.reduced, nest.loops[-1]

    def outer_indices(each: Nest) -> list[Index]:
        indices = (index for access in each.accesses for index in access.indices)
        return [index for index in indices if index.free.isdisjoint((key, column))]

    nest = split_divisions(nest, outer_indices)
    assert nest.attention is not None
    choosing = nest.attention.key.free | nest.attention.value.free
    _require(nest.reduced == (key,) and nest.loops[-1] is column)
    outer = [var for var in nest.loops[:-1] if var in choosing]
    sharing = [var for var in nest.loops[:-1] if var not in choosing] or [Var(1)]
    return replace(nest, loops=(*outer, *sharing, column))

"""Turns indices and expressions into MLIR values, as vectors wherever they depend on a lane."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.codegen.arithmetic import BOUNDS, compute
from torchkiln.backend.codegen.writer import POINTER, SSAValue, Writer, type_name
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.expr import (
    Apply,
    Constant,
    DataIndex,
    Expr,
    IndexValue,
    Load,
    Rewriter,
    loads,
    walk,
)
from torchkiln.backend.loop_ir.index import ZERO, Atom, Index, Minimum, Quotient, Symbol, Var, minimum
from torchkiln.backend.loop_ir.scalar_ops import INTEGER_DIVISIONS, WORD_AT

# The runtime leaves room after these, so a last, partial vector may be read whole.
_OWN_MEMORY = (Role.TEMPORARY, Role.CONSTANT, Role.SCRATCH)
_LONGEST_SCALAR_INDEX = 5


class Lane(Var):
    """A variable over a vector's `width` lanes, of which the first `active` (at least one) are in use."""

    def __init__(self, width: int, active: Index) -> None:
        super().__init__(active.static or width)
        self.width = width
        self.active = active

    @property
    def is_full(self) -> bool:
        return self.active == self.width

    def positions(self) -> list[Index]:
        """Each lane in use. Where their number is dynamic, the rest repeat the last."""
        if self.active.static is not None:
            return [Index.of(n) for n in range(self.active.static)]
        return [minimum(Index.of(n), self.active - 1) for n in range(self.width)]


class Computed(Expr):
    """A value that has already been computed."""

    def __init__(self, value: SSAValue, lane: Lane | None = None) -> None:
        super().__init__(value.dtype)
        self.value = value
        self.free = frozenset([lane] if lane and value.lanes else [])


@dataclass(frozen=True)
class ExternalValues:
    """How a function gets what is defined outside it."""

    pointer: Callable[[Buffer], SSAValue]
    size: Callable[[Symbol], SSAValue]


def _lane_of(part: Expr | Index) -> Lane | None:
    return next((var for var in part.free if isinstance(var, Lane)), None)


def _stored_type(dtype: str) -> str:
    return "i8" if dtype == "i1" else dtype


class Evaluator:
    def __init__(self, writer: Writer, outside: ExternalValues) -> None:
        self.writer = writer
        self._outside = outside
        self._variables: dict[Var, SSAValue] = {}

    def named(self, value: SSAValue, extent: Index) -> Index:
        """An index for a value that lies below `extent`."""
        var = Var(extent)
        self._variables[var] = value
        return var.index

    def loop(
        self,
        extent: Index,
        body: Callable[[Index, list[SSAValue]], Sequence[SSAValue]],
        carried: Sequence[SSAValue] = (),
        limits: tuple[SSAValue, SSAValue] | None = None,
    ) -> list[SSAValue]:
        """Write a loop over all of `extent`, or over the part within `limits`."""
        if limits is None and extent.static in (0, 1):
            return list(body(ZERO, list(carried)) if extent == 1 else carried)
        start, stop = limits or (self.writer.constant(0), self.index(extent))
        return self.writer.loop(start, stop, carried, lambda n, values: body(self.named(n, extent), values))

    def index(self, index: Index) -> SSAValue:
        writer, result = self.writer, None
        for atoms, factor in index.terms:
            factors = [
                *map(self._atom, atoms),
                *([writer.constant(factor)] if factor != 1 or not atoms else []),
            ]
            term = factors[0]
            for value in factors[1:]:
                term = writer.op("arith.muli", term, value)
            result = term if result is None else writer.op("arith.addi", result, term)
        return result or writer.constant(0)

    def value(self, expr: Expr) -> SSAValue:
        if isinstance(expr, Computed):
            return expr.value
        # Operands first, by a stack of our own: a fused chain can be deeper than Python's.
        pending = [expr]
        while pending:
            missing = [
                arg for arg in pending[-1].args if not isinstance(arg, Computed) and not self.writer.has(arg)
            ]
            if missing:
                pending += reversed(missing)
            else:
                ready = pending.pop()
                result = self.writer.once(ready, functools.partial(self._compute, ready))
        return result

    def pointer(self, buffer: Buffer, address: Index) -> SSAValue:
        """The pointer to an element. Outer loops' terms are added first, so that LLVM can hoist them."""
        levels: dict[int, dict[tuple[Atom, ...], int]] = {}
        for atoms, factor in address.terms:
            if atoms:
                depth = max((var.serial for atom in atoms for var in atom.free), default=-1)
                levels.setdefault(depth, {})[atoms] = factor
        pointer, dtype = self._outside.pointer(buffer), _stored_type(buffer.dtype)
        for depth in sorted(levels):
            pointer = self.writer.offset(pointer, self.index(Index(levels[depth])), dtype)
        return self.writer.offset(pointer, address.offset, dtype)

    def mask(self, lane: Lane) -> SSAValue:
        active = self.writer.broadcast(self.index(lane.active), lane.width)
        return self.writer.compare("slt", self._steps(lane.width), active)

    def any_lane(self, condition: Expr) -> SSAValue:
        writer, holds, lane = self.writer, self.value(condition), _lane_of(condition)
        if lane is None:
            return holds
        holds = holds if lane.is_full else writer.op("arith.andi", holds, self.mask(lane))
        return writer.any(holds)

    def store(self, place: Load, value: SSAValue) -> None:
        writer, address, lane = self.writer, place.indices[0], _lane_of(place)
        if value.dtype == "i1":
            value = writer.cast("arith.extui", value, "i8")
        if lane is None:
            writer.store(value, self.pointer(place.buffer, address))
        elif address.stride(lane) != 1:
            for number, position in enumerate(lane.positions()):
                pointer = self.pointer(place.buffer, self._at_lane(lane, position).index(address))
                if lane.active.static is None:
                    with writer.when(writer.compare("slt", writer.constant(number), self.index(lane.active))):
                        writer.store(writer.lane(value, number), pointer)
                else:
                    writer.store(writer.lane(value, number), pointer)
        else:
            self._store_vector(
                writer.broadcast(value, lane.width), self.pointer(place.buffer, address - lane.index), lane
            )

    def store_interleaved(self, places: Sequence[Load], values: Sequence[SSAValue]) -> bool:
        """Make two stores as one if their elements alternate, and tell whether they do."""
        if len(places) != 2 or places[0].buffer is not places[1].buffer or places[0].dtype == "i1":
            return False
        address, lane = places[0].indices[0], _lane_of(places[0])
        if not (lane and lane.active.static and address.stride(lane) == 2):
            return False
        if places[1].indices[0] != address + 1:
            return False
        even, odd = (self.writer.broadcast(value, lane.width) for value in values)
        order = [n // 2 + n % 2 * lane.width for n in range(2 * lane.active.static)]
        pointer = self.pointer(places[0].buffer, address - lane.index * 2)
        self.writer.store(self.writer.shuffle(even, odd, order), pointer)
        return True

    def _store_vector(self, vector: SSAValue, pointer: SSAValue, lane: Lane) -> None:
        writer = self.writer
        if lane.active.static is not None:
            writer.store(
                vector if lane.is_full else writer.shuffle(vector, vector, range(lane.active.static)), pointer
            )
            return
        mask = self.mask(lane)
        writer.line(
            f"llvm.intr.masked.store {vector}, {pointer}, {mask}"
            f" {{alignment = {BY_MLIR[vector.dtype].size} : i32}} : {vector.type}, {mask.type} into {POINTER}"
        )

    def _at_lane(self, lane: Lane, position: Index) -> Rewriter:
        def element(expr: Expr) -> Expr | None:
            if not isinstance(expr, Computed) or not expr.value.lanes:
                return None
            text = f"llvm.extractelement {expr.value}[{self.index(position)} : i64] : {expr.value.type}"
            return Computed(self.writer.pure(text, expr.dtype))

        return Rewriter({lane: position}, before=element)

    def _atom(self, atom: Atom) -> SSAValue:
        if isinstance(atom, Var):
            return self._variables[atom]
        if isinstance(atom, Symbol):
            return self._outside.size(atom)
        if isinstance(atom, DataIndex):
            return self.value(atom.expr)
        return self.writer.once(atom, lambda: self._compound(atom))

    def _compound(self, atom: Atom) -> SSAValue:
        writer = self.writer
        left, right = map(self.index, atom.operands)
        if not isinstance(atom, Quotient):
            return writer.op("arith.minsi" if isinstance(atom, Minimum) else "arith.maxsi", left, right)
        if atom.operands[1].static is None:
            right = self._not_zero(right)
        return writer.op("arith.divui" if atom.is_nonnegative() else "arith.floordivsi", left, right)

    def _not_zero(self, size: SSAValue) -> SSAValue:
        """Replace a divisor of 0 by 1: an empty tensor's size may divide an index that is never used."""
        zero, one = (self.writer.constant(number, size.dtype, size.lanes) for number in (0, 1))
        return self.writer.select(self.writer.compare("eq", size, zero), one, size)

    def _steps(self, width: int) -> SSAValue:
        return self.writer.pure(
            f"arith.constant dense<{list(range(width))}> : vector<{width}xi64>", "i64", width
        )

    def _compute(self, expr: Expr) -> SSAValue:
        if isinstance(expr, Constant):
            return self.writer.constant(expr.value, expr.dtype)
        if isinstance(expr, Apply):
            return self._apply(expr)
        (index,), lane = expr.indices, _lane_of(expr)
        if (
            lane
            and lane.is_full
            and index.stride(lane) == 2
            and isinstance(expr, Load)
            and expr.dtype != "i1"
        ):
            return self._load_alternate(expr.buffer, index - lane.index * 2, lane)
        if lane and lane.is_full and index.stride(lane) == -1:
            forwards = self.value(Rewriter({lane: Index.of(lane.width - 1) - lane.index})(expr))
            return self.writer.shuffle(forwards, forwards, range(lane.width)[::-1])
        if lane and index.stride(lane) != 1:
            return self._gather(expr, lane)
        start = index - lane.index if lane else index
        if isinstance(expr, IndexValue):
            first = self.index(start)
            return (
                compute(self.writer, "arith.addi", "i64", (first, self._steps(lane.width))) if lane else first
            )
        assert isinstance(expr, Load)
        loaded = self._load(expr.buffer, self.pointer(expr.buffer, start), lane)
        if expr.dtype == "i1":
            return self.writer.compare("ne", loaded, self.writer.constant(0, "i8", loaded.lanes))
        return loaded

    def _gather(self, expr: Expr, lane: Lane) -> SSAValue:
        """A load or an index, lane by lane. Long arithmetic for its positions is still done on vectors."""
        known: dict[Expr, Expr] = {
            part: Computed(self.value(part), lane)
            for part in expr.children
            if lane in part.free and len(walk([part])) > _LONGEST_SCALAR_INDEX
        }
        expr = Rewriter(before=known.get)(expr) if known else expr
        scalars = [self.value(self._at_lane(lane, position)(expr)) for position in lane.positions()]
        return self.writer.gather(scalars, lane.width)

    def _load_alternate(self, buffer: Buffer, start: Index, lane: Lane) -> SSAValue:
        """Every other element, from two vectors that overlap by one so as not to pass the last."""
        width = lane.width
        low, high = (self._load(buffer, self.pointer(buffer, start + n), lane) for n in (0, width - 1))
        return self.writer.shuffle(low, high, [n + (n >= width) for n in range(0, 2 * width, 2)])

    def _load(self, buffer: Buffer, pointer: SSAValue, lane: Lane | None) -> SSAValue:
        writer, dtype = self.writer, _stored_type(buffer.dtype)
        if lane is None or lane.is_full or buffer.role in _OWN_MEMORY:
            return writer.load(pointer, dtype, lane.width if lane else 0)
        if (active := lane.active.static) is not None:
            part = writer.load(pointer, dtype, active)
            return writer.shuffle(
                part, writer.constant(0, dtype, active), [min(n, active) for n in range(lane.width)]
            )
        mask, zero, kind = (
            self.mask(lane),
            writer.constant(0, dtype, lane.width),
            type_name(dtype, lane.width),
        )
        return writer.effect(
            f"llvm.intr.masked.load {pointer}, {mask}, {zero} {{alignment = {BY_MLIR[dtype].size} : i32}}"
            f" : ({POINTER}, {mask.type}, {kind}) -> {kind}",
            dtype,
            lane.width,
        )

    def _apply(self, expr: Apply) -> SSAValue:
        op, args = expr.op, list(expr.args)
        if op == WORD_AT:
            assert isinstance(args[0], Load) and _lane_of(expr) is None
            return self.writer.load(self.pointer(args[0].buffer, args[0].indices[0]), "i32", is_aligned=False)
        if op in BOUNDS:
            args.sort(key=lambda arg: isinstance(arg, Constant))
            if isinstance(args[1], Constant) and not math.isnan(args[1].value):
                op = BOUNDS[op]
        values = [self.value(arg) for arg in args]
        if op in INTEGER_DIVISIONS and not isinstance(args[1], Constant) and not loads([args[1]]):
            values[1] = self._not_zero(values[1])
        if op in INTEGER_DIVISIONS and (lane := _lane_of(expr)) and not lane.is_full:
            # An idle lane could hold a zero, and dividing by it would trap.
            one = self.writer.constant(1, expr.dtype, lane.width)
            values[1] = self.writer.select(self.mask(lane), self.writer.broadcast(values[1], lane.width), one)
        return compute(self.writer, op, expr.dtype, values)

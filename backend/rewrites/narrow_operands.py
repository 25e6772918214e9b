"""Moves widening casts into the contractions that read them, so that operands stay narrow in memory."""

from collections.abc import Callable
from dataclasses import replace

from torchkiln.backend.loop_ir.buffer import Border, Buffer
from torchkiln.backend.loop_ir.constants import is_constant
from torchkiln.backend.loop_ir.contraction import WIDENING, Contraction, contraction_of
from torchkiln.backend.loop_ir.expr import (
    Apply,
    Expr,
    Load,
    Rewriter,
    accumulator,
    apply,
    constant,
    is_op,
    load,
)
from torchkiln.backend.loop_ir.index import Var
from torchkiln.backend.loop_ir.loops import split_divisions
from torchkiln.backend.loop_ir.narrow import is_widened
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, Reduction, Store, loops_over, writers_of
from torchkiln.backend.rewrites.borders import share_borders
from torchkiln.backend.rewrites.fusion import axis_loops, drop_unread, inline_where
from torchkiln.backend.schedules.instructions import choose_instruction, has_vnni
from torchkiln.backend.schedules.words import elements_per_word

# With fewer channels, words are filled as well along a row of the window.
_FEWEST_CHANNELS_TO_GO_LAST = 8
_SIGN_BIT = 128
# The values that survive being narrowed and widened again, as a border's fill must.
_EXACT_FILLS = {"arith.extui": range(256), "arith.extsi": range(-128, 128), "arith.extf": range(1)}


def keep_weights_narrow(program: LoopProgram) -> None:
    """Inline the nests that widen a contraction's weights. Packing then stores what they read."""
    program.nests = [part for nest in program.nests for part in _with_widening_apart(nest)]
    writers = writers_of(program.nests)
    contractions = (contraction_of(nest) for nest in program.nests if not nest.is_constant)
    factors = (factor for contraction in filter(None, contractions) for factor in contraction.factors)
    weights = {factor.buffer for factor in factors if isinstance(factor, Load) and is_constant(factor)}
    inlined: set[Buffer] = set()
    # Last to first, so that the widening of a scale follows that of the weights that it scales.
    for nest in reversed(program.nests):
        if nest.is_elementwise and nest.writes[0] in weights and _widens(nest, writers):
            inlined.update(nest.writes)
            weights.update(nest.reads)
    inline_where(program, lambda nest: not inlined.isdisjoint(nest.writes))


def _with_widening_apart(nest: Nest) -> list[Nest]:
    """Take a last cast out of a constant reduction's epilogue, such as one that finds a scale."""
    if not (nest.is_constant and nest.reductions and len(nest.stores) == 1):
        return [nest]
    (store,) = nest.stores
    if not (isinstance(store.value, Apply) and is_op(store.value, *WIDENING)) or store.guard:
        return [nest]
    (narrow,), shape = store.value.args, tuple(var.extent for var in nest.loops)
    place = load(Buffer(narrow.dtype, shape, is_constant=True), *(var.index for var in nest.loops))
    widening = Nest(nest.loops, (Store(store.place, _with_operand(store.value, place)),), nodes=nest.nodes)
    return [replace(nest, stores=(Store(place, narrow),)), widening]


def _widens(nest: Nest, writers: dict[Buffer, list[Nest]]) -> bool:
    if nest.writes[0].border or not _only_writer(nest.writes[0], writers):
        return False
    grouped = split_divisions(nest, lambda each: [index for read in each.loads for index in read.indices])
    return is_widened(grouped.stores[0].value)


def prepare_dots(program: LoopProgram) -> None:
    """Narrow and lay out the operands of each contraction that a dot instruction can compute."""
    narrower = _Narrower(program)
    for nest in program.nests:
        narrower.add(nest)
    if narrower.nests != program.nests:
        program.nests = narrower.nests
        drop_unread(program)
        share_borders(program)


def _only_writer(buffer: Buffer, writers: dict[Buffer, list[Nest]]) -> Nest | None:
    """The elementwise nest that makes the whole of a temporary."""
    found = writers.get(buffer, [])
    is_whole = len(found) == 1 and found[0].is_elementwise and axis_loops(found[0]) is not None
    return found[0] if is_whole and buffer.is_movable else None


class _Narrower:
    def __init__(self, program: LoopProgram) -> None:
        self.nests: list[Nest] = []
        self._target = program.target
        self._writers = writers_of(program.nests)
        self._copies: dict[tuple[Buffer, str], Buffer] = {}

    def add(self, nest: Nest) -> None:
        if nest.marker:
            self._copies.clear()
        contraction = contraction_of(nest) if nest.reduced else None
        narrowed = contraction and self._narrowed(nest, contraction)
        self.nests.append(replace(nest, reductions=narrowed.reductions) if narrowed else nest)

    def _narrowed(self, nest: Nest, contraction: Contraction) -> Contraction | None:
        data, weight = (self._cast_behind(factor) for factor in contraction.data_and_weight)
        if data is None or weight is None:
            return None
        initial = contraction.initial
        is_depthwise = (weight.free - data.free).isdisjoint(nest.loops)
        are_bytes = data.args[0].dtype == weight.args[0].dtype == "i8" and initial.dtype == "i32"
        if are_bytes and is_depthwise:  # there are no words to fill
            return Contraction((data, weight), initial)
        if are_bytes and not has_vnni(self._target):
            data, weight = self._as_halves(data), _as_half(weight)
        elif are_bytes and data.op == weight.op == "arith.extsi":
            # One operand must be unsigned and the other signed, so one moves by 128.
            data, initial = self._flipped(data), apply("arith.subi", initial, self._moved(nest, weight))
        elif are_bytes and data.op == weight.op:
            weight, initial = self._flipped(weight), apply("arith.addi", initial, self._moved(nest, data))
        instruction = choose_instruction(Contraction((data, weight), initial), self._target)
        if is_depthwise or instruction is None or instruction.widenings is None:
            return None
        return Contraction((self._contiguous(nest, data), weight), initial)

    def _cast_behind(self, factor: Expr) -> Apply | None:
        """The factor as a widening cast of a load, if it is one or is read from the result of one."""
        if isinstance(factor, Apply):
            return factor if is_op(factor, *WIDENING) and isinstance(factor.args[0], Load) else None
        producer = _only_writer(factor.buffer, self._writers) if isinstance(factor, Load) else None
        cast = producer and self._cast_behind(producer.stores[0].value)
        if not (isinstance(factor, Load) and producer and cast):
            return None
        wide, (narrow,) = factor.buffer, cast.args
        if wide.border is None:
            pairs = zip(axis_loops(producer) or (), factor.indices, strict=True)
            return _with_operand(cast, Rewriter({var: index for var, index in pairs if var})(narrow))
        if wide.border.fill not in _EXACT_FILLS[cast.op]:
            return None
        if (wide, "narrow") not in self._copies:
            self._copies[wide, "narrow"] = buffer = replace(wide, dtype=narrow.dtype)
            store = Store(load(buffer, *producer.stores[0].place.indices), narrow)
            self.nests.append(replace(producer, stores=(store,)))
        return _with_operand(cast, load(self._copies[wide, "narrow"], *factor.indices))

    def _copied(
        self, read: Expr, name: str, border: Border | None, change: Callable[[Expr], Expr] = lambda same: same
    ) -> Load:
        """The same element of a copy of the whole buffer, which is made once for each `name`."""
        assert isinstance(read, Load)
        source = read.buffer
        if (source, name) not in self._copies:
            loops, indices = loops_over(source.shape)
            value = change(load(source, *indices))
            copy = Buffer(value.dtype, source.shape, is_constant=source.is_constant, border=border)
            self.nests.append(Nest(loops, (Store(load(copy, *indices), value),)))
            self._copies[source, name] = copy
        return load(self._copies[source, name], *read.indices)

    def _as_halves(self, cast: Apply) -> Apply:
        """The same cast, from a copy whose bytes are widened to 16 bits."""
        (read,) = cast.args
        assert isinstance(read, Load)
        old, values = read.buffer.border, _EXACT_FILLS[cast.op]
        border = old and replace(old, fill=values[(int(old.fill) - values.start) % len(values)])
        halves = self._copied(read, cast.op, border, lambda x: apply(cast.op, x, dtype="i16"))
        return _cast("arith.extsi", halves, cast.dtype)

    def _flipped(self, cast: Apply) -> Apply:
        """A signed byte plus 128, as an unsigned one, or the reverse."""
        (read,) = cast.args
        assert isinstance(read, Load)
        old = read.buffer.border
        border = old and replace(old, fill=(int(old.fill) + _SIGN_BIT) % 256)
        flipped = self._copied(read, "flip", border, lambda x: apply("arith.xori", x, constant("i8", -128)))
        return _cast("arith.extui" if cast.op == "arith.extsi" else "arith.extsi", flipped, cast.dtype)

    def _moved(self, nest: Nest, factor: Expr) -> Expr:
        """How far a sum moves when the other factor moves by 128."""
        loops = tuple(var for var in nest.loops if var in factor.free)
        is_once = is_constant(factor) and nest.depth.static is not None
        sums = Buffer(factor.dtype, tuple(var.extent for var in loops), is_constant=is_once)
        place, running = load(sums, *(var.index for var in loops)), accumulator(factor.dtype)
        store = Store(place, apply("arith.muli", running, constant(factor.dtype, _SIGN_BIT)))
        reduction = Reduction(constant(factor.dtype, 0), apply("arith.addi", running, factor))
        self.nests.append(Nest(loops, (store,), nest.reduced, (reduction,), nodes=nest.nodes))
        return place

    def _contiguous(self, nest: Nest, cast: Apply) -> Apply:
        """The data, laid out so that words run along the longest reduction loop, with room after the last."""
        (read,) = cast.args
        assert isinstance(read, Load)
        depth: Var = max(nest.reduced, key=lambda var: var.extent.estimate())
        axes = range(len(read.indices))
        order = tuple(sorted(axes, key=lambda axis: depth in read.indices[axis].free))
        if depth.extent.estimate() < _FEWEST_CHANNELS_TO_GO_LAST:
            order = tuple(axes)
        is_whole = depth.extent % elements_per_word(read.dtype) == 0
        is_as_wanted = read.buffer.memory_order == order
        if not read.buffer.is_movable and is_as_wanted and is_whole:
            return cast
        if not read.buffer.is_movable or (read.buffer.order is not None and not is_as_wanted):
            read = self._copied(read, str(order), read.buffer.border)
        read.buffer.order = order
        return _with_operand(cast, read)


def _cast(op: str, operand: Expr, dtype: str) -> Apply:
    cast = apply(op, operand, dtype=dtype)
    assert isinstance(cast, Apply)
    return cast


def _with_operand(cast: Apply, operand: Expr) -> Apply:
    return _cast(cast.op, operand, cast.dtype)


def _as_half(cast: Apply) -> Apply:
    return _cast("arith.extsi", apply(cast.op, cast.args[0], dtype="i16"), cast.dtype)

"""Checks the invariants of the loop IR. The tests and the fuzzer run it after every rewrite."""

from collections.abc import Iterable, Iterator

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.contraction import combiner_of, contraction_of
from torchkiln.backend.loop_ir.expr import Accumulator, Apply, Expr, Load, Rewriter, embedded, walk
from torchkiln.backend.loop_ir.index import ZERO, Index, Symbol
from torchkiln.backend.loop_ir.printer import Printer
from torchkiln.backend.loop_ir.program import Kernel, LoopProgram, Nest, Recurrence, RunTimeCheck
from torchkiln.backend.loop_ir.scalar_ops import is_well_typed
from torchkiln.backend.loop_ir.schedule import MOST_TILE_BYTES, Tiling, VectorReduction
from torchkiln.backend.target import Target

_READ_ONLY = (Role.INPUT, Role.WEIGHT, Role.LITERAL)
# Each check yields a sentence for each fault that it finds.
_Faults = Iterator[str]


class InvalidLoopIR(Exception):
    """The loop IR breaks an invariant, which is a bug in the compiler."""


def verify_step(name: str, seconds: float, subject: object) -> None:
    """An observer that verifies the loop IR after each step that leaves it."""
    if isinstance(subject, LoopProgram):
        try:
            verify(subject)
        except InvalidLoopIR as fault:
            raise InvalidLoopIR(f"After {name}: {fault}") from None


def verify(program: LoopProgram) -> None:
    """Raise InvalidLoopIR for the first fault, with the nest that has it."""
    for check in program.size_checks:
        nest = Nest((), check=check)
        _report(_nest_faults(nest, program, Kernel((nest,))), nest)
        _report(["a check on sizes reads memory"] if nest.loads else [], nest)
    written: set[Buffer] = set()
    for is_preparation, kernels in (
        (True, program.prepare_kernels or _as_kernels(program.prepare)),
        (False, program.kernels or _as_kernels(program.nests)),
    ):
        for kernel in kernels:
            if len(kernel.nests) != 1 and not (kernel.chunk or kernel.recurrence):
                raise InvalidLoopIR("a kernel of several nests needs a chunk or a recurrence")
            for nest in kernel.borders:
                _report(_nest_faults(nest, program, kernel), nest)
            for nest in kernel.nests:
                _report(_nest_faults(nest, program, kernel), nest)
                _report(_dataflow_faults(nest, written), nest)
                if program.is_laid_out and nest.is_constant != is_preparation:
                    _report(["preparation must write all the constant buffers, and no others"], nest)
                written.update(nest.writes)
            written.difference_update(buffer for buffer in kernel.writes if buffer.role is Role.SCRATCH)
    for result in program.results:
        if result not in written and result.elements != 0:
            raise InvalidLoopIR(f"result{result.number} is never written")


def _report(faults: Iterable[str], nest: Nest) -> None:
    for fault in faults:
        raise InvalidLoopIR(f"{fault}, in\n{Printer().nest(nest).text}")


def _as_kernels(nests: Iterable[Nest]) -> Iterator[Kernel]:
    """Each nest as a kernel, with the recurrence whose markers enclose it."""
    recurrence: Recurrence | None = None
    for nest in nests:
        if nest.marker and recurrence not in (None, nest.marker):
            raise InvalidLoopIR("a recurrence starts inside another")
        if nest.marker:
            recurrence = None if recurrence else nest.marker
        yield Kernel((nest,), recurrence=recurrence)
    if recurrence:
        raise InvalidLoopIR("a recurrence has no end marker")


def _nest_faults(nest: Nest, program: LoopProgram, kernel: Kernel) -> _Faults:
    if sum(map(bool, (nest.stores, nest.check, nest.call, nest.marker))) != 1:
        yield "a nest must hold exactly one of: stores, a check, a call, a marker"
    if (nest.reduced and not (nest.reductions or nest.attention)) or (nest.length and len(nest.reduced) != 1):
        yield "the reduction loops do not fit the reductions"
    yield from _scope_faults(nest, program, kernel)
    yield from _type_faults(nest)
    for access in nest.accesses:
        yield from _access_faults(access, program.is_laid_out)
    for store in nest.stores:
        unused = [var for var in nest.loops if var not in store.place.free and var.extent not in (0, 1)]
        if unused and not store.guard and store.place.buffer.elements != 0:
            yield "the steps of a parallel loop all store to one place"
    yield from _instruction_faults(nest, program.target)
    yield from _schedule_faults(nest, program.target)


def _scope_faults(nest: Nest, program: LoopProgram, kernel: Kernel) -> _Faults:
    outer = {kernel.chunk} if kernel.chunk else set()
    loops = [*outer, *nest.loops, *nest.reduced, *([nest.attention.feature] if nest.attention else [])]
    if len(set(loops)) != len(loops):
        yield "a variable is bound by two loops"
    if any(var.extent.free for var in loops):
        yield "a loop's extent depends on another loop"

    updates = nest.attention.roots if nest.attention else [each.update for each in nest.reductions]
    stored = [part for store in nest.stores for part in (store.place, store.value, store.guard) if part]
    before = [reduction.initial for reduction in nest.reductions] + _parts(nest.check)
    before += filter(None, (nest.length, *(nest.call.scalars if nest.call else ())))
    condition = [nest.condition] if nest.condition else []
    for roots, scope in ((condition, set()), (before + stored, {*outer, *nest.loops}), (updates, set(loops))):
        if not all(root.free <= scope for root in roots):
            yield "a loop variable is used outside its loop"
    if any(isinstance(expr, Accumulator) for expr in walk(before + condition)):
        yield "an accumulator is used before its reduction"

    # A loop with a length has a symbol for its extent, which is never evaluated.
    indices = [var.extent for var in loops if not (nest.length and var in nest.reduced)]
    indices += [index for expr in walk(nest.roots + stored) for index in expr.indices]
    known = {*program.symbols, *([kernel.recurrence.step] if kernel.recurrence else [])}
    for atom in (atom for index in indices for atom in index.atoms()):
        if isinstance(atom, Symbol) and atom not in known:
            yield f"the size {atom.name} is not defined"


def _parts(check: RunTimeCheck | None) -> list[Expr]:
    return [check.condition, *check.values] if check else []


def _type_faults(nest: Nest) -> _Faults:
    exprs = walk(nest.roots)
    accumulators = dict(enumerate(reduction.initial.dtype for reduction in nest.reductions))
    if nest.attention:
        accumulators = dict.fromkeys((0, 1), nest.attention.score.dtype)
    for expr in exprs:
        if isinstance(expr, Apply) and not is_well_typed(expr.op, [a.dtype for a in expr.args], expr.dtype):
            yield f"{expr.op} cannot make {expr.dtype} of ({', '.join(a.dtype for a in expr.args)})"
        if isinstance(expr, Accumulator) and accumulators.get(expr.number) != expr.dtype:
            yield f"there is no accumulator {expr.number} of type {expr.dtype}"
    indices = [index for expr in exprs + nest.accesses for index in expr.indices]
    expected: list[tuple[str, Expr | None, str]] = [
        *(("a stored value", store.value, store.place.dtype) for store in nest.stores),
        *(("a guard", store.guard, "i1") for store in nest.stores),
        *(("an update", reduction.update, reduction.initial.dtype) for reduction in nest.reductions),
        *(("an index", expr, "i64") for expr in embedded(indices)),
        *zip(["a part of a check"] * 3, _parts(nest.check), ("i1", "i64", "i64"), strict=False),
        ("a condition", nest.condition, "i1"),
        ("a length", nest.length, "i64"),
    ]
    for what, found, dtype in expected:
        if found and found.dtype != dtype:
            yield f"{what} is {found.dtype}, but must be {dtype}"


def _access_faults(access: Load, is_laid_out: bool) -> _Faults:
    buffer, rank = access.buffer, len(access.buffer.shape)
    if sorted(buffer.memory_order) != list(range(rank)):
        yield "a buffer's order is no permutation of its axes"
    starts = [-low for low in buffer.border.low] if buffer.border else [ZERO] * rank
    axes = [(ZERO, buffer.elements)] if is_laid_out else list(zip(starts, buffer.stored_shape, strict=True))
    if len(access.indices) != len(axes):
        yield f"an access has {len(access.indices)} indices, but needs {len(axes)}"
    # With no element to access, the loops around it must be empty, or a check on sizes must fail.
    if access.children or buffer.elements == 0 or any(var.extent == 0 for var in access.free):
        return
    for index, (start, size) in zip(access.indices, axes, strict=True):
        first, last = (_at_corner(index, upper) - start for upper in (False, True))
        if (-first - 1).is_nonnegative() or (last - size).is_nonnegative():
            yield "an access is out of bounds"


def _at_corner(index: Index, upper: bool) -> Index:
    """The value at a corner of the loops, which is the extreme if the index is affine."""
    ends = {}
    for var in index.free:
        stride = index.stride(var)
        is_falling = stride is not None and (-stride).is_nonnegative()
        ends[var] = var.extent - 1 if upper != is_falling else ZERO
    return Rewriter(ends).index(index)


def _dataflow_faults(nest: Nest, written: set[Buffer]) -> _Faults:
    if any(buffer.role in _READ_ONLY for buffer in nest.writes):
        yield "an input, weight or literal is written"
    for buffer in nest.reads:
        if buffer.role not in _READ_ONLY and buffer not in written and buffer.elements != 0:
            yield "a buffer is read before it is written"
    if nest.is_constant and not all(buffer.is_constant for buffer in nest.reads):
        yield "a constant buffer is made from one that is not constant"


def _instruction_faults(nest: Nest, target: Target) -> _Faults:
    instruction, contraction = nest.instruction, contraction_of(nest)
    if (nest.panel is None) != (instruction is None):
        yield "a panel and an instruction must come together"
    if instruction is None:
        return
    if not target.supports(instruction.features):
        yield f"the target lacks the instruction {instruction.name}"
    if contraction is None or not contraction.inputs_for(instruction):
        yield f"the nest is no contraction that {instruction.name} computes"
    elif sum(not factor.free.isdisjoint(nest.loops[-1:]) for factor in contraction.factors) != 1:
        yield "exactly one factor must move with the vector loop"


def _schedule_faults(nest: Nest, target: Target) -> _Faults:
    if (schedule := nest.schedule) is None:
        return
    lanes = schedule.panel.lanes
    if lanes.bit_count() != 1 or lanes > target.vector_bytes // 4 or schedule.panel.vectors < 1:
        yield f"{schedule.panel.vectors} vectors of {lanes} lanes do not fit the target"
    if nest.panel not in (None, schedule.panel):
        yield "the schedule's panel is not the one that the operand is packed for"
    if isinstance(schedule, VectorReduction):
        if not (nest.reduced and combiner_of(nest)):
            yield "only an associative reduction can be split over lanes"
        return
    for tiling in filter(None, (schedule, schedule.skinny)):
        yield from _tiling_faults(nest, tiling)


def _tiling_faults(nest: Nest, tiling: Tiling) -> _Faults:
    rows = tiling.row_loops
    if len(set(rows) & set(range(len(nest.loops) - 1))) != len(rows) or (tiling.rows > 1 and not rows):
        yield "a tile's rows must count through distinct loops, other than the vector loop"
    if min(tiling.tiles, tiling.panels, tiling.unroll) < 1 or not 0 <= tiling.short_rows < tiling.rows:
        yield "a tile or task has no valid size"
    extents = [var.extent.static for var in reversed(nest.reduced)]
    if tiling.unrolled > len(extents) or None in extents[: tiling.unrolled]:
        yield "only static reduction loops can be unrolled whole"
    if tiling.unroll > 1 and (not extents or extents[0] is None or extents[0] % tiling.unroll):
        yield "the unroll factor does not divide the reduction"
    if nest.length and tiling.panel.lanes > 1 and not nest.length.free.isdisjoint(nest.loops[-1:]):
        yield "the lanes of a vector would take different numbers of steps"
    item_bytes = sum(BY_MLIR[reduction.initial.dtype].size for reduction in nest.reductions)
    if tiling.rows * tiling.panel.width * item_bytes > MOST_TILE_BYTES:
        yield "a tile's sums would overflow their room on the stack"

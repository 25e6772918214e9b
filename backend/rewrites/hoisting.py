"""Moves whatever depends on the weights alone into the program's preparation."""

from collections.abc import Sequence

from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.constants import constants_among, hoistable, varying_indices
from torchkiln.backend.loop_ir.contraction import combiner_of
from torchkiln.backend.loop_ir.expr import Accumulator, Expr, Load, Rewriter, load, loads, walk
from torchkiln.backend.loop_ir.index import Index, Var, flatten, product
from torchkiln.backend.loop_ir.loops import merge_contiguous, split_divisions
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, Store, writers_of
from torchkiln.backend.schedules.panels import operands

# A table may have this many elements even if it is made from fewer, or from none.
_SMALL_TABLE = 1 << 18


def find_constants(program: LoopProgram) -> None:
    writers = writers_of(program.nests)
    for nest in program.nests:
        for buffer in nest.writes:
            # A buffer's writers all come before its readers, so the last one decides.
            if buffer.role is Role.TEMPORARY and nest is writers[buffer][-1]:
                buffer.is_constant = all(map(_needs_no_input, writers[buffer]))


def _needs_no_input(nest: Nest) -> bool:
    places = [store.place for store in nest.stores]
    sizes = [var.extent for var in nest.loops + nest.reduced] + [buffer.elements for buffer in nest.writes]
    if nest.call or any(size.static is None for size in sizes):
        return False
    constants = constants_among(nest.roots)
    leaves = [expr for expr in walk(nest.roots) if not expr.args and not isinstance(expr, Accumulator)]
    is_placed = all(atom.free for place in places for index in place.indices for atom in index.atoms())
    return is_placed and all(leaf in constants for leaf in leaves)


def split_off_preparation(program: LoopProgram) -> None:
    program.prepare = [nest for nest in program.nests if nest.is_constant]
    program.nests = [nest for nest in program.nests if not nest.is_constant]


def hoist_expressions(program: LoopProgram) -> None:
    program.nests = [_with_tables(nest, program) for nest in program.nests]


def _with_tables(nest: Nest, program: LoopProgram) -> Nest:
    if not nest.stores or nest.attention:
        return nest
    # The vector loop goes last.
    is_vector_reduction = not (nest.panel or nest.condition) and any(
        read.indices[0].stride(var) == 1
        for var in nest.reduced[-1:]
        for read in nest.loads
        if not read.buffer.is_constant
    )
    order = (
        nest.loops + nest.reduced
        if is_vector_reduction
        else (*nest.loops[:-1], *nest.reduced, *nest.loops[-1:])
    )
    tables: dict[Expr, Expr] = {}
    pending = hoistable(nest)
    kept = _computed_by_instruction(nest)
    while pending:
        expr = pending.pop()
        loops = [var for var in order if var in expr.free]
        if expr in tables or not _is_worth_a_table(expr, order[-1:]):
            continue
        sources = [read.buffer.elements.estimate() for read in loads([expr])]
        is_small = product(var.extent for var in loops).estimate() <= max([_SMALL_TABLE, *sources])
        if is_small and expr not in kept:
            tables[expr] = _table(expr, loops, nest.nodes, program)
        else:
            pending += expr.children
    return nest.rewritten(Rewriter(before=tables.get)) if tables else nest


def _computed_by_instruction(nest: Nest) -> set[Expr]:
    """A tiled contraction's product and the widening of what is packed, which stay even if constant."""
    combiner = combiner_of(nest) if nest.instruction else None
    if combiner is None:
        return set()
    _, vector = operands(nest)
    packed = {read for read in loads([vector]) if read.buffer.role is Role.CONSTANT}
    widening = [expr for expr in walk([vector]) if packed and (expr.free or packed & set(loads([expr])))]
    return {combiner.term, *widening}


def _is_worth_a_table(expr: Expr, vector: Sequence[Var]) -> bool:
    if not isinstance(expr, Load):
        return bool(expr.children) and (bool(expr.free) or bool(loads([expr])))
    if expr.buffer.role is Role.CONSTANT:
        return False
    address = expr.indices[0]
    is_affine = all(address.stride(var) is not None for var in address.free)
    return not is_affine or any(address.stride(var) not in (0, 1) for var in vector)


def _table(expr: Expr, loops: Sequence[Var], nodes: tuple[str, ...], program: LoopProgram) -> Load:
    shape: list[Index] = [var.extent for var in loops]
    buffer = Buffer(expr.dtype, (product(shape),), Role.CONSTANT, is_constant=True)
    place = load(buffer, flatten([var.index for var in loops], shape))
    nest = Nest(tuple(loops), (Store(place, expr),), nodes=nodes)
    program.prepare.append(merge_contiguous(split_divisions(nest, varying_indices)))
    return place

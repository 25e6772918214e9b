"""Chooses the order of each nest's loops and of each buffer's axes, and turns indices into addresses.

A nest's output is laid out in the order that the nest makes it. A convolution makes channels last, and
every other nest follows its largest input, so one layout runs through the graph with no transposes.
"""

from dataclasses import replace

from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.constants import is_constant, varying_indices
from torchkiln.backend.loop_ir.contraction import combiner_of, contraction_of
from torchkiln.backend.loop_ir.expr import DataIndex, Expr, Load, Rewriter, load, main_load
from torchkiln.backend.loop_ir.index import Index, Var, flatten, product
from torchkiln.backend.loop_ir.loops import merge_contiguous, split_divisions
from torchkiln.backend.loop_ir.narrow import is_widened
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, Store
from torchkiln.backend.schedules.instructions import choose_instruction, fitting_instructions
from torchkiln.backend.schedules.narrow_weights import in_groups
from torchkiln.backend.schedules.panels import choose_panel
from torchkiln.backend.schedules.words import in_words, with_byte_in_each_word
from torchkiln.backend.target import Target

# Up to this depth, scattering a tile into a result would cost a good part of computing it.
_SHALLOW = 256
_FEWEST_ROWS_TO_PACK = 4
_FEWEST_TO_TRANSPOSE = 4096
_SMALLEST_SQUARE = 8
_FEWEST_CHANNELS_TO_GO_LAST = 16


def choose_layouts(program: LoopProgram) -> None:
    _join_heads(program)
    _put_channels_last(program)
    program.prepare = [_laid_out(nest, program.target) for nest in program.prepare]
    program.nests = [part for nest in program.nests for part in _unscattered(_laid_out(nest, program.target))]
    program.is_laid_out = True


def _join_heads(program: LoopProgram) -> None:
    """Store attention's heads side by side, for a projection that sums over them all."""
    outputs = {buffer for nest in program.nests if nest.attention for buffer in nest.writes}
    for nest in (nest for nest in program.nests if contraction_of(nest)):
        for read in nest.loads:
            if read.buffer in outputs and not _has_layout(read.buffer):
                is_summed = [not index.free.isdisjoint(nest.reduced) for index in read.indices]
                if is_summed and is_summed[-1]:
                    read.buffer.order = tuple(sorted(range(len(is_summed)), key=is_summed.__getitem__))


def _put_channels_last(program: LoopProgram) -> None:
    """Transpose an image while it is padded for a deep convolution, which then reads it in long runs."""
    for nest in program.nests:
        contraction = contraction_of(nest)
        if contraction is None or nest.depth.estimate() <= _SHALLOW:
            continue
        (image, weight), channel = (
            contraction.data_and_weight,
            max(nest.reduced, key=lambda v: v.extent.estimate()),
        )
        if not (isinstance(image, Load) and image.buffer.border and is_constant(weight)) or _has_layout(
            image.buffer
        ):
            continue
        if channel.extent.estimate() >= _FEWEST_CHANNELS_TO_GO_LAST:
            axes = range(len(image.indices))
            image.buffer.order = tuple(sorted(axes, key=lambda axis: channel in image.indices[axis].free))


def _addressed(expr: Expr) -> Expr:
    return load(expr.buffer, expr.buffer.address(expr.indices)) if isinstance(expr, Load) else expr


def _has_layout(buffer: Buffer) -> bool:
    return buffer.order is not None or not buffer.is_movable


def _laid_out(nest: Nest, target: Target) -> Nest:
    nest = nest.rewritten(Rewriter(after=_addressed))
    if nest.attention:
        return _with_stores_placed(nest)
    nest = split_divisions(nest, varying_indices)
    if not nest.stores:
        return nest
    nest, is_tiled = _ordered(nest, target)
    nest = merge_contiguous(split_divisions(_with_stores_placed(nest), varying_indices))
    return _with_instruction(nest, is_tiled, target)


def _unscattered(nest: Nest) -> list[Nest]:
    """Store tiles whole and transpose them after, where each lane would go to another cache line."""
    if nest.panel is None or len(nest.stores) != 1 or nest.points.estimate() < _FEWEST_TO_TRANSPOSE:
        return [nest]
    (store,), last = nest.stores, nest.loops[-1]
    (address,), shape = store.place.indices, [var.extent for var in nest.loops]
    tiles = Buffer(store.place.dtype, (product(shape),))
    place = load(tiles, flatten([var.index for var in nest.loops], shape))
    copy = Nest(_by_stride(nest.loops, address), (replace(store, value=place),), nodes=nest.nodes)
    copy = merge_contiguous(copy)
    along = copy.loops[-1]
    is_square = min(along.extent.estimate(), last.extent.static or 0) >= _SMALLEST_SQUARE
    if address.stride(last) == 1 or copy.stores[0].place.indices[0].stride(along) != 1 or not is_square:
        return [nest]
    return [replace(nest, stores=(Store(place, store.value),)), copy]


def _with_stores_placed(nest: Nest) -> Nest:
    stores = []
    for store in nest.stores:
        buffer = store.place.buffer
        if not _has_layout(buffer):
            buffer.order = _axis_order(store.place, nest.loops)
        stores.append(Store(load(buffer, buffer.address(store.place.indices)), store.value, store.guard))
    return replace(nest, stores=tuple(stores))


def _with_instruction(nest: Nest, is_tiled: bool, target: Target) -> Nest:
    """Give a contraction the best instruction that its accesses allow, and a panel."""
    contraction = contraction_of(nest)
    instructions = fitting_instructions(contraction, target) if contraction else []
    for row in instructions if is_tiled else ():
        shaped, instruction = (in_words(nest, row), row) if row.widenings else in_groups(nest, row)
        if shaped and (tiled := choose_panel(shaped, instruction, target)).panel:
            return tiled
    return with_byte_in_each_word(nest, instructions[0]) if instructions else nest


def _ordered(nest: Nest, target: Target) -> tuple[Nest, bool]:
    """The nest with its vector loop last, and whether it is to be tiled as a contraction."""
    place = nest.stores[0].place
    stored = place.buffer.address(place.indices) if _has_layout(place.buffer) else None
    updates = [reduction.update for reduction in nest.reductions]
    source = main_load(updates or nest.roots)
    read = source.indices[0] if source else None
    contraction = contraction_of(nest)
    instruction = choose_instruction(contraction, target) if contraction else None
    factors = contraction.inputs_for(instruction) if contraction and instruction else None
    # A dot instruction's words are broadcast from the data, wherever the result goes.
    is_dot = instruction is not None and instruction.widenings is not None
    columns = _columns(nest, factors, None if is_dot else stored, target) if factors else []
    if nest.keeps_order or (factors and columns and not any(map(is_constant, factors))):
        loops = nest.loops
    else:
        loops = _by_stride(nest.loops, (read or stored) if updates else (stored or read))
    loops = (*(var for var in loops if var not in columns), *columns)
    reduced = _by_stride(nest.reduced, read) if combiner_of(nest) else nest.reduced
    return replace(nest, loops=loops, reduced=reduced), bool(columns) and not nest.condition


def _by_stride(loops: tuple[Var, ...], address: Index | None) -> tuple[Var, ...]:
    """Sort loops by falling stride. A loop that has none keeps its place."""
    if address is None:
        return loops
    strides = {
        var: abs(stride.estimate()) for var in loops if (stride := address.stride(var)) and stride != 0
    }
    # A position read from a table counts as if it rose by one at each step.
    for atom in (atom for atom in address.atoms() if isinstance(atom, DataIndex)):
        for var in (var for var in loops if var in atom.free):
            moved = [
                Index({atoms: factor}) for atoms, factor in address.terms if atom in atoms or var in atoms
            ]
            steps = [term.exact_div(own.index) for term in moved for own in (atom, var)]
            strides[var] = max([strides.get(var, 0), *(abs(step.estimate()) for step in steps if step)])
    ordered = iter(sorted(strides, key=strides.__getitem__, reverse=True))
    return tuple(next(ordered) if var in strides else var for var in loops)


def _columns(nest: Nest, factors: tuple[Expr, Expr], stored: Index | None, target: Target) -> list[Var]:
    """The loops that move one factor and not the other. The last becomes the vector loop."""
    left, right = sorted(factors, key=is_constant)
    own = {
        factor: [var for var in nest.loops if var in factor.free and var not in other.free]
        for factor, other in ((left, right), (right, left))
    }

    def is_contiguous(factor: Expr, var: Var) -> bool:
        return isinstance(factor, Load) and factor.indices[0].stride(var) == 1

    if is_constant(right) and not is_constant(left):
        may_broadcast = own[right] and not is_widened(right) and nest.depth.estimate() <= _SHALLOW
        for var in own[left] if may_broadcast else ():
            is_long = var.extent.estimate() >= target.vector_bytes // 2
            if stored and stored.stride(var) == 1 and is_contiguous(left, var) and is_long:
                return [var]
        return own[right]
    for var in reversed(nest.loops):
        for factor, other in ((left, right), (right, left)):
            rows = product(row.extent for row in own[other]).estimate()
            if var in own[factor] and (is_contiguous(factor, var) or rows >= _FEWEST_ROWS_TO_PACK):
                return [var]
    return []


def _axis_order(place: Load, loops: tuple[Var, ...]) -> tuple[int, ...]:
    """Sort axes by the innermost loop that moves each. One that no loop moves goes first."""
    depth = [max((loops.index(var) for var in index.free), default=-1) for index in place.indices]
    return tuple(sorted(range(len(depth)), key=depth.__getitem__))

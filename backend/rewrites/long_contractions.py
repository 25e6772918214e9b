"""Cuts a long contraction into parts whose operands fit in a core's cache, and adds the parts up after."""

from dataclasses import replace

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.constants import is_constant
from torchkiln.backend.loop_ir.contraction import float_contraction_of
from torchkiln.backend.loop_ir.expr import Accumulator, Rewriter, accumulator, apply, constant, load
from torchkiln.backend.loop_ir.index import Index, Var, product
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, Reduction, Store
from torchkiln.backend.target import Target

_SHORTEST_PART = 512
_MOST_PARTS = 16
# A block of this many rows repays each read of a panel.
_BLOCK_ROWS = 64
_LARGEST_PARTIAL_BYTES = 8 << 20


def split_long_contractions(program: LoopProgram) -> None:
    program.nests = [
        part for nest in program.nests for part in _split(nest, _part_count(nest, program.target))
    ]


def _part_count(nest: Nest, target: Target) -> int:
    contraction, depth, points = float_contraction_of(nest), nest.depth.static, nest.points.estimate()
    if contraction is None or len(nest.reduced) != 1 or not depth or not points or nest.is_constant:
        return 1
    data, weight = contraction.data_and_weight
    if not is_constant(weight) or weight.free <= data.free:
        return 1
    item = BY_MLIR[data.dtype].size
    rows = min(_BLOCK_ROWS, product(var.extent for var in nest.loops if var not in weight.free).estimate())
    for count in range(1, min(_MOST_PARTS, depth // _SHORTEST_PART) + 1):
        if depth % count == 0 and rows * depth // count * item <= target.l2_bytes // 2:
            return count if count * points * item <= _LARGEST_PARTIAL_BYTES else 1
    return 1


def _split(nest: Nest, count: int) -> list[Nest]:
    if count == 1:
        return [nest]
    (reduction,), (whole,) = nest.reductions, nest.reduced
    dtype, part, step = reduction.initial.dtype, Var(count), Var(whole.extent // count)
    partial = Buffer(dtype, (part.extent, *(var.extent for var in nest.loops)))
    where = [var.index for var in nest.loops]
    update = Rewriter({whole: part.index * step.extent + step.index})(reduction.update)
    multiply = Nest(
        (part, *nest.loops),
        (Store(load(partial, part.index, *where), accumulator(dtype)),),
        (step,),
        (Reduction(constant(dtype, 0), update),),
        nodes=nest.nodes,
        keeps_order=True,
    )
    total = reduction.initial
    for number in range(count):
        total = apply("arith.addf", total, load(partial, Index.of(number), *where))
    finish = nest.rewritten(Rewriter(before=lambda expr: total if isinstance(expr, Accumulator) else None))
    return [multiply, replace(finish, reduced=(), reductions=())]

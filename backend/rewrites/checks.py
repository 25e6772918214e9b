"""Tests a check on many elements by a reduction, which gets vectors and threads as any other does."""

from dataclasses import replace

from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.expr import accumulator, apply, compare, constant, load
from torchkiln.backend.loop_ir.index import product
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, Reduction, Store, split_outside_recurrences

_MANY_POINTS = 1024


def screen_checks(program: LoopProgram) -> None:
    """The check itself then runs only to find the first failure."""
    split_outside_recurrences(program, _screened)


def _screened(nest: Nest) -> list[Nest]:
    if not nest.check or product(var.extent for var in nest.check.condition.free).estimate() < _MANY_POINTS:
        return [nest]
    holds, passed = nest.check.condition, load(Buffer("i1", ()))
    reduction = Reduction(constant("i1", 1), apply("arith.andi", accumulator("i1"), holds))
    loops = tuple(var for var in nest.loops if var in holds.free)
    screen = Nest((), (Store(passed, accumulator("i1")),), loops, (reduction,), nodes=nest.nodes)
    return [screen, replace(nest, condition=compare("eq", passed, constant("i1", 0)))]

"""Unrolls a last loop of two steps, such as one over the parts of complex numbers.

The loop outside it can then fill whole vectors, which are interleaved as they are loaded and stored.
"""

from dataclasses import replace

from torchkiln.backend.loop_ir.expr import Rewriter
from torchkiln.backend.loop_ir.index import ONE, ZERO
from torchkiln.backend.loop_ir.program import LoopProgram, Nest


def unroll_pairs(program: LoopProgram) -> None:
    program.nests = list(map(_unrolled, program.nests))


def _unrolled(nest: Nest) -> Nest:
    if not nest.is_elementwise or len(nest.loops) < 2 or nest.loops[-1].extent != 2:
        return nest
    stores = (nest.rewritten(Rewriter({nest.loops[-1]: step})).stores[0] for step in (ZERO, ONE))
    return replace(nest, loops=nest.loops[:-1], stores=tuple(stores))

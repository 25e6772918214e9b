"""A Linalg generic marked `torchkiln.unrolled`, read as a nest that stores several elements at each point.

The attribute lists short axes of the result. Along them the body selects among values that share their work,
as the outputs of an FFT's butterfly do. The result is row-major, and the other loops keep their order.
"""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from torchkiln.backend.loop_ir.expr import Constant, Expr, Rewriter, constant, is_op
from torchkiln.backend.loop_ir.index import Index, Var
from torchkiln.backend.loop_ir.program import Nest

UNROLLED = "torchkiln.unrolled"


def unrolled(nest: Nest, axes: Iterable[int]) -> Nest:
    """`nest` is elementwise. An axis whose size is 1 or dynamic is left as it is."""
    place = nest.stores[0].place
    atoms = [place.indices[axis].atom for axis in axes]
    short = {atom: atom.extent.static for atom in atoms if isinstance(atom, Var) and atom.extent.static}
    points = itertools.product(*(map(Index.of, range(extent)) for extent in short.values()))
    rewriters = (Rewriter(dict(zip(short, point, strict=True)), after=_decided) for point in points)
    stores = tuple(nest.rewritten(rewriter).stores[0] for rewriter in rewriters)
    place.buffer.order = tuple(range(len(place.indices)))
    loops = tuple(var for var in nest.loops if var not in short)
    return replace(nest, loops=loops, stores=stores, keeps_order=True)


def _decided(expr: Expr) -> Expr:
    """Folds a comparison of two constant positions, and a selection by it."""
    known = [arg.value for arg in expr.args if isinstance(arg, Constant)]
    if is_op(expr, "arith.cmpi eq") and len(known) == 2:
        return constant("i1", known[0] == known[1])
    if is_op(expr, "arith.select") and isinstance(expr.args[0], Constant):
        return expr.args[1 if known[0] else 2]
    return expr

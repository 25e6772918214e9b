"""Which values are known before a call, because they depend on the weights alone."""

from collections.abc import Iterable

from torchkiln.backend.loop_ir.expr import Accumulator, Expr, Load, walk
from torchkiln.backend.loop_ir.index import Index, Symbol, Var
from torchkiln.backend.loop_ir.program import Nest


def fixed_among(roots: Iterable[Expr]) -> set[Expr]:
    """The expressions under `roots` that read no input, no dynamic size and no running value."""
    fixed: set[Expr] = set()
    for expr in walk(roots):
        if isinstance(expr, Accumulator) or (isinstance(expr, Load) and not expr.buffer.fixed):
            continue
        atoms = [atom for index in expr.indices for atom in index.atoms()]
        if any(isinstance(a, Symbol) or (isinstance(a, Var) and a.extent.static is None) for a in atoms):
            continue
        if all(child in fixed for child in expr.children):
            fixed.add(expr)
    return fixed


def is_fixed(expr: Expr) -> bool:
    return expr in fixed_among([expr])


def outermost_fixed(roots: Iterable[Expr]) -> list[Expr]:
    """The fixed expressions that something not fixed uses."""
    roots = list(roots)
    fixed = fixed_among(roots)
    used = roots + [child for expr in walk(roots) if expr not in fixed for child in expr.children]
    return [expr for expr in dict.fromkeys(used) if expr in fixed]


def hoistable(nest: Nest) -> list[Expr]:
    """The parts of a nest that can be worked out, and stored in any order, before a call."""
    return [] if nest.is_fixed else outermost_fixed(nest.roots)


def varying_indices(nest: Nest) -> list[Index]:
    """The indices that remain once those parts are gone."""
    fixed = set() if nest.is_fixed else fixed_among(nest.roots)
    exprs = [expr for expr in walk(nest.roots) if expr not in fixed] + [store.place for store in nest.stores]
    return [index for expr in exprs for index in expr.indices]

"""Finds constant expressions: those that depend on weights and literals alone."""

from collections.abc import Iterable

from torchkiln.backend.loop_ir.expr import Accumulator, Expr, Load, walk
from torchkiln.backend.loop_ir.index import Index, Symbol, Var
from torchkiln.backend.loop_ir.program import Nest


def constants_among(roots: Iterable[Expr]) -> set[Expr]:
    """The expressions under `roots` that read no input, no dynamic size and no running value."""
    constants: set[Expr] = set()
    for expr in walk(roots):
        if isinstance(expr, Accumulator) or (isinstance(expr, Load) and not expr.buffer.is_constant):
            continue
        atoms = [atom for index in expr.indices for atom in index.atoms()]
        if any(isinstance(a, Symbol) or (isinstance(a, Var) and a.extent.static is None) for a in atoms):
            continue
        if all(child in constants for child in expr.children):
            constants.add(expr)
    return constants


def is_constant(expr: Expr) -> bool:
    return expr in constants_among([expr])


def outermost_constants(roots: Iterable[Expr]) -> list[Expr]:
    """The largest constant subexpressions."""
    roots = list(roots)
    constants = constants_among(roots)
    used = roots + [child for expr in walk(roots) if expr not in constants for child in expr.children]
    return [expr for expr in dict.fromkeys(used) if expr in constants]


def hoistable(nest: Nest) -> list[Expr]:
    """The expressions of a nest that can be computed, and stored in any order, before a call."""
    return [] if nest.is_constant else outermost_constants(nest.roots)


def varying_indices(nest: Nest) -> list[Index]:
    """The indices of a nest that lie outside its hoistable expressions."""
    constants = set() if nest.is_constant else constants_among(nest.roots)
    exprs = [expr for expr in walk(nest.roots) if expr not in constants] + [
        store.place for store in nest.stores
    ]
    return [index for expr in exprs for index in expr.indices]

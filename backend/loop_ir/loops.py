"""Splitting and merging the loops of a nest."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from torchkiln.backend.loop_ir.constants import hoistable, varying_indices
from torchkiln.backend.loop_ir.expr import Rewriter
from torchkiln.backend.loop_ir.index import Index, Quotient, Var, flatten, product, unflatten
from torchkiln.backend.loop_ir.program import Nest


def with_loops(nest: Nest, values: Mapping[Var, Index], successors: Mapping[Var, Sequence[Var]]) -> Nest:
    """Substitute `values` for loop variables, and replace each one's loop by its `successors`."""

    def updated(loops: tuple[Var, ...]) -> tuple[Var, ...]:
        return tuple(new for old in loops for new in successors.get(old, (old,)))

    return nest.rewritten(Rewriter(values), loops=updated(nest.loops), reduced=updated(nest.reduced))


def split(nest: Nest, var: Var, outer: Index, inner: Index) -> Nest:
    parts = Var(outer), Var(inner)
    return with_loops(nest, {var: flatten([part.index for part in parts], (outer, inner))}, {var: parts})


def merge(nest: Nest, loops: Sequence[Var]) -> Nest:
    extents = [var.extent for var in loops]
    merged = Var(product(extents))
    successors: dict[Var, Sequence[Var]] = dict.fromkeys(loops, ())
    values = dict(zip(loops, unflatten(merged.index, extents), strict=True))
    return with_loops(nest, values, successors | {loops[0]: (merged,)})


def merge_contiguous(nest: Nest) -> Nest:
    """Merge neighbouring loops that every access steps through as one."""
    indices, hoisted = varying_indices(nest), hoistable(nest)

    def continues(outer: Var, inner: Var) -> bool:
        strides = [(index.stride(outer), index.stride(inner)) for index in indices]
        if not all(a is not None and b is not None and a == b * inner.extent for a, b in strides):
            return False
        return all((outer in expr.free) == (inner in expr.free) for expr in hoisted)

    runs: list[list[Var]] = []
    for loops in (nest.loops, nest.reduced):
        for position, var in enumerate(loops):
            if position and continues(loops[position - 1], var):
                runs[-1].append(var)
            else:
                runs.append([var])
    for run in runs:
        if len(run) > 1:
            nest = merge(nest, run)
    return nest


def split_divisions(nest: Nest, indices: Callable[[Nest], Iterable[Index]]) -> Nest:
    """Split loops for as long as that takes a division out of `indices`."""
    while found := _dividing_split(indices(nest), {*nest.loops, *nest.reduced}):
        nest = split(nest, *found)
    return nest


def _dividing_split(indices: Iterable[Index], loops: set[Var]) -> tuple[Var, Index, Index] | None:
    for atom in (atom for index in indices for atom in index.atoms() if isinstance(atom, Quotient)):
        numerator, divisor = atom.operands
        if divisor.free:
            continue
        for var in sorted(numerator.free & loops, key=lambda var: var.serial):
            stride = numerator.stride(var)
            inner = None if stride is None else divisor.exact_div(stride)
            outer = None if inner is None else var.extent.exact_div(inner)
            if (
                inner
                and outer
                and inner != 1
                and outer != 1
                and inner.is_nonnegative()
                and outer.is_nonnegative()
            ):
                return var, outer, inner
    return None


def digits(address: Index, loops: Iterable[Var], span: Index) -> list[tuple[Var, Index]]:
    """The loops, with their strides, that are the leading mixed-radix digits of an address below `span`."""
    strides = {var: address.stride(var) for var in loops}
    found = []
    while leading := next(
        ((v, s) for v, s in strides.items() if s is not None and s * v.extent == span), None
    ):
        found.append(leading)
        span = leading[1]
        del strides[leading[0]]
    return found

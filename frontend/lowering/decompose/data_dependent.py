"""Steps for sizes and positions that are known only once the program runs.

PyTorch names each such number by a symbol, but may later replace it: after `x[mask] + torch.ones(3)` the
selection is said to have 3 rows. So what an operation really gives is always `equated` with what the graph
declares, which defines a symbol that is new and checks anything else.
"""

from collections.abc import Callable
from typing import Any

import sympy
import torch

from torchkiln._torch.ops import OpOverload, op_name
from torchkiln.frontend.lowering.steps.graph import Size, Step, Value, free_symbols, plain
from torchkiln.frontend.lowering.steps.operators import EQUATE, REQUIRE, WRITE_ROW, make_step, reduced_axes
from torchkiln.frontend.lowering.steps.sizes import floor_divide, from_end, larger, slice_start
from torchkiln.frontend.program.symbols import from_data

aten = torch.ops.aten


def has_data_symbols(tree: Any) -> bool:
    return any(map(from_data, free_symbols(tree)))


def equated(declared: Size, actual: Size | Value) -> Step:
    """A step that equates `declared` with `actual`, which is a number or a tensor of one element."""
    return make_step(EQUATE, declared, actual)


def required(condition: Any, message: str, first: Size = 0, second: Size = 0) -> Step:
    return make_step(REQUIRE, plain(condition), message, first, second)


def resized(found: Value, declared: Value) -> list[Step]:
    """Steps that give `found` the sizes of `declared`, which have other symbols."""
    pairs = zip(declared.shape, found.shape, strict=True)
    sizes = [equated(wanted, size) for wanted, size in pairs if wanted != size]
    return [*sizes, make_step(aten.alias.default, found, results=[declared])]


def _slice(step: Step) -> list[Step]:
    x, axis, start, end, stride = step.args.values()
    size = x.shape[axis]
    unbounded = end is None or (isinstance(end, int) and end >= 2**62)
    span = larger((size if unbounded else slice_start(end, size)) - slice_start(start, size), 0)
    return [equated(step.results[0].shape[axis], floor_divide(span + stride - 1, stride)), step]


def _in_range(position: Size, size: Size) -> Step:
    inside = sympy.And(sympy.Le(-size, position), sympy.Lt(position, size))
    return required(inside, "index {0} is out of range for size {1}", position, size)


def _select(step: Step) -> list[Step]:
    x, axis, position = step.args.values()
    axis %= x.rank
    row = Value((*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.dtype)
    return [
        _in_range(position, x.shape[axis]),
        make_step(aten.slice.Tensor, x, axis, position, None, results=[row]),
        make_step(aten.squeeze.dim, row, axis, results=step.results),
    ]


def _select_scatter(step: Step) -> list[Step]:
    x, row, axis, position = step.args.values()
    size = x.shape[axis]
    write = make_step(WRITE_ROW, x, row, axis % x.rank, from_end(position, size), results=step.results)
    return [_in_range(position, size), write]


def _squeeze(step: Step) -> list[Step]:
    """Checks that no kept axis has a data-dependent size of 1, which eager would drop."""
    x, *chosen = step.args.values()
    axes = range(x.rank) if not chosen else [chosen[0]] if isinstance(chosen[0], int) else chosen[0]
    message = "squeeze would drop an axis whose size depends on the data; name the axes to drop"
    sizes = [x.shape[axis] for axis in axes if x.rank and has_data_symbols(x.shape[axis])]
    kept = [size for size in sizes if size in step.results[0].shape]
    return [required(sympy.Ne(size, 1), message) for size in kept]


def _not_empty(step: Step) -> list[Step]:
    x, *rest = step.args.values()
    message = f"{op_name(step.op)} needs at least one element, but an axis has size {{0}}"
    sizes = [x.shape[axis] for axis in reduced_axes(x, rest[0] if rest else None)]
    return [required(sympy.Gt(size, 0), message, size) for size in sizes if not isinstance(size, int)]


_EXPANSIONS: dict[OpOverload, Callable[[Step], list[Step]]] = {
    **dict.fromkeys((aten.slice.Tensor, aten.slice_copy.Tensor), _slice),
    **dict.fromkeys((aten.select.int, aten.select_copy.int), _select),
    aten.select_scatter.default: _select_scatter,
}
_PRECONDITIONS: dict[OpOverload, Callable[[Step], list[Step]]] = {
    aten.aminmax.default: _not_empty,
    **dict.fromkeys((aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims), _squeeze),
    **dict.fromkeys(
        (aten.amax.default, aten.amin.default, aten.argmax.default, aten.argmin.default), _not_empty
    ),
    **dict.fromkeys((aten.max.default, aten.min.default, aten.max.dim, aten.min.dim), _not_empty),
}


def expansion(step: Step) -> list[Step] | None:
    """Steps with rules, for an operation that needs more than usual if its numbers come from data."""
    expand = _EXPANSIONS.get(step.op)
    return expand(step) if expand and has_data_symbols([step.args, step.results]) else None


def preconditions(step: Step) -> list[Step]:
    """Checks for the sizes at which one of the model's own operations would do something else in eager."""
    checks = _PRECONDITIONS.get(step.op)
    return checks(step) if checks else []

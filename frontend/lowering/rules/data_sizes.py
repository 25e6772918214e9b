"""The primitives behind every size, position and condition that is read from a tensor."""

import math
import operator
from collections.abc import Callable
from typing import Any

import sympy
import torch

from torchkiln.frontend.lowering.builder.routine import Routine
from torchkiln.frontend.lowering.builder.scalars import Scalar, check
from torchkiln.frontend.lowering.builder.tensors import Builder, Tensor, replaced, unflattened
from torchkiln.frontend.lowering.rules.scans import running
from torchkiln.frontend.lowering.steps.errors import Unsupported
from torchkiln.frontend.lowering.steps.graph import Size, Value, free_symbols
from torchkiln.frontend.lowering.steps.operators import EQUATE, REQUIRE, WRITE_ROW
from torchkiln.frontend.lowering.steps.sizes import floor_divide, number_type, same_size
from torchkiln.frontend.program.symbols import defined_by

aten = torch.ops.aten

_BLOCK = 4096


def number_of(b: Builder, given: Any, dtype: torch.dtype) -> Scalar:
    """A number, or the one element of a tensor."""
    return b.load(given, [0] * given.rank).to(dtype) if isinstance(given, Tensor) else b.scalar(given, dtype)


def equate(b: Builder, declared: Size, actual: Any) -> None:
    """Gives the new symbol in `declared` its value. If none is new, stops the call unless the two agree."""
    dtype, unknown = number_type(declared), free_symbols(declared) - b.symbols.keys()
    if dtype == torch.int64 and not isinstance(actual, Tensor | Scalar) and same_size(declared, actual):
        return
    number = number_of(b, actual, dtype)
    if unknown and (symbol := defined_by(declared)) is not None:
        b.symbols[symbol] = number.value if number.is_float else b.index(number)
        return
    if unknown:
        symbol, total = unknown.pop(), sympy.Dummy(integer=True)
        if unknown or dtype != torch.int64 or not sympy.diff(declared, symbol).is_Integer:
            raise Unsupported(f"its size, {declared}, depends on numbers that are read only later")
        b.symbols[total] = b.index(number)
        b.symbols[symbol] = b.index(floor_divide(total - declared.subs(symbol, 0), declared.coeff(symbol)))
    if not number.is_float:
        wanted = b.scalar(declared, dtype)
        check(number.eq(wanted), "the data gives a size or number of {0} where {1} is needed", number, wanted)


def _equate(b: Builder, out: None, declared: Size, actual: Any) -> tuple[()]:
    equate(b, declared, actual)
    return ()


def _require(b: Builder, out: None, condition: Any, message: str, first: Size, second: Size) -> tuple[()]:
    if condition is not True:
        check(number_of(b, condition, torch.bool), message, b.scalar(first), b.scalar(second))
    return ()


def _nonzero(b: Builder, out: Value, x: Tensor, size: Size, fill_value: int) -> Tensor:
    """Counts the elements in each block, and then lists each block's after those of the blocks before it."""
    if out.empty or x.empty:
        return b.full(out.shape, out.dtype, fill_value)
    flat = b.reshape(b.cast(x, torch.bool), [math.prod(x.shape)])
    blocks = floor_divide(flat.shape[0] + _BLOCK - 1, _BLOCK)

    def span(block: Scalar) -> tuple[Scalar, Scalar]:
        return block * _BLOCK, ((block + 1) * _BLOCK).minimum(b.scalar(flat.shape[0]))

    r = Routine(b)
    counts = r.result([blocks], torch.int32)
    with r.tasks(blocks, cycles=1) as block:
        count = r.variable(0, torch.int32)
        with r.for_(*span(block)) as position:
            count.set(count + b.load(flat, [position]).to(torch.int32))
        counts[block] = count
    r, ends = Routine(b), running(b, counts.tensor, 0, torch.int64, operator.add)
    rows, found = r.array(b.full(out.shape, out.dtype, fill_value)), r.scratch([_BLOCK], torch.int64)
    with r.tasks(blocks, cycles=2) as block:
        count = r.variable(0)
        with r.for_(*span(block)) as position:
            found[count] = position
            count.set(count + b.load(flat, [position]).to(torch.int64))
        first = b.load(ends, [block]) - count
        with r.for_(0, count.minimum(b.scalar(size) - first)) as number:
            for axis, position in enumerate(unflattened(b, found[number], x.shape)):
                rows[first + number, axis] = position
    return rows.tensor


def _write_row(b: Builder, out: Value, x: Tensor, row: Tensor, axis: int, position: Size) -> Tensor:
    """Writes one row by `insert_slice`, which a loop can do in place."""
    if x.empty:
        return x
    shape = replaced(x.shape, axis, 1)
    return b.insert(x, replaced([0] * x.rank, axis, position), shape, b.reshape(b.cast(row, x.dtype), shape))


RULES: dict[Any, Callable[..., Any]] = {
    EQUATE: _equate,
    REQUIRE: _require,
    WRITE_ROW: _write_row,
    aten.nonzero_static.default: _nonzero,
}

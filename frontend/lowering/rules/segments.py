"""Reductions over runs of rows, where a tensor gives each run's start and end."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar, check, where
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor, replaced
from torchkiln.frontend.lowering.steps.dtypes import highest, lowest, widened
from torchkiln.frontend.lowering.steps.errors import Unsupported
from torchkiln.frontend.lowering.steps.graph import Value

aten = torch.ops.aten

_COMBINE: dict[str, Callable[[Scalar, Scalar], Scalar]] = {
    **dict.fromkeys(("sum", "mean"), operator.add),
    **dict.fromkeys(("max", "amax"), Scalar.maximum),
    **dict.fromkeys(("min", "amin"), Scalar.minimum),
    "prod": operator.mul,
}


def _segment_reduce(
    b: Builder, out: Value, x: Tensor, reduce: str, offsets: Tensor | None, axis: int, initial: Any, **_: Any
) -> Tensor:
    if offsets is None or offsets.rank != axis % x.rank + 1:
        raise Unsupported("it needs offsets along the axis that it reduces")
    axis, wide, combine = axis % x.rank, widened(x.dtype), _COMBINE[reduce]

    def bound(index: Index, side: int) -> Scalar:
        return b.load(offsets, replaced(index, axis, index[axis] + side)).to(torch.int64)

    def checked_length(index: Index) -> Scalar:
        start, end, size = bound(index, 0), bound(index, 1), b.scalar(x.shape[axis])
        for offset in (start, end):
            check((offset >= 0) & (offset <= size), "offset {0} is out of range for size {1}", offset, size)
        check(start <= end, "offsets must rise, but {0} comes before {1}", start, end)
        return where((start >= 0) & (start <= end) & (end <= size), end - start, 0)

    lengths = b.tabulate(out.shape[: axis + 1], torch.int64, checked_length)
    neutral = {"max": lowest(wide), "min": highest(wide), "prod": 1}.get(reduce.removeprefix("a"), 0)

    def element(index: Index) -> Scalar:
        start, length = bound(index[: axis + 1], 0), b.load(lengths, index[: axis + 1])

        def add(step: Index, running: Scalar) -> list[Scalar]:
            return [combine(running, b.load(x, replaced(index, axis, start + step[0])).to(wide))]

        total: Scalar = b.loop([length], [b.scalar(neutral if initial is None else initial, wide)], add)[0]
        if reduce != "mean":
            return total
        return total / (length if initial is None else length.maximum(1)).to(wide)

    return b.tabulate(out.shape, out.dtype, element)


RULES: dict[Any, Callable[..., Any]] = {aten.segment_reduce: _segment_reduce}

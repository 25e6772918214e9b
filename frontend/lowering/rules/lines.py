"""A tensor as lines along one axis, for sorts, selections and scans."""

import math
from typing import Any

from torchkiln.frontend.lowering.builder.scalars import Scalar
from torchkiln.frontend.lowering.builder.tensors import Builder, Tensor


def around_axis(b: Builder, x: Tensor, axis: int) -> Tensor:
    """The tensor with three axes: all those before `axis`, itself, and all those after it."""
    shape = x.shape or (1,)
    axis %= len(shape)
    return b.reshape(x, [math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])])


def line_count(lines: Tensor) -> Any:
    return lines.shape[0] * lines.shape[2]


def line_at(b: Builder, lines: Tensor, number: Scalar) -> tuple[Scalar, Scalar]:
    """A line's index along the first axis and the last."""
    return number / b.scalar(lines.shape[2]), number % b.scalar(lines.shape[2])

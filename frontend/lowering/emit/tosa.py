"""The steps that go through torch-mlir to TOSA.

This is an allow-list. torch-mlir converts many more operations, but changes their meaning: it loses infinity
in `relu`, `amax` and max pooling, divides by multiplying with a reciprocal, compares float32 in float64,
treats uint8 as signed and cuts indices to 32 bits. An entry gives the step to convert, or None for the direct
route.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from torchkiln._torch.ops import OpOverload
from torchkiln.frontend.lowering.steps.graph import Step, Value, leaves
from torchkiln.frontend.lowering.steps.operators import RESHAPES, find, make_step, reduced_axes
from torchkiln.frontend.lowering.steps.sizes import slice_start

aten = torch.ops.aten

_MAX_RANK = 6
_MAX_ELEMENTS = 2**31 - 1
_FLOAT32 = torch.finfo(torch.float32)


def tosa_form(step: Step) -> Step | None:
    """The step as torch-mlir should see it, if its TOSA conversion keeps PyTorch's meaning."""
    values = [*step.operands, *step.results]
    if not all(value.static and value.rank <= _MAX_RANK for value in values):
        return None
    if not all(0 < math.prod(value.shape) <= _MAX_ELEMENTS for value in values):
        return None
    if not all(isinstance(leaf, Value | int | float | None) for leaf in leaves(list(step.args.values()))):
        return None
    dtypes = {value.dtype for value in values}
    if (entry := find(_DATA_MOVEMENT, step.op)) and len(dtypes) == 1 and torch.uint8 not in dtypes:
        return entry(step)
    if (entry := find(_FLOAT32_ARITHMETIC, step.op)) and dtypes == {torch.float32}:
        return entry(step)
    return None


def _as(op: OpOverload, step: Step, *args: Any) -> Step:
    return make_step(op, *args, results=step.results)


def _unchanged(step: Step) -> Step:
    return step


def _reshape(step: Step) -> Step | None:
    source, (result,) = step.operands[0], step.results
    if source.shape == result.shape or not source.shape or not result.shape:
        return None
    return _as(aten.view.default, step, source, list(result.shape))


def _permute(step: Step) -> Step | None:
    source, axes = step.args.values()
    axes = [axis % source.rank for axis in axes]
    return None if axes == sorted(axes) else _as(aten.permute.default, step, source, axes)


def _slice(step: Step) -> Step | None:
    source, axis, start, _, stride = step.args.values()
    (result,) = step.results
    if stride != 1 or source.shape == result.shape:
        return None
    start = slice_start(start, source.shape[axis])
    return _as(aten.slice.Tensor, step, source, axis % source.rank, start, start + result.shape[axis], 1)


def _concatenate(step: Step) -> Step | None:
    tensors, axis = step.args.values()
    return _as(aten.cat.default, step, tensors, axis % tensors[0].rank) if len(tensors) > 1 else None


def _binary(op: OpOverload) -> Callable[[Step], Step | None]:
    def entry(step: Step) -> Step | None:
        first, second, *alpha = step.args.values()
        if alpha not in ([], [1]) or not isinstance(first, Value):
            return None
        # TOSA folds `x * 0` to 0 and `x + 0` to x, which NaN and -0.0 do not allow.
        if not isinstance(second, Value) and not _FLOAT32.tiny <= abs(second) <= _FLOAT32.max:
            return None
        return _as(op, step, first, second)

    return entry


def _relu(step: Step) -> Step:
    return _as(aten.maximum.default, step, step.operands[0], 0.0)


def _clamp(step: Step) -> Step | None:
    source, low, high = step.args.values()
    if not all(isinstance(bound, int | float) and abs(bound) <= _FLOAT32.max for bound in (low, high)):
        return None
    return _as(aten.clamp.default, step, source, float(low), float(high)) if low < high else None


def _sum(step: Step) -> Step | None:
    source, axes, keep, _ = step.args.values()
    axes = reduced_axes(source, axes)
    # One TOSA operation reduces one axis, so several would each store a partial result.
    if len(axes) != 1:
        return None
    return _as(aten.sum.dim_IntList, step, source, axes, keep)


def _matmul(step: Step) -> Step | None:
    left, right = step.args.values()
    # A batch that is broadcast would be copied.
    if left.rank < 2 or right.rank < 2 or (right.rank > 2 and left.shape[:-2] != right.shape[:-2]):
        return None
    return _as(aten.matmul.default, step, left, right)


def _convolution(step: Step) -> Step | None:
    source, weight, groups = step.args["input"], step.args["weight"], step.args["groups"]
    # Other groupings would become one convolution for each group.
    depthwise = groups == source.shape[1] == weight.shape[0]
    return step if source.rank in (3, 4) and (groups == 1 or depthwise) else None


_DATA_MOVEMENT: dict[Any, Callable[[Step], Step | None]] = {
    **dict.fromkeys(RESHAPES, _reshape),
    aten.permute: _permute,
    aten.slice.Tensor: _slice,
    aten.cat.default: _concatenate,
}
_FLOAT32_ARITHMETIC: dict[Any, Callable[[Step], Step | None]] = {
    **dict.fromkeys(
        (aten.abs, aten.erf, aten.exp, aten.reciprocal, aten.rsqrt, aten.sigmoid, aten.tanh), _unchanged
    ),
    aten.add: _binary(aten.add.Tensor),
    aten.sub: _binary(aten.sub.Tensor),
    aten.mul: _binary(aten.mul.Tensor),
    aten.maximum: _binary(aten.maximum.default),
    aten.minimum: _binary(aten.minimum.default),
    aten.relu: _relu,
    aten.clamp: _clamp,
    aten.sum.dim_IntList: _sum,
    **dict.fromkeys((aten.matmul, aten.mm.default, aten.bmm.default), _matmul),
    aten.convolution: _convolution,
}

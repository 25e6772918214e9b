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
from torchkiln.frontend.lowering.steps.graph import Step, Value, free_symbols, leaves
from torchkiln.frontend.lowering.steps.operators import RESHAPES, find, make_step, reduced_axes
from torchkiln.frontend.lowering.steps.sizes import slice_start
from torchkiln.frontend.program.symbols import from_data

aten = torch.ops.aten

_MAX_RANK = 6
_MAX_ELEMENTS = 2**31 - 1
_FLOAT32 = torch.finfo(torch.float32)
_UNARY = (aten.abs, aten.erf, aten.exp, aten.reciprocal, aten.rsqrt, aten.sigmoid, aten.tanh)


def tosa_form(step: Step) -> Step | None:
    """The step as torch-mlir should see it, if its TOSA conversion keeps PyTorch's meaning."""
    values = [*step.operands, *step.results]
    if not all(map(_fits, values)):
        return None
    if not all(isinstance(leaf, Value | int | float | None) for leaf in leaves(list(step.args.values()))):
        return None
    form = _listed_form(step, {value.dtype for value in values})
    if form is None or all(value.static for value in values):
        return form
    return form if (allows := find(_WITH_DYNAMIC_SIZES, form.op)) and allows(form) else None


def _listed_form(step: Step, dtypes: set[torch.dtype]) -> Step | None:
    if (entry := find(_DATA_MOVEMENT, step.op)) and len(dtypes) == 1 and torch.uint8 not in dtypes:
        return entry(step)
    if (entry := find(_FLOAT32_ARITHMETIC, step.op)) and dtypes == {torch.float32}:
        return entry(step)
    return None


def _fits(value: Value) -> bool:
    fixed = math.prod(size for size in value.shape if isinstance(size, int))
    return (
        value.rank <= _MAX_RANK
        and 0 < fixed <= _MAX_ELEMENTS
        and not any(map(from_data, free_symbols(value)))
    )


def _dynamic_axes(value: Value) -> list[int]:
    return [axis for axis, size in enumerate(value.shape) if not isinstance(size, int)]


def _can_be_reshaped(value: Value) -> bool:
    """TOSA infers at most one size."""
    return len(_dynamic_axes(value)) <= 1


def _broadcasts_statically(step: Step) -> bool:
    """Whether each axis has the result's size or a fixed 1. TOSA would also repeat a dynamic size of 1."""
    (result,) = step.results
    return all(
        (operand.rank == result.rank or _can_be_reshaped(operand))
        and all(
            size in (1, whole) for size, whole in zip(operand.shape[::-1], result.shape[::-1], strict=False)
        )
        for operand in step.operands
    )


def _only_batch_varies(step: Step) -> bool:
    source, *weights = step.operands
    return source.rank == 4 and _dynamic_axes(source) == [0] and all(weight.static for weight in weights)


def _only_rows_vary(step: Step) -> bool:
    left, right = step.operands
    return right.static and right.rank == 2 and _can_be_reshaped(left) and isinstance(left.shape[-1], int)


def _as(op: OpOverload, step: Step, *args: Any) -> Step:
    return make_step(op, *args, results=step.results)


def _unchanged(step: Step) -> Step:
    return step


def _reshape(step: Step) -> Step | None:
    source, (result,) = step.operands[0], step.results
    if source.shape == result.shape or not source.shape or not result.shape:
        return None
    return _as(
        aten.view.default, step, source, [size if isinstance(size, int) else -1 for size in result.shape]
    )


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
    **dict.fromkeys(_UNARY, _unchanged),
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
# By the operation that torch-mlir is given.
_WITH_DYNAMIC_SIZES: dict[Any, Callable[[Step], bool]] = {
    **dict.fromkeys((*_UNARY, aten.clamp, aten.permute), lambda step: True),
    **dict.fromkeys((aten.add, aten.sub, aten.mul, aten.maximum, aten.minimum), _broadcasts_statically),
    aten.sum: lambda step: step.args["keepdim"] or _can_be_reshaped(*step.results),
    aten.view: lambda step: len(_dynamic_axes(*step.operands)) == len(_dynamic_axes(*step.results)) == 1,
    aten.matmul: _only_rows_vary,
    aten.convolution: _only_batch_varies,
}

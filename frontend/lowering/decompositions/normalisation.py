"""Means, variances, softmax and the normalisation layers."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.lowering.decompositions.precision import in_float32
from torchkiln.frontend.lowering.steps.dtypes import widened

aten, prims = torch.ops.aten, torch.ops.prims


def _count(x: Tensor, axes: list[int] | None) -> Any:
    return math.prod(x.shape[axis] for axis in axes) if axes and x.dim() else x.numel()


def _mean(
    x: Tensor, axes: list[int] | None = None, keep: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    dtype = dtype or x.dtype
    wide = x if x.dtype == widened(dtype) else x.to(widened(dtype))
    mean: Tensor = wide.sum(axes, keep) / _count(x, axes)
    return mean if mean.dtype == dtype else mean.to(dtype)


@in_float32
def _variance_and_mean(
    x: Tensor, axes: list[int] | None, correction: float | None, keepdim: bool = False
) -> tuple[Tensor, Tensor]:
    mean = x.mean(axes, True)
    centred = x - mean
    freedom = _count(x, axes) - (1 if correction is None else correction)
    # Not `sym_max`, which takes a dynamic size to be positive.
    freedom = max(freedom, 0) if isinstance(freedom, int | float) else x.new_full((), freedom).clamp(min=0)
    variance = (centred * centred).sum(axes, keepdim) / freedom
    return variance, mean.reshape(variance.shape)


def _deviation_and_mean(x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    variance, mean = _variance_and_mean(x, *args, **kwargs)
    return variance.sqrt(), mean


def _average(x: Tensor, axes: list[int]) -> Tensor:
    count = _count(x, axes)
    total = x.sum(axes, True)
    return total * (1 / count) if isinstance(count, int) and count else total / count


def _standardise(x: Tensor, axes: list[int], epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """The standardised tensor, its mean, and the reciprocal of its deviation."""
    mean = _average(x, axes)
    centred = x - mean
    scale = (_average(centred * centred, axes) + epsilon).rsqrt()
    return centred * scale, mean, scale


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Tensor, vector: Tensor | None) -> Any:
    return None if vector is None else vector.reshape([-1] + [1] * (x.dim() - 2))


@in_float32
def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, epsilon: float, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    normal, mean, scale = _standardise(x, list(range(-len(shape), 0)), epsilon)
    return _affine(normal, weight, bias), mean, scale


@in_float32
def _rms_norm(x: Tensor, shape: list[int], weight: Tensor | None, epsilon: float | None) -> Tensor:
    epsilon = torch.finfo(x.dtype).eps if epsilon is None else epsilon
    return _affine(x * (_average(x * x, list(range(-len(shape), 0))) + epsilon).rsqrt(), weight, None)


@in_float32
def _group_norm(
    x: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, epsilon: float, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Group norm from per-channel statistics, so that no pass over `x` depends on the groups."""
    x, flat = (x.unsqueeze(-1), True) if x.dim() == 2 else (x, False)
    places, sizes = list(range(2, x.dim())), (groups, x.shape[1] // groups)
    centre = x.mean(places, True)
    spread = (x - centre).square().mean(places, True)
    centres, spreads = centre.unflatten(1, sizes), spread.unflatten(1, sizes)
    mean = centres.mean(2, True)
    scale = ((spreads + (centres - mean).square()).mean(2, True) + epsilon).rsqrt()
    gain = _affine(scale.expand(centres.shape).flatten(1, 2), _by_channel(x, weight), None)
    shift = _affine(-mean.expand(centres.shape).flatten(1, 2), gain, _by_channel(x, bias))
    result = x * gain + shift
    return result.squeeze(-1) if flat else result, mean.flatten(1), scale.flatten(1)


@in_float32
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    _: float,
    epsilon: float,
    *__: Any,
) -> Any:
    if mean is None or variance is None:
        normal = _standardise(x, [0, *range(2, x.dim())], epsilon)[0]
        return _affine(normal, _by_channel(x, weight), _by_channel(x, bias))
    if training:
        return NotImplemented
    # One multiply and one add on the activations; the rest depends on weights alone.
    scale = _affine((variance + epsilon).rsqrt(), weight, None)
    shift = mean * scale * -1 if bias is None else bias - mean * scale
    return x * _by_channel(x, scale) + _by_channel(x, shift)


@in_float32
def _weight_norm(v: Tensor, g: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """PyTorch's decomposition takes one norm of a whole vector, where eager takes each element's."""
    others = [n for n in range(v.dim()) if n != axis % v.dim()]
    norm = ((v * v).sum(others, True) if others else v * v).sqrt()
    return v * (g / norm), norm


def _evaluation_batch_norm(x: Tensor, *args: Any) -> Any:
    *parameters, momentum, epsilon = args
    return _batch_norm(x, *parameters, False, momentum, epsilon), x.new_empty(0), x.new_empty(0)


@in_float32
def _instance_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Any,
    variance: Any,
    own_statistics: bool,
    *rest: Any,
) -> Any:
    if not own_statistics:
        return _batch_norm(x, weight, bias, mean, variance, False, *rest)
    if mean is not None:
        return NotImplemented
    normal = _standardise(x, list(range(2, x.dim())), rest[1])[0]
    return _affine(normal, _by_channel(x, weight), _by_channel(x, bias))


@in_float32
def _softmax(x: Tensor, axis: int) -> Tensor:
    powers = (x - x.amax(axis, True)).exp()
    return powers * powers.sum(axis, True).reciprocal()


def softmax_parts(x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Softmax as two factors. A row of only -inf gives zeros; the clamps change no other row."""
    limits = torch.finfo(x.dtype)
    powers = (x - x.amax(axis, True).clamp(min=limits.min)).exp()
    return powers, powers.sum(axis, True).clamp(min=limits.tiny).reciprocal()


@in_float32
def _safe_softmax(x: Tensor, axis: int) -> Tensor:
    return torch.mul(*softmax_parts(x, axis))


@in_float32
def _log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - x.amax(axis, True)
    return shifted - shifted.exp().sum(axis, True).log()


def _along_axis(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    """Wraps a softmax, whose third argument is a dtype to cast to, or `half_to_float`."""

    def decomposition(x: Tensor, axis: int, dtype: torch.dtype | bool | None) -> Tensor:
        if dtype:
            x = x.to(torch.float32 if dtype is True else dtype)
        return x if isinstance(x.numel(), int) and x.numel() == 0 else function(x, axis)

    return decomposition


def _first(decomposition: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: decomposition(*args, **kwargs)[0]


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.mean.default, aten.mean.dim), _mean),
    aten.var_mean.correction: _variance_and_mean,
    aten.std_mean.correction: _deviation_and_mean,
    aten.var.correction: _first(_variance_and_mean),
    aten.std.correction: _first(_deviation_and_mean),
    prims.var: lambda x, axes, correction, **_: _variance_and_mean(x, axes, correction)[0],
    aten.layer_norm: _first(_layer_norm),
    aten.native_layer_norm: _layer_norm,
    aten.rms_norm: _rms_norm,
    aten.group_norm: _first(_group_norm),
    aten.native_group_norm: lambda x, weight, bias, *rest: _group_norm(x, rest[3], weight, bias, rest[4]),
    aten.batch_norm: _batch_norm,
    aten._native_batch_norm_legit_no_training: _evaluation_batch_norm,
    aten._weight_norm_interface: _weight_norm,
    aten.instance_norm: _instance_norm,
    **dict.fromkeys((aten.softmax.int, aten._softmax), _along_axis(_softmax)),
    **dict.fromkeys((aten.log_softmax.int, aten._log_softmax), _along_axis(_log_softmax)),
    aten._safe_softmax: _along_axis(_safe_softmax),
}

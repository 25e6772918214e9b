"""The backward operations of Core ATen that PyTorch does not decompose, in terms of forward ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.lowering.decompositions.precision import in_float32
from torchkiln.frontend.lowering.steps.operators import per_axis

aten = torch.ops.aten


def _fitted(x: Tensor, lengths: Sequence[Any], starts: Sequence[int]) -> Tensor:
    """The window at `starts` on the last axes, with zeros beyond `x`."""
    axes = zip(lengths, starts, x.shape[-len(lengths) :], strict=True)
    amounts = [side for length, start, has in reversed(list(axes)) for side in (-start, start + length - has)]
    return torch.constant_pad_nd(x, amounts)


@in_float32
def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *args: Any) -> list[Tensor]:
    count = weight.dim() - 2
    stride, padding, dilation = (per_axis(numbers, count) for numbers in args[:3])
    transposed, _, groups, wanted = args[3:]
    none = [0] * count

    def of_input() -> Tensor:
        if transposed:
            whole = torch.convolution(gradient, weight, None, stride, padding, dilation, False, none, groups)
            return _fitted(whole, x.shape[2:], none)
        whole = torch.convolution(gradient, weight, None, stride, none, dilation, True, none, groups)
        return _fitted(whole, x.shape[2:], padding)

    def of_weight() -> Tensor:
        """A convolution that sums over the batch, with stride and dilation exchanged."""
        image, kernel = (gradient, x) if transposed else (x, gradient)
        image, kernel = image.unflatten(1, (groups, -1)).transpose(0, 2).flatten(1, 2), kernel.transpose(0, 1)
        whole = torch.convolution(image, kernel, None, dilation, padding, stride, False, none, groups)
        return _fitted(whole.transpose(0, 1), weight.shape[2:], none)

    def of_bias() -> Tensor:
        return gradient.sum([0, *range(2, gradient.dim())])

    parts = of_input, of_weight, of_bias
    return [part() for part, is_wanted in zip(parts, wanted, strict=True) if is_wanted]


def _average_pool_backward(count: int) -> Callable[..., Tensor]:
    pool = getattr(aten, f"avg_pool{count}d")

    @in_float32
    def decomposition(
        gradient: Tensor, x: Tensor, size: Any, stride: Any, padding: Any, *rest: Any
    ) -> Tensor:
        size, stride, padding = (per_axis(numbers, count) for numbers in (size, stride or size, padding))
        ones, none = x.new_ones(1, *x.shape[-count:]), [0] * count
        shares = pool(ones, size, stride, padding, *rest) / pool(ones, size, stride, padding, *rest[:2], 1)
        images = (gradient * shares).reshape(-1, 1, *gradient.shape[-count:])
        spread = torch.convolution(
            images, x.new_ones(1, 1, *size), None, stride, none, [1] * count, True, none, 1
        )
        return _fitted(spread, x.shape[-count:], padding).reshape(x.shape)

    return decomposition


def _adaptive_average_backward(count: int) -> Callable[..., Tensor]:
    """The gradient of adaptive pooling, as adaptive pooling back to the input's size."""

    def areas(lengths: Sequence[Any], parts: Sequence[Any]) -> Tensor:
        area = torch.ones(())
        for length, part in zip(lengths, parts, strict=True):
            i = torch.arange(part)
            area = area[..., None] * (((i + 1) * length + part - 1) // part - i * length // part)
        return area

    @in_float32
    def decomposition(gradient: Tensor, x: Tensor) -> Tensor:
        inputs, outputs = x.shape[-count:], gradient.shape[-count:]
        means: Tensor = getattr(aten, f"_adaptive_avg_pool{count}d")(
            gradient / areas(inputs, outputs), inputs
        )
        return means * areas(outputs, inputs)

    return decomposition


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.convolution_backward: _convolution_backward,
    **{getattr(aten, f"avg_pool{n}d_backward"): _average_pool_backward(n) for n in (2, 3)},
    **{getattr(aten, f"_adaptive_avg_pool{n}d_backward"): _adaptive_average_backward(n) for n in (2, 3)},
}

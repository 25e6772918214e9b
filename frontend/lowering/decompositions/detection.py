"""torchvision's `nms`, `roi_align` and `deform_conv2d`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.lowering.decompositions.precision import in_float32
from torchkiln.frontend.lowering.steps.detection import POOL_REGIONS, SURVIVORS
from torchkiln.frontend.program.vision import DEFORM_CONV2D, NMS, ROI_ALIGN


def _nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    order = scores.sort(stable=True, descending=True)[1]
    return order.masked_select(SURVIVORS(boxes.index_select(0, order), threshold).bool())


def _roi_align(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Tensor:
    def grid(column: int, bins: int) -> Tensor:
        start, end = (rois.select(1, n) * scale - (0.5 if aligned else 0.0) for n in (column, column + 2))
        step = (end - start if aligned else (end - start).clamp(min=1)) / bins
        return torch.stack([start, step, torch.full_like(step, ratio) if ratio > 0 else step.ceil()], 1)

    grids = torch.stack([grid(2, height), grid(1, width)], 1)
    pooled: Tensor = POOL_REGIONS(
        x.permute(0, 2, 3, 1), rois.select(1, 0).long(), grids, size=[height, width]
    )
    return pooled.permute(0, 3, 1, 2)


def _neighbours(places: Tensor, size: Any) -> list[tuple[Tensor, Tensor, Tensor]]:
    """The two pixels around each place on one axis: a safe position, whether it is real, and its weight."""
    places = places.clamp(-2, size + 1)
    low = places.floor()
    sides = ((low, 1 - (places - low)), (low + 1, places - low))
    found = [((pixel >= 0) & (pixel < size), pixel, weight) for pixel, weight in sides]
    return [(pixel.where(inside, 0).long(), inside, weight) for inside, pixel, weight in found]


def _deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> Tensor:
    """Gathers what each tap of the filter sees, which leaves a pointwise convolution."""
    stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups, offset_groups, use_mask = options
    (batch, channels, height, width), (rows, columns) = x.shape, offset.shape[2:]
    taps_h, taps_w = weight.shape[2:]
    # The axes are: image, offset group, channel, tap row, tap column, row, column.
    shape = (batch, offset_groups, 1, taps_h, taps_w)
    offset = offset.reshape(*shape, 2, rows, columns)
    down = torch.arange(taps_h).view(-1, 1, 1, 1) * dilation_h + torch.arange(rows).unsqueeze(1) * stride_h
    across = torch.arange(taps_w).view(-1, 1, 1) * dilation_w + torch.arange(columns) * stride_w
    image = torch.arange(batch).reshape(batch, 1, 1, 1, 1, 1, 1)
    channel = torch.arange(channels).view(offset_groups, -1, 1, 1, 1, 1)
    beside = _neighbours((across - pad_w) + offset.select(5, 1), width)
    terms = [
        x[image, channel, row, column].where(is_row & is_column, 0) * (row_weight * column_weight)
        for row, is_row, row_weight in _neighbours((down - pad_h) + offset.select(5, 0), height)
        for column, is_column, column_weight in beside
    ]
    seen = sum(terms[1:], terms[0])
    if use_mask:
        seen = seen * mask.reshape(*shape, rows, columns)
    seen = seen.reshape(batch, channels * taps_h * taps_w, rows, columns)
    return torch.conv2d(seen, weight.reshape(weight.shape[0], -1, 1, 1), bias, groups=groups)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    NMS: _nms,
    ROI_ALIGN: in_float32(_roi_align),
    DEFORM_CONV2D: in_float32(_deform_conv2d),
}

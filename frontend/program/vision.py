"""torchvision's `nms`, `roi_align` and `deform_conv2d`, for where torchvision is not imported.

They have torchvision's schemas in a namespace of our own, so importing it later cannot clash with them. The
kernels here are eager's side of a comparison, and share nothing with the operators' lowerings.
"""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from torchkiln._torch.ops import OpOverload, op_name
from torchkiln._torch.shapes import assume
from torchkiln.frontend.program.control import every_node

NAMESPACE = "kiln_vision"  # as long as "torchvision", so that places in a TorchScript file's code stay right

_library = torch.library.Library(NAMESPACE, "DEF")


def _nms(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    _check_boxes(boxes, scores)
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    waiting, kept = scores.argsort(descending=True, stable=True), []
    while waiting.numel():
        best, waiting = waiting[0], waiting[1:]
        kept.append(int(best))
        low, high = boxes[best, :2].maximum(boxes[waiting, :2]), boxes[best, 2:].minimum(boxes[waiting, 2:])
        shared = (high - low).clamp(min=0).prod(1)
        waiting = waiting[~((shared / (areas[best] + areas[waiting] - shared)).double() > threshold)]
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device)


def _check_boxes(boxes: Tensor, scores: Tensor) -> None:
    if (boxes.dim(), scores.dim()) != (2, 1) or boxes.dtype != scores.dtype:
        raise ValueError("nms takes boxes of shape [N, 4], and scores of shape [N] and of the same dtype")
    assume(boxes.shape[1] == 4)
    assume(boxes.shape[0] == scores.shape[0])


def _nms_shape(boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    _check_boxes(boxes, scores)
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _pooled_along(image: Tensor, axis: int, start: Tensor, extent: Tensor, bins: int, ratio: int) -> Tensor:
    """The mean of each bin's evenly spaced samples, along one axis. One well outside the image is zero."""
    image, step = image.movedim(axis, -1), extent / bins
    size, samples = image.shape[-1], ratio if ratio > 0 else max(math.ceil(step.nan_to_num(0)), 0)
    within = (torch.arange(samples, dtype=start.dtype) + 0.5) * step / samples
    places = start + torch.arange(bins, dtype=start.dtype).unsqueeze(1) * step + within
    nearest = places.nan_to_num(0).clamp(0, size - 1)
    low = nearest.long()
    fraction = nearest - low
    values = image[..., low] * (1 - fraction) + image[..., (low + 1).clamp(max=size - 1)] * fraction
    pooled = values.where((places >= -1) & (places <= size), 0).sum(-1) / max(samples, 1)
    return pooled.movedim(-1, axis)


def _roi_align(
    x: Tensor, rois: Tensor, scale: float, height: int, width: int, ratio: int, aligned: bool
) -> Tensor:
    result = _roi_align_shape(x, rois, scale, height, width)
    wide = torch.promote_types(x.dtype, torch.float32)
    for row, roi in zip(result, rois.to(wide), strict=True):
        if not 0 <= int(roi[0]) < len(x):
            raise IndexError(f"a box names image {int(roi[0])} of {len(x)}")
        start, end = (roi[1:] * scale - 0.5 * aligned).view(2, 2)
        extent = end - start if aligned else (end - start).clamp(min=1)
        rows = _pooled_along(x[int(roi[0])].to(wide), 1, start[1], extent[1], height, ratio)
        row.copy_(_pooled_along(rows, 2, start[0], extent[0], width, ratio))
    return result


def _roi_align_shape(x: Tensor, rois: Tensor, scale: float, height: int, width: int, *_: Any) -> Tensor:
    if (x.dim(), rois.dim()) != (4, 2) or x.dtype != rois.dtype:
        raise ValueError(
            "roi_align takes images of shape [N, C, H, W], and boxes of shape [K, 5] and of the same dtype"
        )
    assume(rois.shape[1] == 5)
    return x.new_empty(rois.shape[0], x.shape[1], height, width)


def _deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> Tensor:
    """Each tap of the filter is a pointwise convolution of the image, resampled at that tap's offsets."""
    stride_h, stride_w, pad_h, pad_w, dilation_h, dilation_w, groups, offset_groups, use_mask = options
    result = _deform_conv2d_shape(x, weight, offset, mask, bias, *options).zero_()
    if not result.numel():
        return result
    (batch, _, height, width), (rows, columns) = x.shape, result.shape[2:]
    images = x.double().reshape(batch * offset_groups, -1, height, width)
    offset = offset.double().reshape(batch * offset_groups, *weight.shape[2:], 2, rows, columns)
    for i in range(weight.shape[2]):
        for j in range(weight.shape[3]):
            down = (torch.arange(rows) * stride_h + i * dilation_h - pad_h).unsqueeze(1) + offset[:, i, j, 0]
            across = torch.arange(columns) * stride_w + j * dilation_w - pad_w + offset[:, i, j, 1]
            grid = torch.stack([(2 * across + 1) / width - 1, (2 * down + 1) / height - 1], -1)
            sampled = functional.grid_sample(images, grid, align_corners=False)
            if use_mask:
                sampled *= mask.reshape(len(images), 1, *weight.shape[2:], rows, columns)[:, :, i, j]
            tap = weight[:, :, i, j, None, None]
            result += functional.conv2d(
                sampled.reshape(batch, -1, rows, columns).to(x.dtype), tap, groups=groups
            )
    return result + bias.view(-1, 1, 1)


def _deform_conv2d_shape(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, _: Tensor, *options: Any
) -> Tensor:
    groups, offset_groups, use_mask = options[6:]
    axes = zip(x.shape[2:], weight.shape[2:], options[:2], options[2:4], options[4:6], strict=True)
    sizes = [
        (size + 2 * pad - dilation * (taps - 1) - 1) // stride + 1
        for size, taps, stride, pad, dilation in axes
    ]
    taps = offset_groups * weight.shape[2] * weight.shape[3]
    assume(x.shape[1] == groups * weight.shape[1])
    for tensor, channels in [(offset, 2 * taps), (mask, taps)][: 1 + use_mask]:
        for found, wanted in zip(tensor.shape, (x.shape[0], channels, *sizes), strict=True):
            assume(found == wanted)
    return x.new_empty(x.shape[0], weight.shape[0], *offset.shape[2:])


def _define(schema: str, kernel: Any, shape: Any) -> OpOverload:
    name = _library.define(schema)
    _library.impl(name, kernel, "CPU")
    op: OpOverload = getattr(getattr(torch.ops, NAMESPACE), name).default
    torch.library.register_fake(op, shape, lib=_library)
    return op


NMS = _define("nms(Tensor dets, Tensor scores, float iou_threshold) -> Tensor", _nms, _nms_shape)
ROI_ALIGN = _define(
    "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, "
    "int sampling_ratio, bool aligned) -> Tensor",
    _roi_align,
    _roi_align_shape,
)
DEFORM_CONV2D = _define(
    "deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, "
    "SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, "
    "SymInt offset_groups, bool use_mask) -> Tensor",
    _deform_conv2d,
    _deform_conv2d_shape,
)
_BY_NAME = {op_name(op): op for op in (NMS, ROI_ALIGN, DEFORM_CONV2D)}


def our_version(target: Any) -> Any:
    """Ours in place of one of torchvision's three, and anything else as it is."""
    is_theirs = isinstance(target, OpOverload) and target.namespace == "torchvision"
    return _BY_NAME.get(op_name(target), target) if is_theirs else target


def public_name(op: str) -> str:
    return op.replace(f"{NAMESPACE}.", "torchvision.")


def reference_notes(graph: fx.Graph) -> tuple[str, ...]:
    used = {node.target for node in every_node(graph)}
    names = [name for name, op in _BY_NAME.items() if op in used and not hasattr(torch.ops.torchvision, name)]
    if not names:
        return ()
    return (
        f"torchvision is not imported, so eager runs TorchKiln's own version of {', '.join(names)}. "
        "It is written in Python, so its time is not torchvision's.",
    )


def renamed_in(code: str) -> str:
    """The text of a saved model, with ours in place of those of the three that are not defined now."""
    for name in _BY_NAME:
        if not hasattr(torch.ops.torchvision, name):
            for ending in "(.":
                code = code.replace(f"ops.torchvision.{name}{ending}", f"ops.{NAMESPACE}.{name}{ending}")
    return code

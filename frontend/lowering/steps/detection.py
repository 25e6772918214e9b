"""The primitive operations behind `nms` and `roi_align`."""

import torch
from torch import Tensor

from torchkiln._torch.ops import OpOverload

_library = torch.library.Library("torchkiln", "FRAGMENT")

# `boxes` come best first. Gives 1 for each that no earlier survivor overlaps by more than `threshold`.
_library.define("survivors(Tensor boxes, float threshold) -> Tensor")
# Channels are last. `grids[box, axis]` holds the box's start, the size of a bin, and the samples in a bin.
_library.define("pool_regions(Tensor x, Tensor images, Tensor grids, *, SymInt[2] size) -> Tensor")

SURVIVORS: OpOverload = torch.ops.torchkiln.survivors.default
POOL_REGIONS: OpOverload = torch.ops.torchkiln.pool_regions.default


def _survivors_shape(boxes: Tensor, threshold: float) -> Tensor:
    return boxes.new_empty(boxes.shape[0], dtype=torch.uint8)


def _pooled_shape(x: Tensor, images: Tensor, grids: Tensor, *, size: list[int]) -> Tensor:
    return x.new_empty(images.shape[0], *size, x.shape[3])


torch.library.register_fake(SURVIVORS, _survivors_shape, lib=_library)
torch.library.register_fake(POOL_REGIONS, _pooled_shape, lib=_library)

"""The loops of object detection: suppressing boxes that overlap, and pooling regions."""

from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.routine import Routine
from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.builder.sizes import require
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor
from torchkiln.frontend.lowering.rules.gathers import checked_position
from torchkiln.frontend.lowering.steps.detection import POOL_REGIONS, SURVIVORS
from torchkiln.frontend.lowering.steps.graph import Value

_MOST_SAMPLES = 2**15  # along one axis of one bin, which keeps an infinite box's count an integer


def _survivors(b: Builder, out: Value, boxes: Tensor, threshold: float) -> Tensor:
    if out.empty:
        return b.empty(out.shape, out.dtype)

    def corners(row: Scalar) -> list[Scalar]:
        return [b.load(boxes, [row, column]) for column in range(4)]

    def area(box: list[Scalar]) -> Scalar:
        return (box[2] - box[0]) * (box[3] - box[1])

    r = Routine(b)
    survives = r.array(b.full(out.shape, torch.uint8, 1))
    with r.kernel(out.shape[0]) as i, r.if_(survives[i].ne(0)):
        best = corners(i)
        with r.for_(i + 1, out.shape[0]) as j:
            other = corners(j)
            across, down = (
                (best[n + 2].minimum(other[n + 2]) - best[n].maximum(other[n])).maximum(0) for n in (0, 1)
            )
            overlap = across * down / (area(best) + area(other) - across * down)
            survives[j] = where(overlap.to(torch.float64) > threshold, 0, survives[j])
    return survives.tensor


def _pool_regions(b: Builder, out: Value, x: Tensor, images: Tensor, grids: Tensor, **_: Any) -> Tensor:
    if out.empty or x.empty:
        return b.full(out.shape, out.dtype, 0)
    for size in x.shape[:3]:
        require(b, 0, size, "roi_align needs images that are not empty, but a size is {1}")
    images = b.tabulate(
        images.shape,
        torch.int64,
        lambda index: checked_position(b.load(images, index), b.scalar(x.shape[0]), "a box's image"),
    )

    def samples(index: Index) -> Scalar:
        count = b.load(grids, [*index, 2])
        return where(count > 0, count.minimum(_MOST_SAMPLES), 0).to(torch.int64)

    counts = b.tabulate(grids.shape[:2], torch.int64, samples)

    def neighbours(index: Index, axis: int, sample: Scalar) -> list[tuple[Scalar, Scalar]]:
        """The two pixels around a sample, on one axis, with their weights."""
        start, step, count = (b.load(grids, [index[0], axis, n]) for n in range(3))
        size, number = b.scalar(x.shape[1 + axis]), b.scalar(index[1 + axis]).to(x.dtype)
        place = start + number * step + (sample.to(x.dtype) + 0.5) * step / count
        inside = (place >= -1) & (place <= size.to(x.dtype))
        place = where(inside, place.maximum(0).minimum((size - 1).to(x.dtype)), 0)
        low = place.to(torch.int64).minimum(size - 1)
        fraction = place - low.to(x.dtype)
        return [(low, where(inside, 1 - fraction, 0)), ((low + 1).minimum(size - 1), fraction)]

    def element(index: Index) -> Scalar:
        image, down, across = b.load(images, index[:1]), *(b.load(counts, [index[0], n]) for n in (0, 1))

        def add(step: Index, total: Scalar) -> list[Scalar]:
            divisor = across.maximum(1)
            columns = neighbours(index, 1, step[0] % divisor)
            terms = [
                row_weight * column_weight * b.load(x, [image, row, column, index[3]])
                for row, row_weight in neighbours(index, 0, step[0] / divisor)
                for column, column_weight in columns
            ]
            return [total + sum(terms[1:], terms[0])]

        total: Scalar = b.loop([down * across], [b.scalar(0, x.dtype)], add)[0]
        return total / (down * across).maximum(1).to(x.dtype)

    return b.tabulate(out.shape, out.dtype, element)


RULES: dict[Any, Callable[..., Any]] = {SURVIVORS: _survivors, POOL_REGIONS: _pool_regions}

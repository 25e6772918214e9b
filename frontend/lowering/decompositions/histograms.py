"""Histograms, as sums scattered into bins."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _span(x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[Tensor, Tensor]:
    """The histogram's range: `given`, or else the data's. An empty range grows by `margin` each way."""
    if given or x.numel() == 0:
        low, high = (x.new_full((), end) for end in given or (0, float(margin < 1)))
    else:
        low, high = x.amin(), x.amax()
        aten._assert_async.msg(low.isfinite() & high.isfinite(), "the histogram's range is not finite")
    return torch.where(low == high, low - margin, low), torch.where(low == high, high + margin, high)


def _totals(bins: Tensor, inside: Tensor, weights: Tensor, count: int) -> Tensor:
    """The sum of the weights in each bin. A spare last bin takes what is outside."""
    return weights.new_zeros(count + 1).scatter_add(0, torch.where(inside, bins, count), weights)[:count]


def _counts(x: Tensor, count: int, low: float, high: float) -> Tensor:
    x = x.flatten()
    start, end = _span(x, (low, high) if low != high or x.numel() == 0 else None, 1)
    inside = (x >= start) & (x <= end)
    bins = torch.where(inside, (x - start) * count / (end - start), 0).long().clamp(max=count - 1)
    return _totals(bins, inside, torch.ones_like(bins), count).to(x.dtype)


def _even_edges(points: Tensor, counts: list[int], range: list[float] | None, **_: Any) -> list[Tensor]:
    edges = []
    for axis, count in enumerate(counts):
        low, high = _span(points[..., axis], range and range[2 * axis : 2 * axis + 2], 0.5)
        steps, width = torch.arange(count + 1), (high - low) / count
        edges.append(
            torch.where(steps < (count + 1) // 2, low + width * steps, high - width * (count - steps))
        )
    return edges


def _histogram(points: Tensor, edges: list[Tensor], weight: Tensor | None, density: bool) -> Tensor:
    """Counts points in bins. The last axis of `points` has a coordinate for each tensor of edges."""
    points, shape = points.reshape(math.prod(points.shape[:-1]), len(edges)), [len(e) - 1 for e in edges]
    bins, inside, volumes = (
        points.new_zeros((), dtype=torch.int64),
        torch.ones((), dtype=torch.bool),
        points.new_ones(()),
    )
    for x, own, count in zip(points.unbind(1), edges, shape, strict=True):
        bins = bins * count + (torch.searchsorted(own, x, right=True) - 1).clamp(max=count - 1)
        inside = inside & (x >= own[0]) & (x <= own[-1])
        volumes = volumes[..., None] * (own[1:] - own[:-1])
    weights = torch.ones_like(bins) if weight is None else weight.flatten().double()
    totals = _totals(bins, inside, weights, math.prod(shape)).to(points.dtype).reshape(shape)
    return totals / totals.sum() / volumes if density else totals


def _even_histogram(points: Tensor, counts: list[int], range: list[float] | None, **options: Any) -> Tensor:
    return _histogram(points, _even_edges(points, counts, range), **options)


def _even_in_one_axis(x: Tensor, count: int, range: list[float] | None, **options: Any) -> list[Tensor]:
    edges = _even_edges(x[..., None], [count], range)
    return [_histogram(x[..., None], edges, **options), *edges]


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.histc: _counts,
    aten.histogram.bin_ct: _even_in_one_axis,
    aten.histogram.bins_tensor: lambda x, edges, **options: (
        _histogram(x[..., None], [edges], **options),
        edges,
    ),
    aten._histogramdd_bin_edges: _even_edges,
    aten._histogramdd_from_bin_cts: _even_histogram,
    aten._histogramdd_from_bin_tensors: _histogram,
}

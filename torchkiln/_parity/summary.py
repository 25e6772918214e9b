"""Summarise one output's errors for plots: a histogram, a scatter sample, a heat map and the worst."""

import math
from collections import Counter

import numpy as np
import torch
from numpy.typing import NDArray

from torchkiln._parity.errors import ErrorBlock, Floats, matrix_shape
from torchkiln._parity.values import json_value
from torchkiln._schemas.report import Element, ErrorSummary, HeatMap, Histogram, Scatter

WORST_ELEMENTS = 10
SCATTER_SAMPLES = 490
HEAT_ROWS, HEAT_COLUMNS = 32, 64
_SAMPLE_BINS = 24
BINS_PER_DECADE = 2
_LOWEST_BIN, _HIGHEST_BIN = -646, 615  # beyond these, an edge is no float64


class SummaryBuilder:
    """Builds an `ErrorSummary` from the blocks of one output."""

    def __init__(self, compiled: torch.Tensor, eager: torch.Tensor) -> None:
        self._compiled, self._eager = compiled, eager
        self._rows, self._columns = matrix_shape(eager)
        self._cell_height = max(1, math.ceil(self._rows / HEAT_ROWS))
        self._cell_width = max(1, math.ceil(self._columns / HEAT_COLUMNS))
        cells = math.ceil(self._rows / self._cell_height), math.ceil(self._columns / self._cell_width)
        self._heat = np.zeros(cells)
        self._heat_mismatched = np.zeros(cells, np.int64)
        self._bins: Counter[int] = Counter()
        self._non_finite = 0
        self._worst: list[tuple[float, int, Element]] = []  # with its rank and flat index
        # At random, since even steps could fall on the same column of every row.
        count = min(eager.numel(), SCATTER_SAMPLES)
        self._sampled = np.random.default_rng(0).choice(eager.numel(), count, replace=False)
        self._points: dict[int, tuple[float, float, bool]] = {}

    def add(self, block: ErrorBlock) -> None:
        start = block.row * self._columns + block.column
        self._non_finite += block.finite.size - int(np.count_nonzero(block.finite))
        self._bins.update(_log_bins(block.error))
        self._pool(block)
        self._keep_worst(block, start)
        offsets = self._sampled - start
        for offset in offsets[(offsets >= 0) & (offsets < block.error.size)].tolist():
            if block.finite.flat[offset]:
                pair = float(block.expected.flat[offset]), float(block.got.flat[offset])
                self._points[start + offset] = *pair, bool(block.mismatched.flat[offset])

    def _pool(self, block: ErrorBlock) -> None:
        down, row_starts = _cells(block.row, block.error.shape[0], self._cell_height)
        across, column_starts = _cells(block.column, block.error.shape[1], self._cell_width)
        largest = np.maximum.reduceat(np.maximum.reduceat(block.error, column_starts, 1), row_starts, 0)
        self._heat[down, across] = np.maximum(self._heat[down, across], largest)
        if block.mismatched.any():
            counts = np.add.reduceat(block.mismatched, column_starts, 1, dtype=np.int64)
            self._heat_mismatched[down, across] += np.add.reduceat(counts, row_starts, 0)

    @np.errstate(all="ignore")
    def _keep_worst(self, block: ErrorBlock, start: int) -> None:
        rank = np.where(block.allowed > 0, block.error / block.allowed, block.error + block.mismatched)
        rank[block.mismatched & ~block.finite] = math.inf
        bar = self._worst[-1][0] if len(self._worst) == WORST_ELEMENTS else 0.0
        offsets = np.flatnonzero(rank > bar)
        if offsets.size > WORST_ELEMENTS:
            offsets = offsets[np.argpartition(-rank.flat[offsets], WORST_ELEMENTS)[:WORST_ELEMENTS]]
        self._worst += [(rank.flat[i], start + i, self._element(block, start, i)) for i in offsets.tolist()]
        self._worst = sorted(self._worst, key=lambda entry: (-entry[0], entry[1]))[:WORST_ELEMENTS]

    def _element(self, block: ErrorBlock, start: int, offset: int) -> Element:
        index = tuple(int(i) for i in np.unravel_index(start + offset, self._eager.shape))
        eager, compiled = self._eager[index].item(), self._compiled[index].item()
        error = float(block.error.flat[offset]) if block.finite.flat[offset] else abs(compiled - eager)
        return Element(
            index=list(index),
            eager=json_value(eager),
            compiled=json_value(compiled),
            abs_error=json_value(error),
            allowed=float(block.allowed.flat[offset]),
            mismatched=bool(block.mismatched.flat[offset]),
        )

    def summary(self) -> ErrorSummary:
        points = dict(self._points)
        for _, position, element in self._worst:
            if not isinstance(element.eager, str) and not isinstance(element.compiled, str):
                points[position] = float(element.eager), float(element.compiled), element.mismatched
        ordered = [points[position] for position in sorted(points)]
        return ErrorSummary(
            exact=self._eager.numel() - self._non_finite - self._bins.total(),
            non_finite=self._non_finite,
            histogram=_histogram(self._bins),
            scatter=Scatter(
                eager=[point[0] for point in ordered],
                compiled=[point[1] for point in ordered],
                mismatched=[point[2] for point in ordered],
            ),
            heat_map=self._heat_map() if self._eager.numel() else None,
            worst=[element for _, _, element in self._worst],
        )

    def _heat_map(self) -> HeatMap:
        return HeatMap(
            rows=self._rows,
            columns=self._columns,
            rows_per_cell=self._cell_height,
            columns_per_cell=self._cell_width,
            max_abs_error=self._heat.tolist(),
            mismatched=self._heat_mismatched.tolist(),
        )


def _cells(start: int, length: int, cell: int) -> tuple[slice, NDArray[np.int64]]:
    """The cells that a range of one axis touches, and where in the range each begins."""
    first, last = start // cell, (start + length - 1) // cell
    return slice(first, last + 1), np.maximum(np.arange(first, last + 1) * cell - start, 0)


def log_histogram(errors: Floats) -> Histogram:
    """A histogram of the errors above zero, in bins of one ratio that just cover them."""
    positive = errors[errors > 0].clip(
        10 ** (_LOWEST_BIN / BINS_PER_DECADE), 10 ** (_HIGHEST_BIN / BINS_PER_DECADE)
    )
    if not positive.size:
        return Histogram()
    edges = np.geomspace(0.99 * positive.min(), 1.01 * positive.max(), min(positive.size, _SAMPLE_BINS) + 1)
    return Histogram(edges=edges.tolist(), counts=np.histogram(positive, edges)[0].tolist())


def _log_bins(errors: Floats) -> Counter[int]:
    bins = np.floor(np.log10(errors[errors > 0]) * BINS_PER_DECADE).astype(np.int64)
    counts = np.bincount(bins.clip(_LOWEST_BIN, _HIGHEST_BIN) - _LOWEST_BIN)
    return Counter({int(i) + _LOWEST_BIN: int(counts[i]) for i in np.flatnonzero(counts)})


def _histogram(bins: Counter[int]) -> Histogram:
    if not bins:
        return Histogram()
    low, high = min(bins), max(bins) + 1
    return Histogram(
        edges=[10 ** (edge / BINS_PER_DECADE) for edge in range(low, high + 1)],
        counts=[bins[edge] for edge in range(low, high)],
    )

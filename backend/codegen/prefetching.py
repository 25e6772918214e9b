"""Prefetches a contraction's packed operand, a little at each step of a tile."""

import math
from collections.abc import Sequence

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.codegen.evaluator import Evaluator, Lane
from torchkiln.backend.loop_ir.expr import Rewriter
from torchkiln.backend.loop_ir.index import ZERO, Index, Var, flatten, maximum, product
from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.runtime.cpu import CACHE_LINE
from torchkiln.backend.schedules.panels import packed_load

# Enough bytes on their way to cover the latency of main memory.
_READ_AHEAD = 8192


class PanelStream:
    """Where some unrolled `steps` of the tile at `corner` are in its panel."""

    def __init__(
        self,
        evaluator: Evaluator,
        nest: Nest,
        corner: dict[Var, Index],
        lane: Lane,
        steps: Sequence[dict[Var, Index]],
    ) -> None:
        packed = packed_load(nest)
        assert packed is not None and nest.panel is not None
        # Several steps may share one row of the panel, as the nibbles of a word do.
        loops = [var for var in nest.reduced if var in packed.free]
        self._rows = len({tuple(step[var] for var in loops) for step in steps})
        self._row = flatten([steps[0][var] for var in loops], [var.extent for var in loops])
        self._depth, self._width = product(var.extent for var in loops), nest.panel.width
        self._row_bytes = self._width * BY_MLIR[packed.dtype].size
        start = Rewriter(corner | dict.fromkeys(nest.reduced, ZERO)).index(packed.indices[0])
        self._start = evaluator.pointer(packed.buffer, Rewriter({lane: ZERO}).index(start))
        self._evaluator = evaluator

    def fetch_next_panel(self, tile: Index, tiles: Index) -> None:
        """Fetch one tile's share of the next panel into L2."""
        # A lone tile reads straight on, which the processor follows by itself.
        share = Index.of(self._row_bytes).ceil_div(tiles if tiles.static else maximum(tiles, Index.of(2)))
        first = self._depth * self._row_bytes + (tile * self._depth + self._row) * share
        self._fetch(first, (share.static or self._row_bytes // 2) * self._rows, level=2)

    def read_ahead(self, columns: int) -> None:
        """Fetch into L1 what a tile of so many columns will soon read, in its own panels or in the next."""
        panels, panel_bytes = math.ceil(columns / self._width), self._depth * self._row_bytes
        ahead = self._row * self._row_bytes + _READ_AHEAD // panels
        first = ahead + ahead // panel_bytes * panel_bytes * (panels - 1)
        for panel in range(panels):
            self._fetch(first + panel_bytes * panel, self._row_bytes * self._rows, level=1)

    def _fetch(self, first: Index, size: int, level: int) -> None:
        writer = self._evaluator.writer
        start = writer.offset(self._start, self._evaluator.index(first), "i8")
        for offset in range(0, size, CACHE_LINE):
            writer.prefetch(writer.offset(start, offset, "i8"), level)

"""Task sizes and unrolling, which several schedules share."""

import math
from dataclasses import replace

from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.loop_ir.schedule import Panel, Tiling

_LARGEST_UNROLLED_WINDOW = 9
_LARGEST_UNROLLED_ROW = 11


def panel_count(nest: Nest, panel: Panel) -> int:
    return max(1, math.ceil(nest.loops[-1].extent.estimate() / panel.width))


def part_size(count: int, parts: int) -> int:
    """The size of each of about `parts` parts, preferring one that divides `count`."""
    size = math.ceil(count / max(1, parts))
    return next((even for even in range(size, size * 2 // 3, -1) if count % even == 0), size)


def with_unrolling(tiling: Tiling, nest: Nest, unroll: int) -> Tiling:
    """Unroll the short innermost reduction loops whole, or else the last one by `unroll`."""
    unrolled, steps = 0, 1
    for var in reversed(nest.reduced):
        limit = _LARGEST_UNROLLED_WINDOW if unrolled else _LARGEST_UNROLLED_ROW
        if var.extent.static is None or steps * var.extent.static > limit:
            break
        unrolled, steps = unrolled + 1, steps * var.extent.static
    is_even = nest.reduced and (nest.reduced[-1].extent.static or 1) % unroll == 0
    return replace(tiling, unrolled=unrolled, unroll=unroll if is_even and not unrolled else 1)

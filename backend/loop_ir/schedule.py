"""The forms that a schedule takes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Panel:
    """A strip of the last loop: `vectors` vectors of `lanes` elements."""

    lanes: int
    vectors: int

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


@dataclass(frozen=True)
class Tiling:
    """Vectors run along the last loop. A tile, `rows` by one panel, is reduced in registers.

    Rows count through the loops at `row_loops`. A task, the unit that threads share out, is `tiles` tiles
    of each of `panels` panels. The innermost `unrolled` reduction loops are written out whole, and the
    next one `unroll` steps at a time, which must divide it. With `prefetch`, work on one packed panel
    fetches the next. A `square` tile keeps its full height at the edge, by going back over some rows.

    With a dynamic number of rows, some tiles are only `short` rows high, so that few rows are made twice.
    If there turn out to be no more rows than `thin` has, that wider tiling is used instead.
    """

    panel: Panel
    rows: int = 1
    row_loops: tuple[int, ...] = ()
    tiles: int = 1
    panels: int = 1
    unrolled: int = 0
    unroll: int = 1
    prefetch: bool = False
    square: bool = False
    short: int = 0
    thin: "Tiling | None" = None


@dataclass(frozen=True)
class Sweep:
    """Vectors run along the last reduction loop, each with a partial result of its own."""

    panel: Panel

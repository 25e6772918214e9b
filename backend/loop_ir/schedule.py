"""The forms that a schedule takes."""

from dataclasses import dataclass

# Code generation may spill a tile's sums to this much stack.
MOST_TILE_BYTES = 4096


@dataclass(frozen=True)
class Instruction:
    """A vector instruction that adds products to an accumulator.

    `op` is the scalar operation that code generation writes for it, on the two operands and the accumulator.
    It needs the target's `features`, and `scratch_registers` beside a tile's sums and vectors, for instance
    for the broadcast operand. Each vector takes `vector_registers`. `throughput` of them start in a cycle,
    and each takes `latency` cycles.

    A dot instruction has `widenings`, the casts that it stands for. It takes its operands as words.
    """

    name: str
    operand_types: tuple[str, str]
    accumulator_type: str
    op: str
    features: tuple[str, ...] = ()
    scratch_registers: int = 1
    vector_registers: int = 1
    throughput: float = 2
    latency: int = 4
    widenings: tuple[str, str] | None = None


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
    """A schedule of register tiles, each `rows` by one panel, with vectors along the last loop.

    Rows count through the loops at `row_loops`. A task, the unit that threads share out, is `tiles` tiles of
    each of `panels` panels. The innermost `unrolled` reduction loops are unrolled whole, and the next one by
    `unroll`, which must divide it. With `prefetch`, work on one packed panel fetches the next. With
    `read_ahead`, a tile fetches the part of its panel that lies just ahead. With `is_square`, a tile
    keeps its full height at the edge, by overlapping the tile before.

    With a dynamic number of rows, some tiles are only `short_rows` high, so that few rows are computed twice.
    If there turn out to be no more rows than `skinny` has, that wider tiling is used instead.
    """

    panel: Panel
    rows: int = 1
    row_loops: tuple[int, ...] = ()
    tiles: int = 1
    panels: int = 1
    unrolled: int = 0
    unroll: int = 1
    prefetch: bool = False
    read_ahead: bool = False
    is_square: bool = False
    short_rows: int = 0
    skinny: "Tiling | None" = None


@dataclass(frozen=True)
class VectorReduction:
    """A schedule with vectors along the last reduction loop, and a partial result in each lane."""

    panel: Panel

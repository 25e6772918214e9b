"""3x3 convolutions by Winograd's method, which needs 2.25 or 4 times fewer multiplications.

Patches of the image are transformed, multiplied by transformed weights, and transformed back. An infinity
would spread as NaN over its whole patch, so any result that is not finite raises a flag, and the
convolution is then done again in the ordinary way.
"""

import functools
import math
from dataclasses import dataclass, replace

from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.constants import is_constant
from torchkiln.backend.loop_ir.contraction import Contraction, contraction_of
from torchkiln.backend.loop_ir.expr import (
    Accumulator,
    Expr,
    Load,
    Rewriter,
    accumulator,
    apply,
    compare,
    constant,
    load,
)
from torchkiln.backend.loop_ir.index import ZERO, Index, Var, minimum, product
from torchkiln.backend.loop_ir.narrow import is_widened
from torchkiln.backend.loop_ir.program import LoopProgram, Nest, Store, loops_over
from torchkiln.backend.loop_ir.size_hints import small_and_large
from torchkiln.backend.rewrites.winograd_transforms import TRANSFORMS, Transform
from torchkiln.backend.schedules.instructions import choose_instruction
from torchkiln.backend.schedules.panels import most_rows, tile_cycles
from torchkiln.backend.target import Target

_FEWEST_CHANNELS = 16
# Weights come from main memory at about this many vectors a cycle, for each core that wants them. Processors
# with wider vectors have faster memory, or take two cycles over each vector.
_VECTORS_PER_CYCLE = 0.11


@dataclass(frozen=True)
class _Convolution:
    """A matched 3x3 convolution. `windows` pairs each spatial loop with its reduction loop."""

    nest: Nest
    image: Load
    weight: Expr
    batch: tuple[Var, ...]
    windows: tuple[tuple[Var, Var], ...]
    channel: Var
    filter: Var


def use_winograd(program: LoopProgram) -> None:
    flag = load(Buffer("i1", ()))
    nests: list[Nest] = []
    for nest in program.nests:
        convolution = _match(nest)
        transform = convolution and _best_transform(convolution, program.target)
        nests += _by_winograd(convolution, transform, flag) if convolution and transform else [nest]
    if len(nests) > len(program.nests):
        nests.insert(0, Nest((), (Store(flag, constant("i1", 0)),)))
    program.nests = nests


def _match(nest: Nest) -> _Convolution | None:
    contraction = contraction_of(nest)
    if contraction is None or len(nest.reduced) != 3 or len(nest.stores) != 1 or nest.is_constant:
        return None
    image, weight = contraction.data_and_weight
    if not isinstance(image, Load) or image.dtype != "f32" or image.children or not is_constant(weight):
        return None
    if is_widened(weight):  # transformed weights would be wide, and several times as many
        return None
    windows = tuple(
        (var, slide)
        for index in image.indices
        for var in nest.loops
        for slide in nest.reduced
        if slide.extent == 3 and (index - var.index - slide.index).static is not None
    )
    filters = [var for var in nest.loops if var in weight.free]
    channels = [var for var in nest.reduced if var not in dict(windows).values()]
    if len(windows) != 2 or len(filters) != 1 or len(channels) != 1 or filters[0] in image.free:
        return None
    sliding = {var for pair in windows for var in pair}
    if len(sliding) != 4 or sum(not sliding.isdisjoint(index.free) for index in image.indices) != 2:
        return None
    batch = tuple(var for var in nest.loops if var not in sliding and var not in filters)
    return _Convolution(nest, image, weight, batch, windows, channels[0], filters[0])


def _best_transform(convolution: _Convolution, target: Target) -> Transform | None:
    channels, filters = convolution.channel.extent.static or 0, convolution.filter.extent.static or 0
    product_of_tiles = Contraction((convolution.image, convolution.image), constant("f32", 0))
    instruction = choose_instruction(product_of_tiles, target)
    if instruction is None or min(channels, filters) < _FEWEST_CHANNELS:
        return None
    lanes = target.vector_bytes // 4

    def cycles(transform: Transform | None) -> float:
        images = product(var.extent for var in convolution.batch).estimate()
        size, products = (transform.outputs, transform.inputs**2) if transform else (1, 9)
        tiles = max(
            1, images * math.prod(math.ceil(var.extent.estimate() / size) for var, _ in convolution.windows)
        )
        per_step = tile_cycles(instruction, most_rows(instruction, 2, target), tiles, 2)
        multiplying = products * channels * math.ceil(filters / lanes) / 2 * per_step
        fetching = products * channels * filters / lanes / _VECTORS_PER_CYCLE
        transforming = tiles * (channels + filters) / lanes * 4 * products if transform else 0
        return max(multiplying, fetching) + 0.15 * min(multiplying, fetching) + transforming

    # The larger transform rounds three times worse, which later layers average out and a result cannot.
    is_result = convolution.nest.writes[0].role is Role.RESULT
    options = [None, *TRANSFORMS[: 1 if is_result else None]]
    return min(options, key=lambda option: math.prod(small_and_large(functools.partial(cycles, option))))


def _by_winograd(convolution: _Convolution, transform: Transform, flag: Load) -> list[Nest]:
    """An output that has its channels first is made with them last, and then transposed."""
    nest = convolution.nest
    (store,) = nest.stores
    if store.place.buffer.is_movable or convolution.filter in store.place.indices[-1].free:
        return _expanded(convolution, transform, flag)
    place = load(
        Buffer(store.place.dtype, tuple(var.extent for var in nest.loops)), *(v.index for v in nest.loops)
    )
    staged = replace(convolution, nest=replace(nest, stores=(Store(place, store.value),)))
    return [
        *_expanded(staged, transform, flag),
        Nest(nest.loops, (replace(store, value=place),), nodes=nest.nodes),
    ]


def _expanded(convolution: _Convolution, transform: Transform, flag: Load) -> list[Nest]:
    nest, channel, filter_ = convolution.nest, convolution.channel, convolution.filter
    tile_loops, tile = loops_over(var.extent.ceil_div(transform.outputs) for var, _ in convolution.windows)
    loops, where = (*convolution.batch, *tile_loops), (*(var.index for var in convolution.batch), *tile)
    shape = (
        *(var.extent for var in convolution.batch),
        *(v.extent.ceil_div(transform.outputs) for v, _ in convolution.windows),
    )
    side = range(transform.inputs)
    point = Var(transform.inputs**2)
    # One spare point keeps the rows of a tile from falling into the same sets of the cache.
    patches, sums = (
        Buffer("f32", (*shape, point.extent + 1, var.extent), order=tuple(range(len(shape) + 2)))
        for var in (channel, filter_)
    )
    weights = Buffer("f32", (point.extent, channel.extent, filter_.extent), is_constant=True, order=(0, 1, 2))
    _put_channels_last(convolution.image, channel)

    def position(axis: int, offset: int, reach: int) -> Index:
        """An image position, clamped to the edge. A clamped one feeds only outputs past the edge."""
        extent, start = convolution.windows[axis][0].extent, tile[axis] * transform.outputs
        is_inside = (start + offset).is_below(extent + reach)
        return start + offset if is_inside else minimum(start + offset, extent + reach - 1)

    (row, down), (column, across) = convolution.windows

    def pixel(i: int, j: int) -> Expr:
        return Rewriter({row: position(0, i, 2), down: ZERO, column: position(1, j, 2), across: ZERO})(
            convolution.image
        )

    def tap(i: int, j: int) -> Expr:
        return Rewriter({down: Index.of(i), across: Index.of(j)})(convolution.weight)

    epilogue = replace(nest, reduced=(), reductions=())

    def output(i: int, j: int, value: Expr) -> Store:
        value = apply("arith.addf", value, nest.reductions[0].initial)
        finished = epilogue.rewritten(
            Rewriter(before=lambda expr: value if isinstance(expr, Accumulator) else None)
        )
        return finished.rewritten(Rewriter({row: position(0, i, 0), column: position(1, j, 0)})).stores[0]

    def transform_nest(loops: tuple[Var, ...], stores: list[Store]) -> Nest:
        return Nest(loops, tuple(stores), nodes=nest.nodes, keeps_order=True, kind="winograd")

    taps = transform.of_weights([[tap(i, j) for j in range(3)] for i in range(3)])
    pixels = transform.of_image([[pixel(i, j) for j in side] for i in side])
    results = transform.of_sums(
        [[load(sums, *where, Index.of(i * len(side) + j), filter_.index) for j in side] for i in side]
    )
    cells = [(i, j, Index.of(i * len(side) + j)) for i in side for j in side]
    # Between them, the four corners depend on every sum.
    top, bottom = (apply("arith.addf", line[0], line[-1]) for line in (results[0], results[-1]))
    corners = apply("math.absf", apply("arith.addf", top, bottom))
    set_flag = Store(flag, constant("i1", 1), guard=compare("uge", corners, constant("f32", math.inf)))
    # Last first, so that what lies past the edge is overwritten by the true last row.
    outputs = [output(i, j, value) for i, line in enumerate(results) for j, value in enumerate(line)][::-1]
    factors = (
        load(patches, *where, point.index, channel.index),
        load(weights, point.index, channel.index, filter_.index),
    )
    multiply = Nest(
        (point, *loops, filter_),
        (Store(load(sums, *where, point.index, filter_.index), accumulator("f32")),),
        (channel,),
        Contraction(factors, constant("f32", 0)).reductions,
        nodes=nest.nodes,
        keeps_order=True,
    )
    return [
        transform_nest(
            (channel, filter_),
            [Store(load(weights, n, channel.index, filter_.index), taps[i][j]) for i, j, n in cells],
        ),
        transform_nest(
            (*loops, channel),
            [Store(load(patches, *where, n, channel.index), pixels[i][j]) for i, j, n in cells],
        ),
        multiply,
        transform_nest((*loops, filter_), [*outputs, set_flag]),
        replace(nest, condition=flag, kind="fallback"),
    ]


def _put_channels_last(image: Load, channel: Var) -> None:
    if image.buffer.is_movable and image.buffer.order is None:
        axes = range(len(image.indices))
        image.buffer.order = tuple(sorted(axes, key=lambda axis: channel in image.indices[axis].free))

"""The steps that random graphs are made of. Each function draws one for the value `x`."""

import math
import operator

import torch
from torch.nn import functional

from tests.backend.graph_values import ControlStep, Kind, Unsuitable

# Ones, primes, and the neighbours of vector widths.
SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 15, 17, 20, 33)
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
DTYPES = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


def _axis(graph, x, static=False):
    axes = [axis for axis, size in enumerate(x.shape) if size or not static]
    if not axes:
        raise Unsuitable
    return graph.rng.choice(axes)


def _axes(graph, x):
    return sorted({_axis(graph, x) for _ in range(graph.rng.choice([1, 1, 2, 3]))})


def _moved(function, *operands):
    return ControlStep(Kind.MOVES, function, operands)


def reshaped(graph, x):
    first, last = sorted((_axis(graph, x), _axis(graph, x)))
    if None in (sizes := x.shape[first : last + 1]):
        return _moved(lambda x: x.flatten(first, last), x)
    count, parts = math.prod(sizes), []
    for _ in range(graph.rng.randrange(3)):
        parts.append(graph.rng.choice([n for n in range(1, 25) if count % n == 0]))
        count //= parts[-1]
    return _moved(lambda x: x.reshape((*x.shape[:first], *parts, count, *x.shape[last + 1 :])), x)


def permuted(graph, x):
    order = graph.rng.sample(range(x.rank), x.rank)
    return _moved(lambda x: x.permute(order), x)


def sliced(graph, x):
    rng, axis = graph.rng, _axis(graph, x)
    size = x.least[axis]
    if size and rng.random() < 0.25:
        position = rng.randrange(-size, size) if x.shape[axis] else rng.choice([0, -1])
        return _moved(lambda x: x.select(axis, position), x)
    start, stop, stride = rng.randrange(size // 2 + 1), rng.choice([None, None, -1]), rng.choice([1, 1, 2, 3])
    return _moved(lambda x: x[(slice(None),) * axis + (slice(start, stop, stride),)], x)


def expanded(graph, x):
    axis, size = graph.rng.randrange(x.rank + 1), graph.rng.choice(SIZES[:7])
    sizes = [-1] * axis + [size] + [-1] * (x.rank - axis)
    return _moved(lambda x: x.unsqueeze(axis).expand(sizes), x)


def rearranged(graph, x):
    axis, other = _axis(graph, x, static=True), _axis(graph, x, static=True)
    width = graph.rng.randint(1, min(3, x.shape[axis]))
    functions = [
        lambda x: x.flip(axis),
        lambda x: x.roll(width, axis),
        lambda x: x.unfold(axis, width, 2),
        lambda x: x.diagonal(0, axis, other),
        lambda x: x.repeat([1 + (n == axis) for n in range(x.dim())]),
        lambda x: x.tril(width - 2),
    ]
    return _moved(graph.rng.choice(functions), x)


def joined(graph, x):
    axis, shape = _axis(graph, x), x.shape
    shape[axis] = graph.rng.choice(SIZES)
    other = x if None in shape else graph.leaf(shape, graph.dtype_beside(x))
    return _moved(lambda *parts: torch.cat(parts, axis), other, x)


def padded(graph, x):
    widths = [graph.rng.randrange(3) for _ in range(2 * min(2, x.rank))]
    fill = graph.rng.choice([0, 0, 1])
    return _moved(lambda x: functional.pad(x, widths, value=fill), x)


def gathered(graph, x):
    axis = _axis(graph, x, static=True)
    picks = graph.given(lambda: torch.randint(x.shape[axis], [SIZES[axis + 3]]))
    return _moved(lambda x, picks: x.index_select(axis, picks), x, picks)


def cast(graph, x):
    dtype = graph.rng.choice(DTYPES)
    if dtype.is_floating_point:
        return _moved(lambda x: x.to(dtype), x)
    if x.dtype.is_floating_point and dtype != torch.bool:  # out of range, the result is undefined
        return ControlStep(Kind.JUMPS, lambda x: x.clamp(-100 * dtype.is_signed, 100).to(dtype), (x,))
    return ControlStep(Kind.JUMPS, lambda x: x.to(dtype), (x,))


def unary(graph, x):
    kind, function = graph.rng.choice(
        [
            *((Kind.MOVES, f) for f in (torch.neg, torch.abs, torch.relu, lambda x: x.clamp(0, 3))),
            *((Kind.JUMPS, f) for f in (torch.floor, torch.round, torch.sign, torch.bitwise_not)),
            *((Kind.SUMS, f) for f in (lambda x: x * 3, lambda x: x + 1)),
        ]
    )
    return ControlStep(kind, function, (x,))


def smooth(graph, x):
    functions = [torch.tanh, torch.sigmoid, torch.exp, torch.erf, torch.sin, functional.gelu, functional.silu]
    function = graph.rng.choice([*functions, lambda x: x.abs().sqrt(), lambda x: x / 3])
    return ControlStep(Kind.ROUNDS, function, (x,), terms=lambda x: x)


def combined(graph, x):
    operands = tuple(graph.rng.sample([x, graph.broadcastable(x)], 2))
    kind, function, terms = graph.rng.choice(
        [
            *[(Kind.SUMS, operator.add, None), (Kind.SUMS, operator.mul, None)] * 2,
            (Kind.SUMS, operator.sub, operator.add),
            (Kind.MOVES, graph.rng.choice([torch.maximum, torch.minimum]), None),
            (Kind.JUMPS, graph.rng.choice([operator.lt, operator.ge, operator.eq, torch.logical_and]), None),
            (Kind.JUMPS, graph.rng.choice([operator.and_, operator.xor]), None),
        ]
    )
    return ControlStep(kind, function, operands, terms)


def divided(graph, x):
    shape = graph.shape_beside(x)
    divisor = graph.given(lambda: torch.randint(1, 9, shape).to(x.dtype))
    if x.dtype.is_floating_point or graph.rng.random() < 0.3:
        return ControlStep(Kind.ROUNDS, operator.truediv, (x, divisor))
    return ControlStep(Kind.JUMPS, graph.rng.choice([operator.floordiv, operator.mod]), (x, divisor))


def chosen(graph, x):
    return _moved(torch.where, graph.leaf(graph.shape_beside(x), torch.bool), x, graph.broadcastable(x))


def reduced(graph, x):
    axes, keep = _axes(graph, x), graph.rng.random() < 0.5
    kind, function = graph.rng.choice(
        [
            *[(Kind.SUMS, torch.sum)] * 3,
            (Kind.ROUNDS, torch.mean),
            (Kind.MOVES, torch.amax),
            (Kind.MOVES, torch.amin),
            (Kind.JUMPS, graph.rng.choice([torch.any, torch.all])),
            (Kind.JUMPS, lambda x, axes, keepdim: x.argmax(axes[0], keepdim)),
        ]
    )
    return ControlStep(kind, lambda x: function(x, axes, keepdim=keep), (x,))


def normalised(graph, x):
    axis = _axis(graph, x)
    if x.shape[-1] and graph.rng.random() < 0.3:
        width = x.shape[-1:]

        def terms(x):
            return x.amax(-1, keepdim=True) * torch.rsqrt(x.var(-1, correction=0, keepdim=True) + 1e-5)

        return ControlStep(Kind.ROUNDS, lambda x: functional.layer_norm(x, width), (x,), terms)
    if graph.rng.random() < 0.3:
        return ControlStep(
            Kind.ROUNDS, lambda x: x.log_softmax(axis), (x,), lambda x: 1 + x.amax(axis, keepdim=True)
        )
    return ControlStep(Kind.ROUNDS, lambda x: x.softmax(axis), (x,), lambda x: x.new_zeros(()))


def scanned(graph, x):
    axis = _axis(graph, x)
    return ControlStep(Kind.SUMS, lambda x: x.cumsum(axis), (x,))


def multiplied(graph, x):
    rng, axis = graph.rng, _axis(graph, x)
    if x.rank > 1 and (x.shape[axis] is None or rng.random() < 0.25):
        return ControlStep(Kind.SUMS, lambda x, y: x.movedim(axis, -1) @ y.movedim(axis, -2), (x, x))
    depth, width = x.shape[_axis(graph, x, static=True) if x.shape[axis] is None else axis], rng.choice(SIZES)
    if rng.random() < 0.3:
        operands = x, graph.leaf([width, depth], x.dtype, depth), graph.leaf([width], x.dtype)
        return ControlStep(
            Kind.SUMS, lambda x, *rest: functional.linear(x.movedim(axis, -1), *rest), operands
        )
    batch = [size or 1 for n, size in enumerate(x.shape) if n != axis][:-1]
    shape = rng.choice([[depth], [depth, width], [depth, width], [*batch, depth, width]])
    return ControlStep(
        Kind.SUMS, lambda x, y: x.movedim(axis, -1) @ y, (x, graph.leaf(shape, x.dtype, depth))
    )


def convolved(graph, x):
    if x.rank not in (3, 4) or not (channels := x.shape[-3]) or x.dtype not in FLOATS:
        raise Unsuitable
    rng, stride = graph.rng, graph.rng.choice([1, 1, 2])
    if rng.random() < 0.25:
        return _moved(lambda x: functional.max_pool2d(x, 3, stride, 1), x)
    groups, kernel = rng.choice([1, channels]), rng.choice([1, 3])
    shape = [channels if groups > 1 else rng.choice(SIZES), channels // groups, kernel, kernel]
    operands = x, graph.leaf(shape, x.dtype, math.prod(shape[1:]))
    kind = Kind.ROUNDS if kernel == 3 else Kind.SUMS  # Winograd's transforms round
    return ControlStep(
        kind, lambda x, w: functional.conv2d(x, w, None, stride, kernel // 2, 1, groups), operands
    )


STEPS = {
    reshaped: 3,
    permuted: 3,
    sliced: 2,
    expanded: 1,
    rearranged: 1,
    joined: 1,
    padded: 1,
    gathered: 1,
    cast: 3,
    unary: 2,
    smooth: 2,
    combined: 6,
    divided: 1,
    chosen: 1,
    reduced: 4,
    normalised: 2,
    scanned: 0.5,
    multiplied: 5,
    convolved: 4,
}

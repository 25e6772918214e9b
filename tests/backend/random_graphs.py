"""Seeded graphs of views, broadcasts, reductions and contractions, to try fusion and layout on."""

import math
import random

import torch
from torch.nn import functional

from tests.backend.builds import Function, Lowered, assert_same

SIZES = (1, 2, 3, 4, 5, 6, 8, 9, 12, 17, 20)
LARGEST = 20_000


def reshaped(rng, x, _):
    count, shape = x.numel(), []
    for _ in range(rng.randrange(4)):
        shape.append(rng.choice([n for n in range(1, 25) if count % n == 0]))
        count //= shape[-1]
    return lambda x, _: x.reshape(*shape, count)


def permuted(rng, x, _):
    order = rng.sample(range(x.dim()), x.dim())
    return lambda x, _: x.permute(order)


def sliced(rng, x, _):
    axis = rng.randrange(x.dim())
    part = (slice(None),) * axis + (slice(rng.randrange(x.shape[axis]) // 2, None, rng.choice([1, 1, 2])),)
    return lambda x, _: x[part]


def unary(rng, x, _):
    function = rng.choice(
        [torch.tanh, torch.relu, torch.sigmoid, torch.abs, functional.gelu, lambda x: x * 0.5 + 1]
    )
    return lambda x, _: function(x)


def combined(rng, x, other):
    function = rng.choice([torch.add, torch.mul, torch.maximum])
    if other.numel() == x.numel():
        return lambda x, other: function(x, other.reshape(x.shape))
    axis = rng.randrange(x.dim())
    return lambda x, _: function(x, x.narrow(axis, 0, 1))


def reduced(rng, x, _):
    axis, function = rng.randrange(x.dim()), rng.choice([torch.mean, torch.amax])
    if rng.random() < 0.5:
        return lambda x, _: x + 0.5 * function(x, axis, keepdim=True)
    return lambda x, _: function(x, axis, keepdim=x.dim() == 1)


def softmaxed(rng, x, _):
    axis = rng.randrange(x.dim())
    return lambda x, _: x.softmax(axis) * x.shape[axis]


def joined(rng, x, _):
    axis = rng.randrange(x.dim())
    return lambda x, _: torch.cat([x, x.tanh()], axis)


def padded(rng, x, _):
    widths, fill = [rng.randrange(3) for _ in range(2 * min(2, x.dim()))], rng.choice([0.0, 0.0, 1.5])
    return lambda x, _: functional.pad(x, widths, value=fill)


def gathered(rng, x, _):
    axis = rng.randrange(x.dim())
    picks = torch.tensor([rng.randrange(x.shape[axis]) for _ in range(rng.choice(SIZES))])
    return lambda x, _: x.index_select(axis, picks)


def scanned(rng, x, _):
    axis = rng.randrange(x.dim())
    return lambda x, _: x.cumsum(axis) / x.shape[axis]


def multiplied(rng, x, _):
    if x.dim() > 1 and x.shape[-2] < 100 and rng.random() < 0.4:
        return lambda x, _: x @ x.tanh().mT / x.shape[-1]
    weight = torch.randn(x.shape[-1], rng.choice(SIZES)) / math.sqrt(x.shape[-1])
    return lambda x, _: x @ weight


def convolved(rng, x, _):
    if x.dim() not in (3, 4) or x.shape[-3] > 64:
        return multiplied(rng, x, _)
    channels, stride = x.shape[-3], rng.choice([1, 1, 2])
    if rng.random() < 0.25:
        return lambda x, _: functional.max_pool2d(x, 3, stride, 1)
    groups, kernel = rng.choice([1, channels]), rng.choice([1, 3])
    weight = torch.randn(channels if groups > 1 else rng.choice(SIZES), channels // groups, kernel, kernel)
    weight /= math.sqrt(weight[0].numel())
    return lambda x, _: functional.conv2d(x, weight, None, stride, kernel // 2, 1, groups)


STEPS = (reshaped, permuted, sliced, unary, combined, combined, reduced, softmaxed, joined, padded, gathered)
STEPS += (multiplied, multiplied, convolved, convolved, reshaped, permuted, scanned)


def random_graph(seed, length=14):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    values = [torch.randn([rng.choice(SIZES) for _ in range(rng.choice([2, 3, 3, 4]))])]
    steps = []
    while len(steps) < length:
        first, second = max(0, len(values) - rng.choice([1, 1, 1, 2, 3])), rng.randrange(len(values))
        step = rng.choice(STEPS)(rng, values[first], values[second])
        value = step(values[first], values[second])
        if value.numel() <= max(LARGEST, values[0].numel()):
            steps.append((step, first, second))
            values.append(value)
    used = {first for _, first, _ in steps}

    def forward(x):
        made = [x]
        for step, first, second in steps:
            made.append(step(made[first], made[second]))
        return [value for number, value in enumerate(made) if number not in used]

    return Function(forward), values[0]


def check_graph(seed):
    module, x = random_graph(seed)
    lowered = Lowered(module, [x])
    assert_same(lowered.run(lowered.build(), [x]), module(x), f"seed {seed}:")

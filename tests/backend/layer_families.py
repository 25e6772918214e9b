"""Random layers for each kind of schedule. Each function gives a module and its input."""

import random

import torch
from torch import nn
from torch.nn import functional

from tests.backend.builds import Bundle, Function, Lowered, assert_same

LAYERS = 5
# Ones, primes, and the neighbours of every tile and vector width.
SIZES = (1, 2, 3, 5, 6, 7, 8, 9, 13, 15, 16, 17, 24, 31, 32, 33, 47, 49, 64, 67, 77, 97)


def size(rng, low=1, high=100):
    return rng.choice([n for n in SIZES if low <= n <= high])


def activation(rng):
    return rng.choice([nn.Identity, nn.ReLU, nn.GELU, nn.ReLU6, nn.SiLU, nn.Tanh])()


def batch_norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor, low, high in (
        (layer.running_mean, -1, 1),
        (layer.running_var, 0.5, 2),
        (layer.weight, -2, 2),
    ):
        nn.init.uniform_(tensor, low, high)
    return layer


def linear(rng):
    inner, outer = size(rng) * rng.choice([1, 9]), size(rng) * rng.choice([1, 3])
    layers = nn.Linear(inner, outer, bias=rng.random() < 0.7), activation(rng)
    return nn.Sequential(*layers), torch.randn(size(rng, high=3), size(rng), inner)


def batched_matmul(rng):
    batch, rows, inner, columns = size(rng, high=5), size(rng), size(rng), size(rng)
    turned = rng.random() < 0.5

    def multiply(x):
        right = x[:, rows:, :]
        return x[:, :rows] @ (right.mT if turned else right.reshape(batch, inner, columns))

    return Function(multiply), torch.randn(batch, rows + columns, inner)


def convolution(rng):
    groups, kernel, dilation = rng.choice([1, 1, 2, 3]), rng.choice([1, 2, 3, 5]), rng.choice([1, 1, 2])
    channels, filters = groups * size(rng, high=17), groups * size(rng, high=33)
    first = nn.Conv2d(channels, filters, kernel, rng.choice([1, 2]), rng.randrange(3), dilation, groups)
    layers = [first, batch_norm(filters), activation(rng), nn.Conv2d(filters, size(rng, high=24), 1)]
    image = torch.randn(size(rng, high=2), channels, size(rng, 9, 17), size(rng, 9, 33))
    return nn.Sequential(*layers[: rng.choice([1, 3, 4])]), image


def winograd(rng):
    channels, filters = size(rng, 32, 49), size(rng, 32, 49)
    layers = [nn.Conv2d(channels, filters, 3, padding=rng.randrange(2)), batch_norm(filters), nn.ReLU()]
    image = torch.randn(size(rng, high=2), channels, size(rng, 13, 24), size(rng, 13, 24))
    return nn.Sequential(*layers, nn.Conv2d(filters, 3, 1)), image


def window(rng):
    channels, kernel, stride = size(rng, 2, 33), rng.choice([2, 3, 3, 5, 7]), rng.choice([1, 1, 2])
    padding = rng.randrange(kernel // 2 + 1)
    slide = rng.choice(
        [
            nn.Conv2d(channels, channels, kernel, stride, padding, groups=channels),
            nn.Conv2d(channels, channels, kernel, stride, padding, groups=channels),
            nn.MaxPool2d(kernel, stride, padding, ceil_mode=rng.random() < 0.5),
            nn.AvgPool2d(kernel, stride, padding),
        ]
    )
    # A convolution before it puts channels last; without one, vectors run along the width.
    before = nn.Conv2d(channels, channels, 1) if rng.random() < 0.7 else nn.Identity()
    image = torch.randn(size(rng, high=2), channels, size(rng, 7, 17), size(rng, 7, 33))
    return nn.Sequential(before, slide, activation(rng)), image


def reduction(rng):
    axis = rng.choice([0, 1, 2, (0, 2), (1, 2), (0, 1, 2)])
    single = axis if isinstance(axis, int) else axis[0]
    reduce = rng.choice(
        [
            lambda x: x.abs().sum(axis),
            lambda x: x.amax(axis),
            lambda x: x.amin(axis, keepdim=True) * 2,
            lambda x: x.argmax(single),
            lambda x: (x > -1).all(single),
            lambda x: (x * 9).long().sum(axis),
        ]
    )
    return Function(reduce), torch.randn(size(rng, high=9), size(rng), size(rng))


def rows(rng):
    shape = size(rng, high=5), size(rng), size(rng, 3) * rng.choice([1, 5])
    layer = rng.choice(
        [nn.Softmax(-1), nn.Softmax(1), nn.LogSoftmax(-1), nn.LayerNorm(shape[-1]), nn.RMSNorm(shape[-1])]
    )
    return layer, torch.randn(shape)


def attention(rng):
    heads, length, width, causal = size(rng, high=6), size(rng), size(rng, 3, 33), rng.random() < 0.5

    def attend(weight, x):
        parts = (x @ weight).unflatten(-1, (3, heads, width)).permute(2, 0, 3, 1, 4)
        return functional.scaled_dot_product_attention(*parts, is_causal=causal).transpose(1, 2).flatten(2)

    return Function(attend, torch.randn(9, 3 * heads * width) / 3), torch.randn(size(rng, high=2), length, 9)


def elementwise(rng):
    shape = size(rng, high=7), size(rng, 2, 33), size(rng, 2)
    change = rng.choice(
        [
            lambda w, x: (x * w).sigmoid().permute(2, 0, 1) + 1,
            lambda w, x: torch.where(x > w, x.exp(), x[:, :1]),
            lambda w, x: torch.cat([x[..., ::2], x.flip(2).erf()], 2),
            lambda w, x: (x * 50).long() // ((w * 3).long().abs() + 1),
            lambda w, x: functional.pad(x, (1, 2, 0, 3), value=0.5).double().cos(),
        ]
    )
    return Function(change, torch.randn(shape[-1])), torch.randn(shape)


def transpose(rng):
    order = rng.choice([(0, 2, 1), (2, 1, 0), (2, 0, 1)])
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.int16])
    image = (torch.randn(size(rng, high=17), size(rng, 7), size(rng, 7)) * 9).to(dtype)
    return Function(lambda x: (x * 2).permute(order).contiguous()), image


# Each with a kind of kernel that it must reach.
FAMILIES = {
    linear: "contraction",
    batched_matmul: "contraction",
    convolution: "contraction",
    winograd: "winograd",
    window: "window",
    reduction: "reduction",
    rows: "rows",
    attention: "attention",
    elementwise: "elementwise",
    transpose: "transpose",
}


def check_family(family, seed, targets):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    modules, inputs = zip(*(family(rng) for _ in range(LAYERS)), strict=True)
    lowered = Lowered(Bundle(modules), inputs)
    expected = lowered.run(lowered.build("reference"), inputs)
    kinds = set()
    for target in targets:
        executable = lowered.build(target=target)
        assert not any(kernel.plain_loops for kernel in executable.kernels)
        kinds |= {kernel.kind for kernel in executable.kernels}
        for threads in (1, 3):
            assert_same(lowered.run(executable, inputs, threads), expected, f"{target}, {threads} threads:")
    return kinds

"""One build serves every size, on tuned kernels."""

import torch
from torch import nn
from torch.export import Dim

from tests.backend.builds import Function, Lowered, assert_same
from tests.backend.layer_families import batch_norm


def check_sizes(module, shapes, axes):
    module = module.eval().requires_grad_(False)
    dynamic = dict.fromkeys(axes, Dim.DYNAMIC)
    example = torch.randn(shapes[0])
    lowered = Lowered(module, [example], ((dynamic,),) if isinstance(module, Function) else (dynamic,))
    executable = lowered.build()
    assert not any(kernel.plain_loops for kernel in executable.kernels)
    instance = executable.bind(lowered.weights, 2)
    for shape in shapes:
        x = torch.randn(shape)
        assert_same(instance(x.numpy()), [module(x)], f"{shape}:")
    return executable


def test_convolution_and_matmul_with_a_dynamic_batch():
    layers = [nn.Conv2d(3, 16, 3, padding=1), batch_norm(16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 63, 21)]
    executable = check_sizes(nn.Sequential(*layers), [(n, 3, 7, 9) for n in (4, 1, 2, 7, 13, 0)], [0])
    tiled = {
        node
        for kernel in executable.kernels
        if kernel.kind in ("contraction", "chain")
        for node in kernel.nodes
    }
    assert {"conv2d", "linear"} <= tiled


def test_convolutions_with_a_dynamic_image():
    layers = [nn.Conv2d(3, 32, 3, 2, 1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.MaxPool2d(3, 2, 1)]
    layers += [nn.Conv2d(32, 32, 3, padding=1, groups=32), nn.Conv2d(32, 5, 1)]
    check_sizes(nn.Sequential(*layers), [(2, 3, 21, 30), (2, 3, 9, 9), (2, 3, 40, 67)], [2, 3])


def test_attention_with_a_dynamic_length():
    def attend(weight, x):
        parts = nn.functional.layer_norm(x @ weight, [72]).unflatten(-1, (3, 2, 12)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(*parts, is_causal=True).transpose(1, 2).flatten(2)

    shapes = [(2, 5, 9), (1, 1, 9), (3, 8, 9), (1, 16, 9), (2, 17, 9), (1, 77, 9)]
    check_sizes(Function(attend, torch.randn(9, 72)), shapes, [0, 1])


def test_every_number_of_rows_finds_its_tiles():
    layers = nn.Sequential(nn.Linear(1100, 300), nn.ReLU(), nn.Linear(300, 70))
    check_sizes(layers, [(n, 1100) for n in (3, *range(20), 97, 251)], [0])


def test_planning_does_not_divide_by_an_empty_size():
    check_sizes(Function(lambda x: x.roll(2, 0) * 2), [(7, 6), (3, 6), (0, 6)], [0])

"""Every operation that the installed PyTorch tags as Core ATen compiles."""

import pytest
import torch

import torchkiln
from tests.frontend.lowering.against_eager import assert_same, randint, randn
from tests.models import Fn
from torchkiln.frontend.lowering.decompositions import DECOMPOSITIONS
from torchkiln.frontend.lowering.rules import rule_for
from torchkiln.frontend.lowering.steps.operators import find

aten = torch.ops.aten

IMAGE = randn(2, 4, 7, 6)


def convolution_backward(transposed):
    def gradients(x, weight):
        options = [2, 1], [1, 2], [1, 2], transposed, [int(transposed), 0], 2
        y = aten.convolution(x, weight, None, *options)
        return aten.convolution_backward(y.cos(), x, weight, [4], *options, [True] * 3)

    return gradients, IMAGE, randn(4, 2, 3, 2)


def average_pool_backward(x):
    options = [3, 2], [2, 2], [1, 0], True, False, None
    return aten.avg_pool2d_backward(aten.avg_pool2d(x, *options).cos(), x, *options)


def max_pool_backward(x):
    options = [3, 3], [2, 2], [1, 1], [1, 1], False
    y, places = aten.max_pool2d_with_indices(x, *options)
    return aten.max_pool2d_with_indices_backward(y, x, *options, places)


def layer_norm_backward(x, weight):
    y, mean, scale = aten.native_layer_norm(x, [6], weight, weight, 1e-5)
    return aten.native_layer_norm_backward(y.cos(), x, [6], mean, scale, weight, weight, [False, True, True])[
        1:
    ]


def group_norm_backward(x, weight):
    y, mean, scale = aten.native_group_norm(x, weight, weight, 2, 4, 42, 2, 1e-5)
    return aten.native_group_norm_backward(y.cos(), x, mean, scale, weight, 2, 4, 42, 2, [True] * 3)


def batch_norm_in_training(x, mean, variance):
    mean, variance = mean.clone(), variance.exp()
    with_statistics = aten._native_batch_norm_legit(x, None, None, mean, variance, True, 0.1, 1e-5)
    return with_statistics, mean, variance, aten._native_batch_norm_legit(x, None, None, True, 0.1, 1e-5)


def from_sizes(function):
    return lambda x: x + function(x), IMAGE


# Those that have no rule or decomposition of ours, and those that no OpInfo entry reaches.
CASES = {
    "_adaptive_avg_pool2d_backward": (aten._adaptive_avg_pool2d_backward, randn(2, 4, 3, 8), IMAGE),
    "_local_scalar_dense": (lambda x: x * aten._local_scalar_dense(x.sum()), IMAGE),
    "_native_batch_norm_legit": (batch_norm_in_training, IMAGE, randn(4), randn(4)),
    "avg_pool2d_backward": (average_pool_backward, IMAGE),
    "col2im": (lambda x: aten.col2im(x, [3, 4], [2, 2], [1, 1], [0, 0], [1, 1]), randn(2, 8, 6)),
    "convolution_backward": convolution_backward(False),
    "convolution_backward, transposed": convolution_backward(True),
    "elu": (aten.elu, IMAGE),
    "embedding_dense_backward": (
        lambda y, ids: aten.embedding_dense_backward(y, ids, 5, 1, True),
        randn(9, 3),
        randint(0, 5, 9),
    ),
    "max_pool2d_with_indices_backward": (max_pool_backward, IMAGE),
    "native_group_norm_backward": (group_norm_backward, IMAGE, randn(4)),
    "native_layer_norm_backward": (layer_norm_backward, IMAGE, randn(6)),
    "nonzero": (lambda x: aten.nonzero(x > 1), IMAGE),
    "randperm": (lambda: torch.randperm(9).sort().values,),
    "resize_": (lambda x: (x.clone().resize_(5, 3), aten.resize(x.mT.exp(), [400])[:336]), IMAGE),
    "sym_is_contiguous": from_sizes(aten.sym_is_contiguous),
    "sym_numel": from_sizes(aten.sym_numel),
    "sym_size": from_sizes(lambda x: aten.sym_size(x, 1)),
    "sym_storage_offset": from_sizes(lambda x: aten.sym_storage_offset(x[1])),
    "sym_stride": from_sizes(lambda x: aten.sym_stride(x, 1)),
    "var": (lambda x: aten.var.dim(x, [1]), IMAGE),
}


def core_operations():
    for name in torch._C._dispatch_get_all_op_names():
        if name.startswith("aten::"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            if torch.Tag.core in op.tags:
                yield op


def test_none_is_missing():
    operations = list(core_operations())
    assert len(operations) > 150
    others = {op._opname for op in operations if not (rule_for(op) or find(DECOMPOSITIONS, op))}
    assert others <= CASES.keys()


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name):
    function, *inputs = CASES[name]
    assert_same(torchkiln.compile(Fn(function), tuple(inputs))(*inputs), function(*inputs))

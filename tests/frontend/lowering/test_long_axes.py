"""Sorts, scans, scatters and reductions at sizes that take their blocked and threaded paths."""

import pytest
import torch
from torch.nn import functional

import torchkiln
from tests.backend.builds import Lowered
from tests.frontend.lowering.against_eager import INF, NAN, assert_same, randint, randn
from tests.models import Fn
from torchkiln.backend.target import TARGETS

AUTO = torch.export.Dim.AUTO
EACH_TARGET = [pytest.param(name, marks=[pytest.mark.slow] * (name == "avx2")) for name in TARGETS]


def with_ties(*shape, dtype=torch.float32):
    x = (randn(*shape) * 20).round().to(dtype)
    for step, number in ((97, NAN), (89, INF), (83, -INF), (7, -0.0)) if x.is_floating_point() else ():
        x.view(-1)[step // 2 :: step * 5] = number
    return x


def orderings(x):
    sorts = x.sort(stable=True), x.sort(dim=0, descending=True, stable=True)
    return *sorts, x.cummax(1), x.cummin(0), (x > 3).nonzero(), (x > 0).cumsum(1)


def scans(x):
    tame = x.nan_to_num(0, 1, -1)
    return tame.cumsum(0), tame.cumsum(1), (tame / 999 + 1).cumprod(1), x.logcumsumexp(1), x.logcumsumexp(0)


def scatters(x, rows):
    x = x.nan_to_num(0, 1, -1)
    spread, columns = rows[:, None].expand(x.shape), x.abs().long() % x.shape[1]
    return (
        x.index_add(0, rows, x * 2),
        x.index_put((rows - x.shape[0],), x[:1], accumulate=True),
        x.index_copy(0, rows, x[rows]),
        x.scatter_reduce(0, spread, x, "amax", include_self=False),
        x.scatter_add(1, columns, x),
    )


def whole(x):
    tame = x.nan_to_num(0, 1, -1)
    return tame.sum(), tame.long().sum(), x.amax(), tame.argmin(), x.isinf().any(), tame.view(-1, 2).sum(0)


def model_of(function, target, *example):
    lowered = Lowered(Fn(function), example, (tuple(dict.fromkeys(range(x.dim()), AUTO) for x in example),))
    executable = lowered.build(target=target, threads=3)
    return [lowered.model(executable, threads) for threads in (1, 3)]


def check(models, function, *inputs):
    alone, shared = (model(*inputs) for model in models)
    torch.testing.assert_close(shared, alone, rtol=0, atol=0, equal_nan=True)
    assert_same(alone, function(*inputs))


@pytest.mark.parametrize("target", EACH_TARGET)
def test_each_target_and_thread_count_gives_eagers_values(target):
    def function(x, rows):
        return orderings(x), scans(x), scatters(x, rows)

    models = model_of(function, target, with_ties(200, 300), randint(0, 200, 200))
    for shape in ((2, 2), (3, 48), (49, 5), (7, 1100), (2100, 19)):
        check(models, function, with_ties(*shape), randint(0, shape[0], shape[0]))


@pytest.mark.parametrize("target", EACH_TARGET)
def test_whole_tensors_are_reduced_in_parts(target):
    lowered = Lowered(Fn(whole), [x := with_ties(301, 1002)])
    executable = lowered.build(target=target)
    check([lowered.model(executable, threads) for threads in (1, 3)], whole, x)


def test_parts_of_a_dynamic_length():
    def function(x):
        return x.sum(), x.amin(), x.argmax()

    models = model_of(function, None, torch.ones(100_000))
    for length in (2, 4095, 4096, 50_001):
        check(models, function, randint(-9, 9, length).float())


def test_keys_of_every_type_span_their_range():
    def function(*keys):
        return [x.sort(descending=True, stable=True) for x in keys], [x.topk(3).values for x in keys]

    bits = randint(-(2**63), 2**63 - 1, 2, 400)
    bits[0, :2] = torch.tensor([-(2**63), 2**63 - 1])
    kinds = torch.int64, torch.float64, torch.int32, torch.bfloat16, torch.uint8
    keys = [bits.view(kind) for kind in kinds]
    found, expected = torchkiln.compile(Fn(function), tuple(keys))(*keys), function(*keys)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_empty_axes():
    def function(x):
        rows = x.new_zeros(x.shape[0], dtype=torch.int64)
        return x.sort(1), x.cumsum(0), x.cummax(1), x.nonzero(), x.index_add(0, rows, x), x.logcumsumexp(1)

    compiled = torchkiln.compile(Fn(function), (randn(5, 9),), dynamic_shapes=(({0: AUTO, 1: AUTO},),))
    for shape in ((0, 9), (5, 0), (1, 1)):
        assert_same(compiled(randn(*shape)), function(randn(*shape)))


@pytest.mark.parametrize("threads", [1, 3])
def test_the_first_of_many_bad_positions_is_named(threads):
    x, positions = randn(300, 400), randint(0, 400, 300, 400)
    compiled = torchkiln.compile(Fn(lambda x, at: x.scatter_add(1, at, x)), (x, positions), threads=threads)
    positions[170, 3], positions[299, 399] = 10**12, -1
    with pytest.raises(torchkiln.TorchKilnError, match=f"index {10**12} is out of range for size 400"):
        compiled(x, positions)


def test_transposed_convolutions_with_merged_and_separate_phases():
    shapes = [
        (4, 2, 1, 0, 1),
        (6, 3, 4, 2, 1),
        (2, 2, 0, 1, 1),
        (3, 2, 1, 1, 1),
        (4, 2, 3, 0, 2),
        (1, 3, 0, 2, 1),
    ]

    def function(x, weights):
        results = []
        for size, stride, padding, extra, gap in shapes:
            options = {"stride": stride, "padding": padding, "output_padding": extra, "dilation": gap}
            results.append(functional.conv_transpose2d(x, weights[..., :size, :size], **options))
        return results, functional.conv_transpose1d(x[:, :, 0], weights[:, :, 0], stride=2, padding=3)

    x, weights = randint(-4, 5, 2, 3, 7, 9).float(), randint(-3, 4, 3, 5, 6, 6).float()
    assert_same(torchkiln.compile(Fn(function), (x, weights))(x, weights), function(x, weights))

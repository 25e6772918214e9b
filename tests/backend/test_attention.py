"""The attention kernel against eager: each spelling, both of its forms, and what lies behind a mask."""

import math

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

from tests.backend.builds import Function, Lowered, assert_same
from torchkiln.backend.runtime.frame import Word
from torchkiln.backend.runtime.frame_code import Frame, Workspace

QUERIES, KEYS = 21, 23
LENGTHS = [(1, 1), (1, 200), (3, 65), (8, 16), (17, 5), (48, 64), (70, 130), (210, 150)]
LOWEST = torch.finfo(torch.float32).min


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def operands(queries, keys, heads=4, shared=2, width=24, columns=20, dtype=torch.float32):
    shapes = (heads, queries, width), (shared, keys, width), (shared, keys, columns)
    return [torch.randn(2, *shape, dtype=dtype) for shape in shapes]


def dots(q, k):
    return q @ k.repeat_interleave(2, 1).transpose(-1, -2)


def averaged(scores, v):
    return scores.softmax(-1) @ v.repeat_interleave(2, 1)


def lower_triangle(queries, keys):
    return torch.ones(queries, keys, dtype=torch.bool).tril(max(0, keys - queries))


def with_empty_row(queries, keys):
    return lower_triangle(queries, keys) & (torch.arange(queries) != queries // 2).unsqueeze(1)


# Each function, and how to make its mask.
SPELLINGS = {
    "causal": (lambda q, k, v, _: attend(q, k, v, is_causal=True, enable_gqa=True), lower_triangle),
    "boolean": (lambda q, k, v, mask: attend(q, k, v, mask, enable_gqa=True), with_empty_row),
    "filled": (
        lambda q, k, v, mask: averaged((dots(q, k) / 5).masked_fill(~mask, -math.inf), v),
        with_empty_row,
    ),
    "capped_with_lowest": (
        lambda q, k, v, mask: averaged((dots(q, k) / 8).tanh() * 8 + mask, v),
        lambda queries, keys: torch.where(
            with_empty_row(queries, keys), torch.randn(4, queries, keys), LOWEST
        ),
    ),
}


def is_fused(executable):
    return [kernel.kind for kernel in executable.kernels].count("attention") == 1


def dynamic_build(function, inputs, target=None):
    axes = [{n: Dim.DYNAMIC for n, size in enumerate(x.shape) if size in (QUERIES, KEYS)} for x in inputs]
    lowered = Lowered(Function(function), inputs, (tuple(axes),))
    executable = lowered.build(target=target)
    assert is_fused(executable)
    return executable.bind(lowered.weights, 2)


def assert_as_eager(instance, function, inputs, label=""):
    assert_same(instance(*(x.numpy() for x in inputs)), [function(*inputs)], label)


@pytest.mark.parametrize(
    ("spelling", "target"), list(zip(SPELLINGS, ("avx2", "avx512", "portable", "avx512"), strict=True))
)
def test_any_lengths_in_one_build(spelling, target):
    function, mask = SPELLINGS[spelling]
    instance = dynamic_build(function, [*operands(QUERIES, KEYS), mask(QUERIES, KEYS)], target)
    for lengths in LENGTHS:
        assert_as_eager(instance, function, [*operands(*lengths), mask(*lengths)], str(lengths))


def test_what_is_not_finite_spreads_from_behind_a_mask():
    def function(q, k, v, mask):
        return averaged(dots(q, k) + mask, v)

    instance = dynamic_build(function, [*operands(QUERIES, KEYS), torch.zeros(QUERIES, KEYS)])
    for queries in (1, 60):
        for operand, value in ((0, math.nan), (1, math.inf), (1, math.nan), (2, math.inf), (2, math.nan)):
            inputs = [*operands(queries, 200), torch.zeros(queries, 200)]
            inputs[0].abs_()  # so that an infinite key scores +inf
            inputs[3][:, 30:] = -math.inf
            inputs[operand][0, 0, -1, 3] = value
            assert function(*inputs).isnan().any()
            assert_as_eager(instance, function, inputs, f"{queries} queries, {value} in operand {operand}")


@pytest.mark.parametrize(("queries", "width", "dtype"), [(1, 160, torch.float32), (20, 9, torch.float64)])
def test_static_sizes(queries, width, dtype):
    inputs = operands(queries, 70, heads=2, width=width, columns=width + 1, dtype=dtype)
    lowered = Lowered(Function(attend), inputs)
    executable = lowered.build()
    assert [kernel.kind for kernel in executable.kernels] == ["attention"]
    assert_same(lowered.run(executable, inputs), [attend(*inputs)])


def test_half_precision_is_read_where_it_lies():
    def function(q, k, v):
        return attend(q, k, v, enable_gqa=True)

    inputs = operands(1, 70, dtype=torch.bfloat16)
    lowered = Lowered(Function(function), inputs)
    executable = lowered.build()
    assert [kernel.kind for kernel in executable.kernels] == ["attention"]
    exact = function(*(x.float() for x in inputs))
    torch.testing.assert_close(lowered.model(executable, 2)(*inputs), exact.bfloat16())


def test_results_do_not_depend_on_the_threads():
    function, mask = SPELLINGS["boolean"]
    inputs = [*operands(100, 100), mask(100, 100)]
    lowered = Lowered(Function(function), inputs)
    one, many = (lowered.run(lowered.build(threads=n), inputs, min(n, 2))[0] for n in (1, 32))
    assert (one == many).all()


def test_weights_that_are_returned_are_stored():
    def function(q, k, v):
        weights = (q @ k.transpose(-1, -2)).softmax(-1)
        return weights @ v, weights

    inputs = operands(20, 30, heads=2)
    lowered = Lowered(Function(function), inputs)
    assert_same(lowered.run(lowered.build(), inputs), function(*inputs))


def test_memory_is_linear_in_the_length():
    def function(x):
        positions = torch.arange(x.shape[2])
        return attend(x, x, x, positions <= positions.unsqueeze(1))

    instance = dynamic_build(function, [torch.randn(1, 2, KEYS, 16)])
    frame = Frame(instance._code, Workspace())
    frame.plan([1, 2, 8192, 16])
    assert 0 < frame.words[Word.WORKSPACE_BYTES] < 8192 * 8192 // 100

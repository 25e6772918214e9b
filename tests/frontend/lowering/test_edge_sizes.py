"""Dynamic sizes at which a tensor is empty, or at which eager takes a special case.

Calls go to `_bound`, the first build, so that no other version can be compiled for them.
"""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchkiln
from benchmarks.opinfo.guard_pages import guard_pages
from tests.frontend.lowering.against_eager import assert_same, randn
from tests.models import Fn
from torchkiln.backend.options import PIPELINES

AUTO = torch.export.Dim.AUTO


def dynamic(function, *inputs, axes=(0,), **options):
    shapes = (tuple(dict.fromkeys(axes, AUTO) for _ in inputs),)
    compiled = torchkiln.compile(Fn(function), inputs, dynamic_shapes=shapes, **options)
    assert "?x" in compiled.ir("tosa") or "x?" in compiled.ir("tosa")
    return compiled


def from_rows(x):
    rows = x.shape[0]
    prefix, alternate = torch.ones(8, 3), torch.ones(3, 20)
    prefix[:rows] = x
    alternate[:, : 2 * rows : 2] = x.T
    scattered = torch.ones(8, 3).masked_scatter(torch.arange(8)[:, None] < rows, x)
    picked = x[torch.arange(rows)], x.gather(0, torch.zeros_like(x, dtype=torch.int64))
    return prefix, alternate, scattered, picked, x.var(0), x.mean(0), x.flip(0), x.sort(0)[0], x.T @ x


@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_tensor_that_may_be_empty_is_never_read(pipeline):
    compiled = dynamic(from_rows, randn(5, 3), pipeline=pipeline)
    for rows, at_end in itertools.product((0, 1, 2, 7), (False, True)):
        with guard_pages(compiled, at_end):
            assert_same(compiled._bound(randn(rows, 3)), from_rows(randn(rows, 3)))


PAIR = torch.zeros(2, 1, dtype=torch.int64)
OUT_OF_BOUNDS = {
    "replicate": (lambda x: F.pad(x.T, (1, 1), "replicate"), 0),
    "nearest": (lambda x: F.interpolate(x.T[None], 4), 0),
    "linear": (lambda x: F.interpolate(x.T[None], 4, mode="linear"), 0),
    "grid": (lambda x: F.grid_sample(x[None, None], torch.zeros(1, 1, 1, 2), align_corners=True), 0),
    "gather": (lambda x: x.gather(1, PAIR), 1),
    "scatter": (lambda x: x.scatter(1, PAIR, 1.0), 1),
    "scatter_source": (lambda x: torch.ones(2, 3).scatter(1, PAIR, x), 1),
}


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_the_code_itself_refuses_a_size_that_it_would_overrun(pipeline):
    """The call's contract is bypassed: its trial in eager is not what keeps the code in bounds."""

    def model(*inputs):
        return [function(x) for (function, _), x in zip(OUT_OF_BOUNDS.values(), inputs, strict=True)]

    good = [randn(5, 3) for _ in OUT_OF_BOUNDS]
    compiled = dynamic(model, *good, pipeline=pipeline)
    for place, (_, rows) in enumerate(OUT_OF_BOUNDS.values()):
        with guard_pages(compiled, True), pytest.raises(torchkiln.TorchKilnError, match=f"size {rows}"):
            compiled._bound.run([*good[:place], randn(rows, 3), *good[place + 1 :]])
    assert_same(compiled(*good), model(*good))


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_the_operands_of_a_write_broadcast_at_run_time(pipeline):
    def model(rows, columns, values):
        return torch.ones(9, 9).index_put((rows, columns), values)

    def inputs(rows, columns, values):
        return torch.arange(rows), torch.arange(columns) + 1, randn(values)

    compiled = dynamic(model, *inputs(4, 4, 4), pipeline=pipeline)
    with guard_pages(compiled, True):
        for sizes in (6, 6, 6), (6, 6, 1), (1, 5, 5), (5, 1, 1):
            assert_same(compiled._bound(*inputs(*sizes)), model(*inputs(*sizes)))
        for sizes in (6, 6, 3), (3, 6, 6), (3, 3, 6):
            with pytest.raises(torchkiln.TorchKilnError, match="size"):
                compiled._bound(*inputs(*sizes))


def resized(x):
    modes = [("nearest", {}), ("nearest-exact", {}), ("bilinear", {}), ("bicubic", {})]
    modes += [("bilinear", {"antialias": True}), ("bilinear", {"align_corners": True})]
    images = [F.interpolate(x, None, scale, mode, **more) for scale in (1.2, 2.2) for mode, more in modes]
    lines = [F.interpolate(x[0], None, 1.2, mode) for mode in ("nearest", "linear")]
    volumes = [F.interpolate(x[None], None, 1.2, mode) for mode in ("nearest", "trilinear")]
    return images, lines, volumes, F.interpolate(x.double(), None, 2.2)


def test_resizing_where_a_size_turns_out_kept_or_doubled():
    compiled = dynamic(resized, randn(1, 2, 11, 12), axes=(2, 3))
    for size in (2, 3), (4, 4), (5, 6), (4, 54), (4, 55), (3, 105), (3, 106):
        torch.testing.assert_close(
            compiled._bound(randn(1, 2, *size)), resized(randn(1, 2, *size)), rtol=1e-4, atol=1e-4
        )


def test_nearest_resizing_of_a_channels_last_tensor():
    def model(image, volume):
        return [F.interpolate(x.movedim(-1, 1), scale_factor=2.2) for x in (image, volume)]

    inputs = randn(1, 4, 70, 4), randn(1, 3, 4, 4, 5)
    assert_same(torchkiln.compile(Fn(model), inputs)(*inputs), model(*inputs))


def test_losses_whose_stock_decompositions_fail_on_dynamic_sizes():
    def model(x, targets):
        return F.hinge_embedding_loss(x, targets), F.multilabel_margin_loss(x, targets, reduction="none")

    compiled = dynamic(model, randn(4, 3), torch.ones(4, 3, dtype=torch.int64))
    inputs = randn(2, 3), torch.tensor([[1, -1, 1], [2, 0, -1]])
    assert_same(compiled._bound(*inputs), model(*inputs))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nearest_resizing_picks_eagers_pixels_between_any_two_sizes(dtype):
    def model(x, like):
        return [
            F.interpolate(image, (*image.shape[2:-1], like.shape[0]), mode=mode)
            for image in (x[None, None], x[None, None, None])
            for mode in ("nearest", "nearest-exact")
        ]

    compiled = dynamic(model, randn(5, dtype=dtype), randn(7))
    for old, new in itertools.product(range(2, 50), [*range(2, 50), 130, 141]):
        inputs = torch.arange(old, dtype=dtype), torch.empty(new)
        assert all(map(torch.equal, compiled._bound(*inputs), model(*inputs))), (old, new)


class Ramps(nn.Module):
    def forward(self, x):
        n = x.shape[0]
        whole = torch.linspace(0, 20, steps=n, dtype=torch.int64)
        return x + torch.linspace(-1, 1, n), whole, torch.logspace(-1, 2, n, 3.0)


@pytest.mark.parametrize("convert", [lambda module: module, torch.jit.script], ids=["module", "script"])
def test_linspace_of_a_dynamic_length(convert):
    compiled = torchkiln.compile(convert(Ramps()), (randn(9),), dynamic_shapes={"x": [0]})
    for length in 0, 1, 2, 5, 38:
        assert_same(compiled._bound(randn(length)), Ramps()(randn(length)))

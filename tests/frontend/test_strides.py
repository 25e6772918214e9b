"""`as_strided` sees the memory that eager would, or the call is refused."""

import pytest
import torch

import torchkiln
from tests.frontend.lowering.against_eager import assert_same, randn
from tests.models import Fn

X = randn(4, 6)


def windows(x):
    changed = x * 2
    changed.as_strided((3,), (7,), 1).zero_()
    return (
        x.as_strided((3, 4), (2, 1), 1),
        x[1:, 2:].as_strided((2, 2), (6, 3)),  # from the view's own start, and beyond the view
        x[2].as_strided((5,), (2,), 0),
        x.t().exp().as_strided((4, 2), (1, 5)),  # elementwise results keep their operand's layout
        x.t().contiguous().as_strided((4, 2), (1, 5)),
        x.as_strided_scatter(x[:2, :2], (2, 2), (1, 8), 3),
        changed,
    )


@pytest.mark.parametrize("x", [X, X.t().contiguous().t()], ids=["rows", "columns"])
def test_matches_eager(x):
    assert_same(torchkiln.compile(Fn(windows), (x,))(x), windows(x))


def test_frames_of_a_dynamic_length_from_a_saved_export(tmp_path):
    model = Fn(lambda x: x[1:].as_strided((2, x.shape[1] - 2, 3), (x.stride(0), 1, 1)))
    exported = torch.export.export(model, (X,), dynamic_shapes=(({1: torch.export.Dim.AUTO},),))
    torch.export.save(exported, tmp_path / "frames.pt2")
    assert_same(torchkiln.compile(tmp_path / "frames.pt2")(randn(4, 11)), model(randn(4, 11)))


def test_an_input_that_lies_otherwise_gets_another_version_or_is_refused():
    model = Fn(lambda x: x.as_strided((3,), (2,), 1))
    compiled, columns = torchkiln.compile(model, (X,)), X.t().contiguous().t()
    assert_same(compiled(columns), model(columns))
    with pytest.raises(torchkiln.TorchKilnError, match=r"as_strided.* at .*lies in memory"):
        compiled(randn(5, 6)[1:])

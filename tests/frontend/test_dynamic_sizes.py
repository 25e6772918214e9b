import pytest
import torch
from torch import nn
from torch.export import Dim

from tests import models
from tests.frontend.interpreted import Interpreted
from tests.models import Fn
from torchkiln._errors import TorchKilnError


class Two(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


@pytest.fixture(params=["module", "archive"])
def dynamic(request, tmp_path):
    def make(model, args, shapes):
        if request.param == "module":
            return Interpreted(model, args, None, shapes)
        torch.export.save(torch.export.export(model, args, dynamic_shapes=shapes), tmp_path / "model.pt2")
        return Interpreted(tmp_path / "model.pt2", args)

    return make


def test_ranges_and_shared_sizes_are_enforced(dynamic):
    rows = Dim("rows", min=3, max=8)
    captured = dynamic(
        Two(lambda x, y: (x + y, x.size(0))), (torch.ones(4, 2), torch.ones(4, 2)), ({0: rows}, {0: rows})
    )
    captured.check(torch.randn(8, 2), torch.randn(8, 2))
    for message, first, second in [
        ("at most 8, got 9", 9, 9),
        ("at least 3, got 2", 2, 2),
        ("to be 5, .* got 4", 5, 4),
    ]:
        with pytest.raises(TorchKilnError, match=message):
            captured(torch.ones(first, 2), torch.ones(second, 2))


def test_a_derived_size_is_solved_for(dynamic):
    shapes = {"x": {0: 2 * Dim("half", max=50)}, "y": None}
    captured = dynamic(Two(lambda x, y: x.view(-1, 2) * y), (torch.ones(6), torch.ones(2)), shapes)
    captured.check(torch.randn(10), torch.randn(2))
    with pytest.raises(TorchKilnError, match=r"x\.size\(0\) % 2\) == 0, got .* \[7\]"):
        captured(torch.ones(7), torch.ones(2))


def test_a_branch_on_a_size_leaves_a_guard(dynamic):
    model = Fn(lambda x: x * 2 if x.size(0) % 3 else x)
    captured = dynamic(model, (torch.ones(4),), (({0: Dim.AUTO},),))
    captured.check(torch.randn(5))
    with pytest.raises(TorchKilnError, match=r"args_0\.size\(0\).*3.*\[6\]"):
        captured(torch.ones(6))


def test_a_squeeze_that_would_change_the_rank_is_refused(dynamic):
    captured = dynamic(Fn(lambda x: x.squeeze()), (torch.ones(4, 1, 2),), (({0: Dim.AUTO},),))
    captured.check(torch.randn(3, 1, 2))
    with pytest.raises(TorchKilnError, match=r"\[1, 1, 2\]"):
        captured(torch.ones(1, 1, 2))


def test_a_branch_on_size_one_is_not_frozen():
    captured = Interpreted(
        Fn(lambda x: x * 2 if x.size(0) == 1 else x + 0), (torch.ones(4),), None, {"args_0": [0]}
    )
    captured.check(torch.randn(7))
    with pytest.raises(TorchKilnError, match="when axis 0 of 'args_0' is 1"):
        captured(torch.ones(1))


@pytest.mark.parametrize("form", ["module", "torchscript", "fx"])
def test_listed_axes_are_dynamic_even_from_an_example_of_size_one(tmp_path, form):
    model, args = models.transformer()
    source = model if form == "module" else models.save(model, args, tmp_path / "model.pt", form)
    captured = Interpreted(source, args, None, {"ids": [0, 1], "mask": [0, -1]})
    assert captured.program.notes == ()
    for shape in [(1, 7), (3, 11), (2, 1)]:
        captured.check(torch.randint(50, shape), torch.ones(shape, dtype=torch.int64))


def test_an_axis_that_cannot_vary_stays_fixed_with_a_note():
    model, args = models.mlp()
    assert (
        "Axis 1 of 'input' stays fixed at 8"
        in Interpreted(model, args, None, {"input": [0, 1]}).program.notes[0]
    )
    exported = Interpreted(torch.export.export(model, args), args, None, {"input": [0]})
    assert "it was exported so" in exported.program.notes[0]


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": [0]}, r"among \['input'\], got \['x'\]"),
        ({"input": [2]}, "below its rank, 2, got 2"),
        ({"input": "batch"}, "a list of axes"),
        ((None, None), "1 entries"),
        ({"input": {1: Dim("width")}}, "does not admit"),
    ],
)
def test_bad_dynamic_shapes_are_explained(shapes, message):
    with pytest.raises(TorchKilnError, match=message):
        Interpreted(*models.mlp(), None, shapes)


def test_a_dynamic_export_can_be_specialised():
    model, args = models.convnet()
    exported = torch.export.export(model, args, dynamic_shapes=({0: Dim("batch")},))
    images = torch.randn(5, 3, 12, 12)
    captured = Interpreted(exported, (images,), static=True)
    assert captured.program.signature.inputs[0].shape == (5, 3, 12, 12)
    assert captured.operations[0].meta["origin"].module == "stem"
    torch.testing.assert_close(captured(images), model(images))


def test_a_dynamic_integer_is_fixed_at_the_given_value():
    exported = torch.export.export(Two(torch.mul), (torch.ones(2), 3), dynamic_shapes=(None, Dim.DYNAMIC))
    captured = Interpreted(exported, (torch.ones(2), 5))
    assert captured(torch.ones(2), 5).tolist() == [5, 5]
    with pytest.raises(TorchKilnError, match="to be 5, got 3"):
        captured(torch.ones(2), 3)

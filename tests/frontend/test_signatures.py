import collections
import dataclasses

import numpy as np
import pytest
import torch
from torch import nn

from tests import models
from tests.frontend.interpreted import Interpreted
from tests.models import Fn
from torchkiln._errors import TorchKilnError

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Scores:
    best: torch.Tensor
    rest: object = None


class Nested(nn.Module):
    def forward(self, batch, axis, *, scale=1.0, extra=None, mask=None):
        total = (batch["right"] - 2 * batch["left"][0]).sum(axis) * scale * mask
        return {"total": total, "cache": ((total + 1,), None), "axis": axis, "again": [total]}


def nested_call():
    batch = {"right": torch.randn(2, 3), "left": [torch.randn(2, 3)]}
    return (batch, 1), {"mask": torch.rand(2), "scale": 0.5, "extra": None}


@pytest.fixture(params=["module", "export"])
def nested(request, tmp_path):
    source = Nested()
    if request.param == "export":
        torch.export.save(torch.export.export(source, *nested_call()), tmp_path / "model.pt2")
        source = tmp_path / "model.pt2"
    return Interpreted(source, *nested_call())


def test_arguments_bind_by_name_and_key(nested):
    (batch, axis), kwargs = nested_call()
    assert [spec.name for spec in nested.program.signature.inputs] == ["batch_right", "batch_left_0", "mask"]
    assert len(nested.program.results) == 2
    result = nested(axis=axis, batch=dict(reversed(batch.items())), **dict(reversed(kwargs.items())))
    torch.testing.assert_close(result, Nested()(batch, axis, **kwargs))


def test_a_call_that_differs_is_refused(nested):
    (batch, axis), kwargs = nested_call()
    for message, args, changes in [
        ("'axis' to be 1, got 0", (batch, 0), {}),
        ("'axis' to be 1, got True", (batch, True), {}),
        ("'scale' to be 0.5, got 0.25", (batch, axis), {"scale": 0.25}),
        ("'extra' to be None, got a tensor", (batch, axis), {"extra": torch.ones(2)}),
        ("'mask' to be a tensor, got None", (batch, axis), {"mask": None}),
        ("'mask' to be float32, got int64", (batch, axis), {"mask": torch.arange(2)}),
        (r"'mask' to have shape \[2\], got \[2, 1\]", (batch, axis), {"mask": torch.ones(2, 1)}),
        ("'mask' to be on the CPU", (batch, axis), {"mask": torch.ones(2, device="meta")}),
        ("'mask' to be a tensor, got an object of type ndarray", (batch, axis), {"mask": np.ones(2)}),
        (r"keys \['right', 'left'\], got a dict with keys \['right'\]", ({"right": 1}, axis), {}),
        (r"Expected 5 input\(s\).*got 4", (batch,), {}),
        ("got 6 .*typo", (batch, axis), {"typo": 1}),
    ]:
        with pytest.raises(TorchKilnError, match=message):
            nested(*args, **kwargs | changes)


def test_a_numpy_scalar_stands_for_the_number_that_it_equals(nested):
    (batch, _), kwargs = nested_call()
    nested.check(batch, np.int64(1), **kwargs | {"scale": np.float32(0.5)})
    with pytest.raises(TorchKilnError, match=r"'scale' to be 0\.5"):
        nested(batch, 1, **kwargs | {"scale": np.float32(0.1)})


def test_results_keep_their_classes():
    model = Fn(lambda x: (Pair(x + 1, 2.5), Scores(x.amax())))
    pair, scores = Interpreted(model, (torch.ones(2),))(torch.arange(2.0))
    assert (pair.first.tolist(), pair.second, scores.best.item(), scores.rest) == ([1, 2], 2.5, 1, None)


def test_one_tensor_given_twice_is_still_two_inputs():
    x = torch.ones(3)
    Interpreted(Fn(torch.sub), (x, x)).check(torch.randn(3), torch.randn(3))


def test_weights_are_read_again_tied_once_and_not_only_from_the_state_dict():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.head, self.unused = (
                nn.Embedding(5, 3),
                nn.Linear(3, 5, bias=False),
                nn.Linear(1, 1),
            )
            self.head.weight = self.embed.weight
            self.register_buffer("scale", torch.rand(3), persistent=False)
            self.offset = torch.rand(5)

        def forward(self, ids):
            return self.head(self.embed(ids) * self.scale) + self.offset + torch.tensor([1.0, 2, 3, 4, 5])

    model, ids = Tied(), torch.tensor([4, 0])
    captured = Interpreted(model, (ids,))
    assert len(captured.program.weights) == 4
    model.head.weight = model.embed.weight = nn.Parameter(torch.randn(5, 3))
    model.scale, model.offset = torch.rand(3), torch.rand(5)
    captured.check(ids)


@pytest.mark.parametrize("form", ["module", *models.FORMATS])
@pytest.mark.parametrize(
    "args", [(), (torch.ones(2, 8), torch.ones(1)), (torch.ones(2, 7),), (torch.ones(2, 8).long(),)]
)
def test_wrong_inputs_say_what_was_expected_and_what_came(tmp_path, form, args):
    model, right = models.mlp()
    source = model if form == "module" else models.save(model, right, tmp_path / "model.pt2", form)
    with pytest.raises(TorchKilnError, match=r"Expected .*(got|was given)") as raised:
        Interpreted(source, args)
    assert raised.value.code in ("bad_input", "model_raised")


def test_a_model_that_raises_is_told_from_one_that_cannot_be_captured():
    def raises(x):
        raise ValueError("no such mode")

    with pytest.raises(TorchKilnError, match="raised ValueError: no such mode"):
        Interpreted(Fn(raises), (torch.ones(2),))
    with pytest.raises(TorchKilnError, match=r"test_signatures\.py.*could not be captured"):
        Interpreted(Fn(lambda x: torch.from_numpy(np.sort(x.numpy()))), (torch.ones(2),))


def test_a_python_branch_on_data_is_refused_with_its_line():
    def branches(x):
        if x.sum() > 0:
            return x
        return -x

    with pytest.raises(TorchKilnError, match=r"test_signatures\.py:\d+: if x\.sum\(\) > 0:") as raised:
        Interpreted(Fn(branches), (torch.ones(2),))
    assert raised.value.code == "unsupported_operation"

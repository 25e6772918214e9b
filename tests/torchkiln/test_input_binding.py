import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from tests import models
from torchkiln import TorchKilnError
from torchkiln._inputs.binding import choose_call
from torchkiln._inputs.generated import variations
from torchkiln._schemas.options import TRIAL_KINDS, Limits, parse_options
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.program.structure import Call

X, Y = np.ones((2, 3), np.float32), np.full((2, 3), 2, np.float32)


def exported(model, args):
    return adopt(torch.export.export(model, args))


@pytest.fixture(scope="module")
def two():
    return exported(*models.two_inputs())


@pytest.fixture
def choose(tmp_path):
    """`content` is what JSON should hold, or a function that writes the file."""

    def choose(model, content=None, **options):
        path = None if content is None else tmp_path / "inputs.npz"
        if callable(content):
            content(path)
        elif path:
            path.write_text(json.dumps(content, default=np.ndarray.tolist))
        return choose_call(model, path, parse_options(options), Limits(max_tensor_mb=1))

    return choose


def result(model, call):
    return model.eager(*call.args, **call.kwargs)


def safetensors_of(**arrays):
    return lambda path: safetensors.torch.save_file({k: torch.from_numpy(v) for k, v in arrays.items()}, path)


@pytest.mark.parametrize(
    "content",
    [
        [X, Y],
        [X.astype(int), Y.astype(int)],
        {"y": Y, "x": X},
        lambda path: np.savez(path, X, Y),
        lambda path: np.savez(path, X, y=Y),
        lambda path: np.savez(path, arr_1=Y, arr_0=X),
        lambda path: torch.save([torch.tensor(X, requires_grad=True), torch.tensor(Y)], path),
        safetensors_of(y=Y, x=X),
        safetensors_of(input_10=Y, input_9=X),
    ],
)
def test_entries_bind_by_name_or_in_order(choose, two, content):
    call, notes = choose(two, content)
    torch.testing.assert_close(result(two, call)["sum"], torch.full((2, 3), 5.0))
    assert notes == []


def test_foreign_names_bind_in_order_with_a_note(choose, two):
    call, notes = choose(two, {"b": X, "a": Y})
    assert result(two, call)["sum"][0, 0] == 5
    assert "b as x, a as y" in notes[0]


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ([X], r"takes 2 inputs \(x: float32\[2, 3\], y: float32\[2, 3\]\), but 1 came, without y"),
        ([X, X, X], "takes 2 inputs.*3 came"),
        ({"x": X, "why": Y}, "no input named 'why'. It takes x: "),
        (safetensors_of(b=X, a=Y), "no input named 'a', 'b'"),
        ([X, Y.T], r"y: float32\[2, 3\], but an input of shape \[3, 2\]"),
        (lambda path: np.savez(path, X, Y.astype(int)), "'y' must be float32, but int64 came"),
        (lambda path: np.savez(path, X, Y.astype(float) * 1e300), "too large for float32"),
        ([X, None], "'y' must be a tensor"),
    ],
)
def test_a_mismatch_says_what_was_expected_and_what_came(choose, two, content, said):
    with pytest.raises(TorchKilnError, match=said):
        choose(two, content)


@pytest.mark.parametrize("make", [exported, lambda *example: adopt(torch.jit.trace(*example))])
def test_float64_is_cast_with_a_note(choose, make):
    model = make(*models.mlp())
    call, notes = choose(model, lambda path: np.savez(path, np.ones((2, 8))))
    assert result(model, call).dtype == torch.float32
    assert "cast from float64 to float32" in notes[0]


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.linear = nn.Embedding(5, 2), nn.Linear(2, 2)

    def forward(self, ids, x, scale: float = 1.0):
        return (self.table(ids) + self.linear(x)) * scale


@pytest.mark.parametrize("convert", [torch.jit.script, torch.fx.symbolic_trace])
def test_whole_numbers_become_what_an_untyped_model_needs(choose, convert):
    module = Lookup()
    model = adopt(convert(module))
    call, _ = choose(model, [[4], [[1, 2]], 3])
    torch.testing.assert_close(
        result(model, call), module(torch.tensor([4]), torch.tensor([[1.0, 2.0]]), 3.0)
    )


def test_nested_arguments_bind_by_key_or_as_they_were_saved(choose):
    class Nested(nn.Module):
        def forward(self, batch, scale):
            return (batch["left"] - batch["right"]) * scale

    args = {"left": torch.tensor(X), "right": torch.tensor(Y)}, 3
    model = exported(Nested(), args)
    for content in ({"right": Y, "left": X}, lambda path: torch.save(args, path)):
        assert result(model, choose(model, content)[0])[0, 0] == -3


def test_without_a_file_saved_examples_come_before_specs(choose, two):
    call, notes = choose(two, input_specs=[{"shape": [1]}])
    assert call is two.examples
    assert "input_specs was not used" in notes[0]


def test_specs_are_filled_from_the_seed_with_both_bounds(choose):
    model = adopt(torch.fx.symbolic_trace(models.TwoInputs()))
    specs = [{"shape": [500], "dtype": "int64", "low": 3, "high": 5}, {"shape": [500], "low": -2, "high": -1}]
    first, again, other = (choose(model, input_specs=specs, seed=seed)[0].args for seed in (1, 1, 2))
    assert set(first[0].tolist()) == {3, 4, 5}
    assert first[1].dtype == torch.float32 and -2 <= first[1].min() < first[1].max() <= -1
    assert torch.equal(first[1], again[1]) and not torch.equal(first[1], other[1])


@pytest.mark.parametrize(
    ("specs", "said"),
    [
        (None, "no inputs came"),
        ([{"shape": [2**40]}], "TORCHKILN_MAX_TENSOR_MB"),
        ([{"shape": [0, 2**62, 2**62]}], "no tensor can have"),
        ([{"shape": [1], "dtype": "uint8", "high": 300}], "uint8 holds whole numbers from 0 to 255"),
    ],
)
def test_unusable_specs_are_refused(choose, specs, said):
    with pytest.raises(TorchKilnError, match=said):
        choose(adopt(models.mlp()[0]), input_specs=specs)


def test_trials_vary_floats_and_keep_indices_valid():
    x, ids = torch.randn(50), torch.tensor([3, 9, 4, 4])
    tried = dict(variations(Call((x, 7), {"ids": ids}), parse_options({"trials": TRIAL_KINDS})))
    assert len(tried) == 8
    assert (
        len({call.args[0].double().norm().item() for call in tried.values()} - {x.double().norm().item()})
        == 8
    )
    for call in tried.values():
        assert call.args[1] == 7
        assert call.args[0].square().sum().isfinite()
        assert set(call.kwargs["ids"].tolist()) <= {0, 3, 4, 9}

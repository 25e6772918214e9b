"""A cache that the model writes a few elements of is updated where it lies."""

import copy

import pytest
import torch
from torch import nn

import torchkiln


class Caches(nn.Module):
    """Writes to two buffers and an input, in the usual ways, and shifts a third buffer."""

    def __init__(self):
        super().__init__()
        for name in ("keys", "values", "window"):
            self.register_buffer(name, torch.randn(2, 600, 32))

    def forward(self, history, new, positions):
        before = self.keys.sum(1)
        self.keys.index_copy_(1, positions, new)
        self.values[:, positions] = new * 2
        history[:, 5:8] = new
        self.window[:, 1:] = self.window[:, :-1].clone()
        return before + (self.keys * self.values + history + self.window).sum(1)


def call(positions=(4, 599, 0)):
    return [torch.randn(2, 600, 32), torch.randn(2, 3, 32), torch.tensor(positions)]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    eager = Caches()
    compiled, path = torchkiln.compile(eager, tuple(call())), tmp_path_factory.mktemp("kiln") / "caches.kiln"
    compiled.save(path)
    return eager, {"compiled": compiled, "artifact": torchkiln.load(path)}


def test_only_what_is_not_read_after_its_first_change_is_shared(built):
    bound = built[1]["compiled"]._bound
    program = bound.build.program
    names = [each.name for each in (*program.signature.inputs, *program.state)]
    shared = bound.instance.updated_in_place(program.signature.mutated).values()
    assert sorted(names[index] for index in shared) == ["history", "keys", "values"]


@pytest.mark.parametrize("form", ["compiled", "artifact"])
def test_calls_in_a_row_and_one_that_fails(built, form):
    eager, model = copy.deepcopy(built[0]), built[1][form]

    def assert_same_call(inputs):
        theirs = [x.clone() for x in inputs]
        torch.testing.assert_close(model(*inputs), eager(*theirs), rtol=1e-4, atol=1e-3)
        assert torch.equal(inputs[0], theirs[0])

    assert_same_call(call())
    failing = call((1, 600, 2))
    history = failing[0].clone()
    with pytest.raises(torchkiln.TorchKilnError, match="600"):
        model(*failing)
    assert torch.equal(failing[0], history)
    assert_same_call(call((7, 8, 9)))
    assert_same_call([torch.randn(32, 600, 2).permute(2, 1, 0), *call()[1:]])

"""Custom operators: a body of ordinary PyTorch is compiled, and any other is refused by name."""

import ctypes

import pytest
import torch
from torch import nn

import torchkiln

TABLE = torch.tensor([1.0, 2.0, 3.0])

library = torch.library.Library("custom_tests", "FRAGMENT")
library.define("centre(Tensor x, float scale=2.0) -> (Tensor, Tensor)")
library.impl(
    "centre", lambda x, scale=2.0: (x * scale if len(x.shape) > 5 else x - x.mean(0) * scale, x.sum()), "CPU"
)
torch.library.register_fake("custom_tests::centre", lambda x, scale=2.0: (x.clone(), x.sum()), lib=library)
library.define("without_fake(Tensor x) -> Tensor")
library.impl("without_fake", lambda x: x[x > 0].exp(), "CPU")


@torch.library.custom_op("custom_tests::swish", mutates_args=())
def swish(x: torch.Tensor) -> torch.Tensor:
    return x.sigmoid().mul_(x) * TABLE + torch.tensor([0.5, 0.25, 0.0])


@torch.library.custom_op("custom_tests::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total += swish(x).sum(0)


@torch.library.custom_op("custom_tests::by_rows", mutates_args=())
def by_rows(x: torch.Tensor) -> torch.Tensor:
    return x * 3 if x.shape[0] == 1 else x + 1


@torch.library.custom_op("custom_tests::by_value", mutates_args=("x",))
def by_value(x: torch.Tensor) -> None:
    x.add_(1)
    if x.sum() > 0:
        x.neg_()


@torch.library.custom_op("custom_tests::by_address", mutates_args=())
def by_address(x: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(x)
    ctypes.memmove(result.data_ptr(), x.data_ptr(), x.numel() * x.element_size())
    return result


for operator in (swish, by_rows, by_address):
    operator.register_fake(torch.empty_like)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("totals", torch.zeros(2, 3))

    def forward(self, x):
        accumulate(self.totals[1], x)
        centred, total = torch.ops.custom_tests.centre(swish(x))
        return by_rows(centred + self.totals.sum(0)), total


def exported(model, x):
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("rows", max=8)},))


FORMS = {
    "module": lambda model, x: torchkiln.compile(model, (x,), dynamic_shapes={"x": [0]}),
    "export": lambda model, x: torchkiln.compile(exported(model, x)),
    "functional export": lambda model, x: torchkiln.compile(exported(model, x).run_decompositions({})),
    "torch.compile": lambda model, x: torch.compile(model, backend="torchkiln", fullgraph=True),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_body_of_ordinary_pytorch_is_compiled(form):
    compiled, reference = FORMS[form](Net(), torch.randn(4, 3)), Net()
    for rows in (4, 4, 7, 1):
        x = torch.randn(rows, 3)
        torch.testing.assert_close(compiled(x), reference(x))
    if "export" in form:
        with pytest.raises(torchkiln.TorchKilnError, match="9"):
            compiled(torch.randn(9, 3))


class WithoutFake(nn.Module):
    def forward(self, x):
        return torch.ops.custom_tests.without_fake(x) + 1


@pytest.mark.parametrize("prepare", [lambda model: model, torch.jit.script])
def test_a_traced_body_needs_no_fake_kernel(prepare):
    compiled = torchkiln.compile(prepare(WithoutFake()), (torch.ones(3),))
    torch.testing.assert_close(compiled(torch.tensor([-1.0, 2.0, 0.0])), torch.tensor([2.0]).exp() + 1)


class Untraceable(nn.Module):
    def forward(self, x):
        h = by_address(x * 2)
        by_value(h)
        return h


def test_any_other_body_is_refused_by_name_and_runs_under_fallback():
    model, x = Untraceable(), torch.ones(3)
    with pytest.raises(
        torchkiln.TorchKilnError, match=r"by_address.*custom operator.*\n.*by_value.*custom operator"
    ):
        torchkiln.compile(model, (x,))
    compiled = torchkiln.compile(model, (x,), fallback=True)
    assert (compiled(x).tolist(), compiled(-x).tolist()) == ([-3] * 3, [-1] * 3)

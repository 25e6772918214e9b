"""Which models may have their requests batched. Each that may not is shown to give another answer."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from torchkiln.frontend.capture.capture import capture
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.lowering.decompose.program import decompose
from torchkiln.frontend.lowering.steps.independence import NotBatchable, batch_axes
from torchkiln.frontend.program.evaluation import leaves

TABLE = torch.arange(64.0 * 4).reshape(64, 4)


class Applies(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


def rows(x):
    return torch.arange(x.shape[0])


def axes_of(model, x):
    shapes = ({0: torch.export.Dim.DYNAMIC(max=32)},)
    program = capture(adopt(torch.export.export(model.eval(), (x,), dynamic_shapes=shapes)), (x,), {})
    steps = decompose(program)
    assert not steps.refusals
    return batch_axes(program, steps)


def agrees_in_parts(model, x, axes):
    parts = zip(*(leaves(model(part)) for part in x.split([2, 3])), strict=True)
    joined = [torch.cat(each, axis) for each, axis in zip(parts, axes, strict=True)]
    return all(
        whole.shape == pieced.shape and torch.allclose(whole, pieced, atol=1e-5)
        for whole, pieced in zip(leaves(model(x)), joined, strict=True)
    )


INDEPENDENT = {
    "vision": Applies(
        lambda x, *layers: nn.Sequential(*layers)(x[:, None]),
        *(nn.Conv2d(1, 2, 3, padding=1), nn.BatchNorm2d(2), nn.GELU(), nn.Upsample(scale_factor=2)),
        *(nn.MaxPool2d(2), nn.GroupNorm(1, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Softmax(-1)),
    ),
    "attention": Applies(lambda x, layer: layer(x, x, x), nn.MultiheadAttention(4, 2, batch_first=True)),
    "recurrent": Applies(lambda x, layer: layer(x), nn.LSTM(4, 2, batch_first=True)),
    "class token": Applies(lambda x: torch.cat([TABLE[None, :1].expand(x.shape[0], -1, -1), x], 1)[:, ::2]),
    "own row": Applies(lambda x: x[rows(x), x.sum(-1).argmax(-1)]),
    "along other axes": Applies(lambda x: (x.cumsum(1).flip(2).sort(1)[0].tril(), x.flatten(0, 1))),
    "lookup": Applies(lambda x: functional.embedding((x > 0).long(), TABLE).sum(-1).gather(1, x.argsort(1))),
}
DEPENDENT = {
    "softmax": lambda x: x.softmax(0),
    "mean": lambda x: x - x.mean(0),
    "rarely": lambda x: torch.where(x.max() > 50, -x, x),
    "batch statistics": lambda x: functional.batch_norm(x, None, None, training=True),
    "scan": lambda x: x.cumsum(0),
    "flip": lambda x: x.flip(0),
    "sort": lambda x: x.sort(0)[0],
    "shift": lambda x: functional.pad(x, (0, 0, 0, 0, 1, -1)),
    "pairs": lambda x: (x[:, 0] @ x[:, 0].T) @ x[:, 1],
    "size": lambda x: x / x.shape[0],
    "place": lambda x: x + rows(x)[:, None, None],
    "table by place": lambda x: x[:, 0] + TABLE[: x.shape[0]],
    "indexed by place": lambda x: x[:, 0] + TABLE[rows(x)],
    "gathered by place": lambda x: TABLE.gather(1, x[:, 0].argsort(1)),
    "another row": lambda x: x[(x[:, 0, 0] > 0).long()],
    "reshape": lambda x: x.reshape(3, -1, 4).transpose(0, 1),
    "interleaved": lambda x: x.transpose(0, 1).flatten(0, 1),
    "layouts differ": lambda x: (x.flatten(0, 1) + x.transpose(0, 1).flatten(0, 1)).view_as(x),
    "triangle": lambda x: x[:, 0].tril(),
    "window": lambda x: functional.avg_pool1d(x.transpose(0, 2), 3, 1, 1).transpose(0, 2),
    "repeated": lambda x: torch.cat([x, x]),
    "no batch axis": lambda x: TABLE * 2,
    "random": lambda x: x + torch.rand_like(x),
    "branch": lambda x: torch.cond(x.max() > 50, torch.sin, torch.cos, (x,)),
}


@pytest.fixture
def x():
    batch = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))
    batch[4, 0, 0] = 60
    return batch


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_recognised(name, x):
    assert agrees_in_parts(INDEPENDENT[name], x, axes_of(INDEPENDENT[name], x))


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_are_refused(name, x):
    model = Applies(DEPENDENT[name])
    assert name == "branch" or not agrees_in_parts(model, x, [0])  # in eager, cond would compile
    with pytest.raises(NotBatchable):
        axes_of(model, x)


def test_state_is_refused(x):
    with pytest.raises(NotBatchable, match="buffer 'calls'"):
        axes_of(Counts(), x)

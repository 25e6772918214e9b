import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torchkiln
from tests.frontend.lowering.against_eager import assert_same, randn
from tests.models import Fn

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

DENSE = randn(6, 5).relu() * torch.tensor([1, 0, 1, 1, 1, 1])[:, None]


class Graph(nn.Module):
    def __init__(self, function, matrix):
        super().__init__()
        self.function = function
        self.register_buffer("matrix", matrix)

    def forward(self, x):
        return self.function(self.matrix, x)


def products(a, x):
    y = torch.sparse.mm(a, x)
    return y, a.t() @ y, y.T @ a, torch.addmm(y, a, x, beta=2, alpha=3), a.mv(x[:, 0])


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_products_with_a_buffer_follow_refresh(layout):
    model, shapes = Graph(products, DENSE.to_sparse(layout=layout)), {"x": [1]}
    compiled = torchkiln.compile(model, (randn(5, 3),), dynamic_shapes=shapes)
    assert_same(compiled(randn(5, 3)), model(randn(5, 3)))
    model.matrix = DENSE.flip(0).to_sparse(layout=layout) * 2
    compiled.refresh()
    assert_same(compiled(randn(5, 19)), model(randn(5, 19)))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_the_products_that_an_export_holds(layout):
    model, x = (
        Graph(lambda a, x: (*products(a, x), F.linear(x.T, a)), DENSE.to_sparse(layout=layout)),
        randn(5, 3),
    )
    assert_same(torchkiln.compile(torch.export.export(model, (x,)), (x,))(x), model(x))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(DENSE.to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.weight, x).relu_()


@pytest.mark.parametrize(
    "convert", [torch.jit.script, lambda model: torch.export.export(model, (randn(5, 3),))]
)
def test_a_parameter_of_a_script_or_an_export(convert):
    model, x = Layer(), randn(5, 3)
    assert_same(torchkiln.compile(convert(model), (x,))(x), model(x).detach())


def test_a_huge_matrix_is_never_made_dense():
    size = 200_000
    matrix = torch.sparse_coo_tensor([[3, 3, size - 1], [7, 7, 0]], [1.0, 2.0, 4.0], (size, size))
    model, x = Graph(torch.sparse.mm, matrix), randn(size, 2)
    assert torch.equal(torchkiln.compile(model, (x,))(x), model(x))


def test_a_matrix_built_in_the_model_with_any_number_of_entries():
    def built(positions, offsets, values, x):
        coo = torch.sparse_coo_tensor(positions, values, (6, 5))
        csr = torch.sparse_csr_tensor(offsets, positions[1], values, (6, 5))
        return coo @ x, coo.t() @ (csr @ x), csr.t() @ (coo @ x)

    def inputs(dense):
        coo = dense.to_sparse()
        return coo.indices(), dense.to_sparse_csr().crow_indices(), coo.values(), randn(5, 3)

    auto = torch.export.Dim.AUTO
    shapes = (({1: auto}, None, {0: auto}, None),)
    compiled = torchkiln.compile(Fn(built), inputs(DENSE), dynamic_shapes=shapes)
    for dense in (DENSE, DENSE.tril()):
        assert_same(compiled(*inputs(dense)), built(*inputs(dense)))
    positions, *others = inputs(DENSE)
    with pytest.raises(torchkiln.TorchKilnError, match="out of range"):
        compiled(positions + 1, *others)


@pytest.mark.parametrize("function", [lambda a, x: a.to_dense() @ x, lambda a, x: (a * 2) @ x])
def test_any_other_use_is_refused_with_its_line(function):
    with pytest.raises(torchkiln.TorchKilnError, match=r"test_sparse\.py.*sparse tensor") as raised:
        torchkiln.compile(Graph(function, DENSE.to_sparse()), (randn(5, 3),))
    assert "times a dense tensor" in raised.value.hint


def test_another_use_of_a_matrix_made_in_the_model_may_fall_back():
    model, x = Fn(lambda x: (x.relu().to_sparse() @ x).exp()), randn(4, 4)
    with pytest.raises(torchkiln.TorchKilnError, match=r"to_sparse.*test_sparse\.py"):
        torchkiln.compile(model, (x,))
    assert_same(torchkiln.compile(model, (x,), fallback=True)(x), model(x))

"""Which way each operation goes, what the module looks like, and what is refused."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim
from torch_mlir import ir

import torchkiln
from tests.frontend.lowering.against_eager import assert_same, lowered, randn
from tests.models import Fn, convnet, mlp, transformer
from torchkiln.backend.workbench.context import new_context
from torchkiln.frontend.capture.capture import capture
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.lowering.decompose import tracing
from torchkiln.frontend.lowering.decompositions import DECOMPOSITIONS
from torchkiln.frontend.lowering.emit import tosa
from torchkiln.frontend.lowering.pipeline import lower
from torchkiln.frontend.lowering.rules import RULES

X = randn(2, 4, 6, 6)


def operations(text):
    """The name and location of each operation at the top level of @main."""
    with new_context():
        module = ir.Module.parse(text)
        return [(op.name, str(op.location)) for op in module.body.operations[0].regions[0].blocks[0]]


def names(text):
    return [name for name, _ in operations(text)]


def test_counts_are_of_the_models_own_operations():
    model, args = mlp()
    result = lowered(nn.Sequential(model, nn.Dropout().eval()), *args)
    assert (result.tosa, result.direct) == (3, 0)


@pytest.mark.parametrize(("make", "convolutions", "products"), [(convnet, 2, 1), (transformer, 0, 6)])
def test_convolutions_and_products_go_through_tosa(make, convolutions, products):
    model, args = make()
    found = names(lowered(model, *args).mlir)
    assert (found.count("tosa.conv2d"), found.count("tosa.matmul")) == (convolutions, products)
    assert not [name for name in found if name.startswith("torch")]


def arithmetic(x, row):
    y = torch.maximum((x * row - x.sum(1, keepdim=True)).tanh().transpose(0, 1), x.transpose(0, 1).relu())
    return y, (x + x.transpose(0, 1).sum(0)[:, None]).sum(2), row.view(-1, 2, 2).flatten(1) @ x.new_ones(4, 3)


@pytest.mark.parametrize("pipeline", ["tuned", "reference"])
def test_dynamic_sizes_go_through_tosa_without_a_test_for_broadcasting(pipeline):
    axes = ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC}, {0: Dim.DYNAMIC})
    model, example = Fn(arithmetic), (randn(3, 5, 4), randn(5, 4))
    compiled = torchkiln.compile(model, example, dynamic_shapes=(axes,), pipeline=pipeline)
    found = set(names(compiled.ir("tosa")))
    assert {
        f"tosa.{op}" for op in ("mul", "maximum", "transpose", "reduce_sum", "reshape", "matmul")
    } <= found
    assert "scf.if" not in compiled.ir("linalg")
    for batch, length in (3, 5), (1, 7), (6, 1), (0, 2), (2, 0):
        call = randn(batch, length, 4), randn(length, 4)
        assert_same(compiled(*call), model(*call))


def test_convolutions_with_a_dynamic_batch_go_through_tosa():
    layers = nn.ModuleList(
        [
            nn.Conv2d(4, 6, 3, 2),
            nn.Conv2d(4, 6, 1, 2, bias=False),
            nn.Conv2d(4, 4, 3, 2, 1, groups=4),
            nn.Conv2d(4, 4, 2, padding=1, dilation=2, groups=4, bias=False),
        ]
    ).requires_grad_(False)
    model, axes = Fn(lambda x: [layer(x) for layer in layers]), (({0: Dim.DYNAMIC},),)
    assert set(lowered(model, X, dynamic_shapes=axes).routes.values()) == {"tosa"}
    compiled = torchkiln.compile(model, (X,), dynamic_shapes=axes)
    for batch in (1, 5, 0):
        assert_same(compiled(randn(batch, 4, 6, 6)), model(randn(batch, 4, 6, 6)))


def test_one_operation_goes_direct_alone():
    routes = lowered(lambda x: x.exp().cumsum(0).tanh(), X).routes
    assert routes == {"exp": "tosa", "cumsum": "direct", "tanh": "tosa"}


def test_a_grouped_convolution_is_one_operation():
    assert names(lowered(nn.Conv2d(4, 8, 3, groups=2, bias=False), X).mlir).count("linalg.generic") == 1


def test_an_operation_that_torch_mlir_turns_down_goes_direct(monkeypatch):
    monkeypatch.setitem(tosa._FLOAT32_ARITHMETIC, torch.ops.aten.acosh, lambda step: step)
    model = Fn(lambda x: x.exp().add(1).acosh())
    assert lowered(model, X).routes == {"exp": "tosa", "add": "tosa", "acosh": "direct"}
    assert_same(torchkiln.compile(model, (X,))(X), model(X))


def test_weights_are_arguments_and_their_values_stay_out():
    first, second = (lowered(nn.Linear(6, 3), X).mlir for _ in range(2))
    assert first == second
    assert first.count("{torchkiln.weight}") == 2


def test_locations_name_the_node_the_module_and_the_line():
    model, args = convnet()
    result = lowered(model, *args)
    for text, name in (result.mlir, "tosa.matmul"), (result.ir("torch"), "torch.aten.matmul"):
        assert dict(operations(text))[name].startswith('loc("linear"("head"("')
        assert "models.py" in dict(operations(text))[name]


def test_the_torch_stage_is_what_torch_mlir_converted():
    result = lowered(lambda x: x.relu().cumsum(0), X)
    before, after = names(result.ir("torch")), names(result.mlir)
    assert [name for name in before if name.startswith("torch.aten")] == ["torch.aten.maximum"]
    assert "scf.execute_region" in before
    assert {"tosa.maximum", "scf.execute_region"} <= set(after)


def broken(*_):
    return {}["oops"]


def invalid_code(b, out, x):
    return b.tabulate(out.shape, out.dtype, lambda i: b.load(x, i).apply("arith.addi", 1))


@pytest.mark.parametrize(
    ("table", "entry", "cause"),
    [
        (RULES, broken, "KeyError"),
        (RULES, invalid_code, "arith.addi"),
        (RULES, lambda b, out, x: b.empty([1] * x.rank, x.dtype), "gives shape"),
        (DECOMPOSITIONS, broken, "KeyError"),
        (DECOMPOSITIONS, lambda x: x.view(5), "invalid for input"),
    ],
)
def test_a_bug_is_an_internal_error_that_names_the_operation(monkeypatch, table, entry, cause):
    monkeypatch.setitem(table, torch.ops.aten.cos, entry)
    with pytest.raises(torchkiln.TorchKilnError, match=rf"aten\.cos.*test_routes\.py.*{cause}") as raised:
        lowered(lambda x: x.cos(), X)
    assert raised.value.code == "internal_error"


def test_a_repeated_layer_is_decomposed_once(monkeypatch):
    traced, trace = [], tracing.Tracer.trace
    monkeypatch.setattr(
        tracing.Tracer, "trace", lambda self, op, *rest: traced.append(op) or trace(self, op, *rest)
    )
    lowered(nn.Sequential(*(nn.LayerNorm(6) for _ in range(5))), X)
    assert traced.count(torch.ops.aten.layer_norm.default) == 1


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_changes_nothing(mode):
    model, args = transformer()
    program = capture(adopt(model), args)
    expected = lower(program).mlir
    with mode():
        assert lower(program).mlir == expected


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvals(x).abs()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.spectrum = Spectrum()

    def forward(self, x):
        counts = torch.poisson(x)
        return self.spectrum(x), torch.linalg.ldl_factor(x).LD, counts, F.relu(x)


def test_every_unsupported_operation_is_listed_once_with_its_place():
    with pytest.raises(torchkiln.TorchKilnError) as raised:
        lowered(Mixed(), X)
    assert (raised.value.code, raised.value.stage) == ("unsupported_operation", "import")
    listed = raised.value.message.splitlines()[1:]
    assert [line.split()[1] for line in listed] == [
        "aten.poisson.default",
        "aten.linalg_eigvals.default",
        "aten.linalg_ldl_factor.default",
    ]
    assert all("test_routes.py:" in line for line in listed)
    assert "in spectrum" in listed[1]
    assert "return torch.linalg.eigvals(x).abs()" in listed[1]


def test_an_unused_input_of_another_type_is_refused():
    with pytest.raises(torchkiln.TorchKilnError, match="float8"):
        lowered(lambda x, _: x + 1, X, X.to(torch.float8_e5m2))

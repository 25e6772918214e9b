"""Models that are already quantised: they run on integer products, and the judge still finds faults."""

import contextlib
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import fx, nn

import torchkiln
from tests import quantised_models as models
from tests.models import Fn
from torchkiln import TorchKilnError
from torchkiln._torch.quantisation import decomposed
from torchkiln.frontend.lowering import pipeline
from torchkiln.frontend.program import narrow
from torchkiln.frontend.tracing import packed_weights

pytestmark = pytest.mark.filterwarnings("ignore")
aten, slow = torch.ops.aten, pytest.mark.slow

FORMS = {
    "module": lambda model, args: model,
    "trace": torch.jit.trace,
    "script": lambda model, args: torch.jit.script(model),
    "frozen": lambda model, args: torch.jit.freeze(torch.jit.trace(model, args).eval()),
    "export": torch.export.export,
}
QUICK = {
    *(("static_convolutions", "script"), ("static_convolutions", "frozen"), ("dynamic_linear", "trace")),
    *(("embeddings_4_bits", "module"), ("pt2e_convolutions", "export"), ("torchao_int4_groups", "export")),
}
# PyTorch cannot load the first from a file, nor run the second's batch norm once it is scripted.
IMPOSSIBLE = {
    *(("embeddings_4_bits", form) for form in ("trace", "script", "frozen")),
    ("static_resizing", "script"),
}
CASES = [(name, form) for name in models.EAGER_MODE for form in ("module", "trace", "script", "frozen")]
CASES += [(name, form) for name in models.EXPORTABLE for form in ("module", "export")]
FLOAT_PRODUCTS = {aten.linear.default, aten.conv2d.default, aten.convolution.default}
WITH_FLOAT_PRODUCTS = ("static_resizing", "dynamic_float16")


def given_as(form, model, args, folder):
    converted, path = FORMS[form](model, args), folder / "model"
    if form != "module":
        (torch.export.save if form == "export" else torch.jit.save)(converted, path)
    return model if form == "module" else path


def parity(model, args, **options):
    return torchkiln.compare(model, args, threads=1, timing_budget_s=0, **options).parity


def operations(compiled):
    return {node.target for node in compiled._versions.first.build.program.graph.nodes}


@pytest.mark.parametrize(
    ("name", "form"),
    [pytest.param(*case, marks=() if case in QUICK else slow) for case in CASES if case not in IMPOSSIBLE],
)
def test_it_matches_eager_without_a_float_product(name, form, tmp_path):
    model, args = models.case(name)
    source = given_as(form, model, args, tmp_path)
    assert (found := parity(source, args)).verdict == "pass", found.reason
    compiled = torchkiln.compile(source, args, threads=1)
    assert bool(operations(compiled) & FLOAT_PRODUCTS) == (name in WITH_FLOAT_PRODUCTS)
    ours, eager = (torch.cat([*map(torch.flatten, side(*args))]) for side in (compiled, model))
    assert (ours - eager).norm() < 0.02 * eager.norm()


@slow
@pytest.mark.parametrize("name", ["dynamic_linear", "static_residual"])
def test_one_build_takes_any_batch(name):
    model, (x,) = models.case(name)
    calls = [(torch.randn(size, *x.shape[1:]),) for size in (1, 2, 5)]
    shapes = {"input" if name == "dynamic_linear" else "X": [0]}
    report = torchkiln.compare(
        model, (x,), dynamic_shapes=shapes, dataset=calls, threads=1, timing_budget_s=0
    )
    assert (report.parity.verdict, report.dataset.failed, report.notes) == ("pass", 0, [])


@slow
def test_an_export_keeps_its_dynamic_batch():
    batch = ({0: torch.export.Dim("batch")},)
    model, args = models.by_pt2e(*models.convolutions(), dynamic_shapes=batch)
    program = torch.export.export(model, args, dynamic_shapes=batch)
    calls = [(torch.randn(size, 3, 20, 20),) for size in (1, 3)]
    assert parity(program, args, dataset=calls).verdict == "pass"


@slow
@pytest.mark.parametrize("name", ["pt2e_convolutions", "torchao_int4_groups", "torchao_int8_dynamic"])
def test_an_archive_loads_in_a_process_that_has_not_imported_its_quantiser(name, tmp_path):
    path = given_as("export", *models.case(name), tmp_path)
    code = f"import torchkiln; print(torchkiln.compare({str(path)!r}, timing_budget_s=0).parity.verdict)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["pass"]


@slow
def test_pt2e_s_other_operators_match_their_definitions():
    def function(x, scales, zeros):
        limits = -128, 127, torch.int8
        by_token = decomposed.choose_qparams_per_token_asymmetric(x, torch.int8)
        symmetric = decomposed.choose_qparams_symmetric.tensor(x, -127, 127, 1e-6, torch.int8)
        tokens = decomposed.quantize_per_token(x, *by_token, *limits)
        groups = decomposed.quantize_per_channel_group(x, scales.view(4, 2), zeros.view(4, 2), *limits, 4)
        channels = decomposed.quantize_per_channel(x, scales, zeros, 1, *limits)
        return (
            decomposed.dequantize_per_token(tokens, *by_token, *limits, torch.float32),
            decomposed.dequantize_per_channel_group(
                groups, scales.view(4, 2), None, *limits, 4, torch.float32
            ),
            decomposed.dequantize_per_channel(channels, scales, zeros, 1, *limits),
            decomposed.quantize_per_tensor.tensor(x, *symmetric, *limits),
        )

    torch.manual_seed(0)
    args = torch.randn(4, 8), torch.rand(8) / 50 + 0.01, torch.randint(-9, 9, (8,))
    torch.testing.assert_close(torchkiln.compile(Fn(function), args, threads=1)(*args), function(*args))


def on_boundaries():
    """A quarter of the averages are exact halves, which eager rounds by another rule with 64 channels."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(3, 64, 1), nn.AvgPool2d(2), nn.Conv2d(64, 8, 3), nn.Conv2d(8, 8, 1))
    model, args = models.static(net.eval(), (torch.randn(1, 3, 16, 16),))
    model.module[0].zero_point |= 1
    return model, args


def test_values_on_a_boundary_may_take_the_next_integer():
    found = parity(*on_boundaries())
    assert found.verdict == "pass"
    assert "rounding boundary" in found.reason
    assert found.max_abs_error > 1e-3
    assert parity(*on_boundaries(), rtol=1e-4, atol=1e-4).verdict == "fail"


@contextlib.contextmanager
def wrong_argument(op, position, change):
    """Changes an argument of the second use of `op`, in the code and not in the program."""
    decompose = pipeline.decompose

    def wrong(program):
        graph = fx.Graph()
        graph.output(graph.graph_copy(program.graph, {}))
        node = graph.find_nodes(op="call_function", target=op)[1]
        old = node.args[position]
        with graph.inserting_before(node):
            new = change(graph, old)
        if isinstance(new, fx.Node):
            new.meta = dict(old.meta)
        node.update_arg(position, new)
        return decompose(replace(program, graph=graph))

    with mock.patch.object(pipeline, "decompose", wrong):
        yield


@contextlib.contextmanager
def wrong_unpacking():
    """A fault in capture, on which the program and the code agree."""
    levels = packed_weights._levels

    def wrong(weight):
        right = levels(weight)
        return replace(right, scale=torch.cat([right.scale[:1] * 1.02, right.scale[1:]]))

    with mock.patch.object(packed_weights, "_levels", wrong):
        yield


QUANTISE = decomposed.quantize_per_tensor.default
FAULTS = {
    "scale": lambda: wrong_argument(QUANTISE, 1, lambda _, scale: scale * 1.002),
    "zero point": lambda: wrong_argument(narrow.integer_convolution, 3, lambda _, zero: zero + 1),
    "channel": lambda: wrong_argument(
        narrow.integer_convolution,
        5,
        lambda graph, scales: graph.call_function(aten.roll.default, (scales, [1])),
    ),
    "one channel's scale in capture": wrong_unpacking,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_rule_for_boundaries_excuses_no_fault(fault):
    with FAULTS[fault]():
        assert parity(*on_boundaries()).verdict == "fail"


def test_refresh_refuses_what_was_built_in():
    model, args = models.case("static_convolutions")
    compiled = torchkiln.compile(model, args, threads=1)
    compiled.refresh()
    model.load_state_dict(
        models.static(*models.convolutions(), fused=[["0", "1"], ["2", "3"]])[0].state_dict()
    )
    with pytest.raises(TorchKilnError, match="quantised layer has changed"):
        compiled.refresh()


@slow
def test_refresh_refuses_zero_points_that_are_no_longer_zero():
    model, args = models.case("torchao_int4_groups")
    compiled = torchkiln.compile(model, args, threads=1)
    model[2].weight.qdata.copy_(model[2].weight.qdata.flip(0))
    compiled.refresh()
    torch.testing.assert_close(compiled(*args), model(*args))
    model[2].weight.zero_point.add_(1)
    with pytest.raises(TorchKilnError, match=r"zero points in 2\.weight\.zero_point"):
        compiled.refresh()


def quantised(x):
    return torch.quantize_per_tensor(x, 0.1, 3, torch.quint8)


def prelu():
    return models.static(
        nn.Sequential(nn.PReLU()), (torch.randn(1, 2, 4),), models.eager_mode.default_qconfig
    )[0]


def dynamic_convolution():
    return nn.Sequential(torch.ao.nn.quantized.dynamic.Conv1d(2, 2, 1))


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Fn(lambda x: quantised(x).sort()[0].dequantize()), r"sort at .*test_quantised\.py:\d+"),
        (lambda: Fn(quantised), "returns a quantised tensor"),
        (prelu, r"quantized\.prelu"),
        (lambda: torch.jit.script(prelu()), r"'module\.0\.weight' as a quantised tensor"),
        (dynamic_convolution, r"quantized\.conv1d_dynamic"),
        (lambda: torch.jit.script(dynamic_convolution()), r"quantized\.conv1d_dynamic"),
        (lambda: models.dynamic(nn.Sequential(nn.LSTM(4, 4)), ())[0], r"layer '0\..*quantised in a way"),
    ],
)
def test_the_rest_is_refused_by_name(make, named):
    with pytest.raises(TorchKilnError, match=named) as raised:
        torchkiln.compile(make(), (torch.ones(1, 2, 4),))
    assert raised.value.code.startswith("unsupported")

"""Each precision: its error, its verdicts, and what keeps working beside it."""

import math

import pytest
import torch
from torch import nn

import torchkiln
from tests import models
from tests.torchkiln.test_fallback import cube_root
from torchkiln._parity.relative_error import largest_relative_error
from torchkiln.frontend.lowering.steps.independence import batch_axes
from torchkiln.frontend.program.evaluation import evaluate

QUICK = {"threads": 1, "timing_budget_s": 0}
# The error that each precision should stay below, and that float32's rounding stays far below.
ERRORS = {"bfloat16": 0.01, "int8": 0.03, "int8-weights": 0.02, "int4-weights": 0.2}
ROUNDING = 1e-4


def calls_like(x, count, seed=1):
    random = torch.Generator().manual_seed(seed)
    return [(torch.randn(x.shape, generator=random, dtype=x.dtype),) for _ in range(count)]


def error_of(compiled, model, *args):
    with torch.no_grad():
        return largest_relative_error([compiled(*args)], [model(*args)])


def precisions(report):
    return [layer.precision for layer in report.layers]


@pytest.mark.parametrize("precision", ERRORS)
def test_a_precision_has_a_small_error_and_computes_what_its_graph_says(precision):
    model, (x,) = models.convnet()
    compiled = torchkiln.compile(model, (x,), precision=precision, dataset=calls_like(x, 8), threads=1)
    assert compiled.precision == precision and precision in repr(compiled)
    assert ROUNDING < error_of(compiled, model, x) < ERRORS[precision]
    simulated = evaluate(compiled._bound.build.program, [x])
    assert largest_relative_error([compiled(x)], simulated) < error_of(compiled, model, x) / 10


def test_the_verdict_is_inconclusive_without_a_budget_and_goes_by_the_mean_with_one():
    model, (x,) = models.mlp()

    def compare(**options):
        dataset = iter(calls_like(x, 12))  # It can be read only once.
        return torchkiln.compare(model, (x,), precision="int8", dataset=dataset, **QUICK, **options)

    report = compare()
    error = report.dataset.relative_error
    assert (report.precision, report.parity.verdict, report.dataset.samples) == ("int8", "inconclusive", 12)
    assert report.relative_error == error.mean and f"{error.mean:.3g}" in report.parity.reason
    passed, failed = compare(max_error=(error.mean + error.max) / 2), compare(max_error=error.mean * 0.99)
    assert (passed.parity.verdict, passed.dataset.failed) == ("pass", 0)
    assert failed.parity.verdict == failed.dataset.worst[0].verdict == "fail"
    assert 0 < failed.dataset.failed < 12
    assert compare(rtol=0.5, atol=0.5).parity.verdict == "pass"
    assert compare(rtol=1e-6, max_error=0.5).parity.verdict == "fail"


def test_a_budget_gates_compile_and_assert_parity():
    model, args = models.mlp()
    options = {"precision": "int8-weights", "threads": 1}
    assert torchkiln.assert_parity(model, args, max_error=0.05, **options).max_error == 0.05
    with pytest.raises(AssertionError, match="over max_error"):
        torchkiln.assert_parity(model, args, max_error=1e-5, **options)
    with pytest.raises(AssertionError, match="needs max_error"):
        torchkiln.assert_parity(model, args, **options)
    with pytest.raises(torchkiln.TorchKilnError, match="not within max_error"):
        torchkiln.compile(model, args, max_error=1e-5, **options)


def test_nothing_is_lowered_unless_it_is_asked_for_and_there_is_a_layer():
    report = torchkiln.compare(*models.mlp(), **QUICK)
    assert (report.precision, report.plan, report.layers, report.relative_error) == ("exact", None, [], None)
    report = torchkiln.compare(*models.two_inputs(), precision="int8", **QUICK)
    assert (report.precision, report.parity.verdict) == ("exact", "pass")
    assert "No layer can be int8" in report.notes[0]


def test_integers_that_differ_never_pass_on_their_own():
    layer = nn.Linear(32, 64)
    model = models.Fn(lambda x: layer(x).argsort())
    report = torchkiln.compare(model, (torch.randn(8, 32),), precision="int4-weights", max_error=0.5, **QUICK)
    assert report.parity.verdict == "inconclusive" and "integers differ" in report.parity.reason


def test_refresh_quantises_the_new_weights():
    model, (x,) = models.mlp()
    compiled = torchkiln.compile(model, (x,), precision="int8", threads=1)
    with torch.no_grad():
        model[2].weight.mul_(-30)
    assert error_of(compiled, model, x) > 0.5
    compiled.refresh()
    assert error_of(compiled, model, x) < ERRORS["int8"]


def test_rows_scaled_by_each_call_are_independent_and_keep_nan():
    model, _ = models.mlp()
    x = calls_like(torch.empty(5, 8), 1)[0][0]
    compiled = torchkiln.compile(model, (x,), dynamic_shapes={"input": [0]}, precision="int8", threads=1)
    before = compiled(x)
    x[0], x[1], x[2, 0] = x[0] * 1e6, 0, math.nan
    after = compiled(x)
    assert torch.equal(after[3:], before[3:]) and torch.equal(compiled(x[3:]), before[3:])
    assert after[2].isnan().all() and error_of(compiled, model, x[:2]) < ERRORS["int8"]


def test_calibrated_activations_stay_in_int8_and_nan_is_refused():
    model, (x,) = models.convnet()
    dataset = [(torch.randn(size, 3, 12, 12),) for size in (1, 2, 3, 4)]
    compiled = torchkiln.compile(
        model, (x,), dynamic_shapes={"image": [0]}, precision="int8", dataset=dataset, threads=1
    )
    build = compiled._bound.build
    (pool,) = (node for node in build.program.graph.nodes if "max_pool" in str(node.target))
    assert pool.meta["val"].dtype == torch.uint8 and len(pool.users) == 2  # The residual sum reads it too.
    assert batch_axes(build.program, build.lowered.steps) == [0]
    assert error_of(compiled, model, torch.randn(5, 3, 12, 12)) < ERRORS["int8"]
    x[1, 2, 3, 4] = math.nan
    with pytest.raises(torchkiln.TorchKilnError, match=r"stem\.weight.*NaN"):
        compiled(x)


def test_calibration_tames_outlying_channels_and_corrects_the_bias():
    torch.manual_seed(0)
    layer, sizes, offsets = nn.Linear(64, 32), torch.ones(64), torch.zeros(64)
    sizes[3], offsets[7] = 100, 200
    with torch.no_grad():
        layer.weight[:, [3, 7]] /= 100
    (x,), *dataset = [(x * sizes + offsets,) for (x,) in calls_like(torch.empty(16, 64), 9)]
    for precision in ("int8", "int8-weights"):
        plain, calibrated = (
            error_of(torchkiln.compile(layer, (x,), precision=precision, dataset=each, threads=1), layer, x)
            for each in (None, dataset)
        )
        assert calibrated < plain / (8 if precision == "int8" else 1.5)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 32)
        self.odd = nn.Parameter(torch.randn(32, 12) / 4)
        self.back = nn.Parameter(torch.randn(12, 32) / 4)

    def forward(self, ids):
        return (self.table(ids) @ self.odd @ self.back) @ self.table.weight.T


def test_a_tied_embedding_is_narrowed_once_and_a_layer_says_why_it_is_wider():
    torch.manual_seed(0)
    model, ids = Tied(), torch.randint(40, (2, 3))
    compiled = torchkiln.compile(model, (ids,), precision="int4-weights", threads=1)
    build = compiled._bound.build
    assert [layer.name for layer in build.layers] == ["table.weight", "odd", "back", "table.weight#2"]
    assert precisions(build) == ["int4-weights", "int4-weights", "int8-weights", "int4-weights"]
    assert "12 inputs" in build.layers[2].reason
    assert sum("int4_weight" in str(node.target) for node in build.program.graph.nodes) == 2
    assert ROUNDING < error_of(compiled, model, ids) < ERRORS["int4-weights"]


@pytest.mark.parametrize(("precision", "share"), [("int8-weights", 0.3), ("int4-weights", 0.18)])
def test_narrow_weights_take_their_share_of_the_bytes(precision, share, tmp_path):
    model = nn.Sequential(nn.Embedding(4096, 256), nn.Linear(256, 256), nn.Linear(256, 4096, bias=False))
    model[2].weight = model[0].weight
    calls = [(torch.tensor([token]),) for token in range(4)]
    torchkiln.compile(model, precision=precision, dataset=calls, threads=1).save(tmp_path / "m.kiln")
    assert (tmp_path / "m.kiln").stat().st_size < share * sum(each.nbytes for each in model.parameters())


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.then, self.otherwise = nn.Linear(8, 8), nn.Linear(8, 4), nn.Linear(8, 4)

    def forward(self, x):
        return torch.cond(x.sum() > 0, self.then, self.otherwise, (self.first(x),))


def test_layers_inside_a_branch_are_lowered():
    torch.manual_seed(0)
    model, x = Branching().requires_grad_(False), torch.rand(3, 8)
    report = torchkiln.compare(model, (x,), precision="int8", dataset=[(x,), (-x,)], max_error=0.03, **QUICK)
    assert precisions(report) == ["int8"] * 3 and report.parity.verdict == "pass"
    assert report.relative_error > ROUNDING


@pytest.mark.slow
@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("form", [*models.FORMATS, torch.float16, torch.float64])
def test_every_format_and_float_type(precision, form, tmp_path):
    model, (x,) = models.convnet()
    if isinstance(form, str):
        model = models.save(model, (x,), tmp_path / "model", form)
    else:
        model, x = model.to(form), x.to(form)
    options = {"precision": precision, "dataset": calls_like(x, 4), "max_error": ERRORS[precision]}
    report = torchkiln.compare(model, (x,), **options, **QUICK)
    assert report.parity.verdict == "pass"
    assert (report.precision == "exact") == ((form, precision) == (torch.float16, "bfloat16"))


@pytest.mark.slow
@pytest.mark.parametrize("is_calibrated", [False, True])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, bias=False), (2, 4, 17)),
        (lambda: nn.Conv2d(6, 9, (3, 5), padding="same", groups=3), (1, 6, 9, 8)),
        (lambda: nn.Conv2d(3, 5, 3, padding=1, padding_mode="reflect"), (2, 3, 7, 7)),
        (lambda: nn.Conv3d(2, 4, 2, padding=1), (1, 2, 4, 5, 3)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(9, 5)), (9,)),
        (lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (2, 5, 16)),
    ],
)
def test_kinds_of_layer_in_int8(layer, shape, is_calibrated):
    torch.manual_seed(0)
    (x,), *dataset = [(x + 1,) for (x,) in calls_like(torch.empty(shape), 33)]
    model = layer().eval()
    compiled = torchkiln.compile(model, (x,), precision="int8", dataset=dataset if is_calibrated else None)
    assert set(precisions(compiled.plan)) == {"int8"}
    assert ROUNDING < error_of(compiled, model, x) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int8", "auto"])
def test_a_layer_beside_an_operation_that_runs_in_pytorch(precision):
    torch.manual_seed(0)
    first, second = nn.Conv2d(3, 8, 3), nn.Linear(8, 4)
    model = nn.Sequential(first, models.Fn(lambda x: cube_root(x + 5).mean((2, 3))), second)
    options = {"precision": precision, "dataset": calls_like(torch.empty(2, 3, 8, 8), 8), "max_error": 0.05}
    report = torchkiln.compare(model, fallback=True, **options, **QUICK)
    assert (report.parity.verdict, report.lowering.eager) == ("pass", 1)


@pytest.mark.slow
def test_other_versions_and_targets_have_the_same_plan():
    class BySize(nn.Module):
        def __init__(self):
            super().__init__()
            self.few, self.many = nn.Linear(8, 4), nn.Linear(8, 4)

        def forward(self, x):
            return self.few(x) if x.shape[0] < 4 else self.many(x)

    torch.manual_seed(0)
    dataset = [(torch.randn(size, 8),) for size in (6, 2, 7, 3)]
    options = {"dynamic_shapes": {"x": [0]}, "target": ["avx2", "portable"], "max_error": 0.05}
    report = torchkiln.compare(BySize(), dataset[0], precision="int8", dataset=dataset, **options, **QUICK)
    assert [target.verdict for target in report.parity.targets] == ["pass", "pass"]
    assert min(sample.relative_error for sample in report.dataset.worst) > ROUNDING

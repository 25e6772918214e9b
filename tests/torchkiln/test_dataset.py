"""Parity over a dataset, and the files that hold one."""

import io
import json
import tracemalloc
import weakref
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import torchkiln
from tests import models
from tests.torchkiln.planted_faults import wrong_lowering
from torchkiln import TorchKilnError
from torchkiln._bound import BoundModel
from torchkiln._cli import main
from torchkiln._inputs.datasets import from_path
from torchkiln._schemas.options import Limits
from torchkiln._schemas.report import Report
from torchkiln.frontend.loading.load import adopt

DYNAMIC = {"dynamic_shapes": {"input": [0]}, "timing_budget_s": 0}
XS, YS = np.arange(72, dtype=np.float32).reshape(12, 2, 3), -np.arange(72, dtype=np.float32).reshape(12, 2, 3)


def gate():
    """A fault planted in its tanh shows only on positive inputs."""
    return nn.Sequential(nn.Tanh(), nn.ReLU())


def test_a_loader_with_a_short_last_batch_passes_and_gives_the_example():
    model, _ = models.mlp()
    loader = DataLoader(TensorDataset(torch.randn(11, 8)), batch_size=4)
    report = torchkiln.compare(model, dataset=loader, **DYNAMIC)
    dataset = report.dataset
    assert (report.parity.verdict, dataset.samples, dataset.failed, dataset.top1_agreement) == (
        "pass",
        3,
        0,
        1,
    )
    assert {sample.index: sample.inputs[0].shape[0] for sample in dataset.worst} == {0: 4, 1: 4, 2: 3}
    assert dataset.relative_error.max < 1e-6 and dataset.cosine_similarity.min == pytest.approx(1)
    assert Report.model_validate_json(report.model_dump_json()) == report


def test_the_figures_are_those_of_a_direct_computation(monkeypatch):
    run, shift = BoundModel.run, torch.tensor([0.0, 1.0])
    monkeypatch.setattr(
        BoundModel, "run", lambda self, tensors: run(self, tensors) + shift * (tensors[0] < 0)
    )
    rows = [[[1.0, 2.0]], [[3.0, -4.0], [1.0, 0.0]], [[0.0, -0.5]], [[2.0, 1.0]]]
    calls = [{"input": torch.tensor(each)} for each in rows]
    report = torchkiln.compare(nn.Identity(), (torch.ones(2, 2),), dataset=calls, **DYNAMIC)
    dataset, errors = report.dataset, [0, 26**-0.5, 2, 0]
    assert (dataset.failed, dataset.top1_agreement, sum(dataset.histogram.counts)) == (2, 4 / 5, 2)
    assert dict(dataset.relative_error) == pytest.approx(
        {"mean": np.mean(errors), "p99": np.percentile(errors, 99), "max": 2}
    )
    assert dataset.cosine_similarity.mean == pytest.approx((1 + 22 / (26 * 19) ** 0.5 - 1 + 1) / 4)
    assert [sample.index for sample in dataset.worst] == [2, 1, 0, 3]
    assert (report.parity.outputs[0].verdict, report.parity.verdict) == ("pass", "fail")
    assert (report.parity.worst.trial, report.parity.worst.max_abs_error) == ("sample 2", 1)


def test_a_sample_that_takes_another_branch_is_judged_on_its_own_version():
    model = models.Fn(lambda x: x + 1 if len(x) == 1 else x * 2)
    calls = [torch.randn(size, 2) for size in (4, 1, 2)]
    report = torchkiln.compare(model, dataset=calls, dynamic_shapes={"args_0": [0]}, timing_budget_s=0)
    assert (report.parity.verdict, report.dataset.samples) == ("pass", 3)
    assert "another version" in report.notes[-1]


def test_samples_are_not_kept():
    alive, most = weakref.WeakSet(), []

    def stream():
        for _ in range(50):
            alive.add(x := torch.randn(1, 8))
            most.append(len(alive))
            yield x

    assert torchkiln.compare(models.mlp()[0], dataset=stream(), **DYNAMIC).dataset.samples == 50
    assert max(most) <= 3


def test_an_assertion_diagnoses_the_one_sample_that_fails():
    calls = ((torch.full([3], 1.0 if index == 17 else -1.0),) for index in range(30))
    with (
        wrong_lowering("0"),
        pytest.raises(AssertionError, match=r"(?s)aten.tanh.*1 of 30 samples.*'sample 17'"),
    ):
        torchkiln.assert_parity(gate(), (-torch.ones(3),), dataset=calls)


@pytest.mark.parametrize(
    ("dataset", "said"),
    [
        ([], "holds no samples"),
        (7, "must be an iterable of calls"),
        ([torch.ones(3), "text"], "sample 1 must be a tuple or a dict"),
        ([torch.ones(3), torch.ones(4)], "sample 1 cannot be used.*4"),
        ([(torch.ones(3), torch.ones(1))], "sample 0 cannot be used.*1 input"),
    ],
)
def test_a_sample_that_does_not_fit_is_named(dataset, said):
    with pytest.raises(TorchKilnError, match=said):
        torchkiln.compare(gate(), (torch.ones(3),), dataset=dataset, timing_budget_s=0)


def write_folder(path):
    path.mkdir()
    (path / ".DS_Store").write_bytes(b"\0")
    for index, (x, y) in enumerate(zip(XS, YS, strict=True)):
        np.savez(path / f"call{index}.npz", x=x, y=y)


def write_zip(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("__MACOSX/calls/._0.json", "\0")
        for index in reversed(range(12)):
            archive.writestr(f"calls/{index}.json", json.dumps([XS[index].tolist(), YS[index].tolist()]))


TENSORS = {"x": torch.from_numpy(XS), "y": torch.from_numpy(YS)}
WRITERS = {
    "npz": lambda path: np.savez(path, XS, YS),
    "npz, compressed and big-endian": lambda path: np.savez_compressed(path, y=YS.astype(">f8"), x=XS),
    "npz, Fortran order": lambda path: np.savez(path, x=XS.copy(order="F"), y=YS),
    "safetensors": lambda path: safetensors.torch.save_file(TENSORS, path),
    "torch.save": lambda path: torch.save(TENSORS, path),
    "torch.save of calls": lambda path: torch.save(list(zip(*TENSORS.values(), strict=True)), path),
    "JSON": lambda path: path.write_text(json.dumps({"x": XS.tolist(), "y": YS.tolist()})),
    "folder": write_folder,
    "zip": write_zip,
}


@pytest.fixture(scope="module")
def two():
    return adopt(torch.export.export(*models.two_inputs()))


@pytest.mark.parametrize("form", WRITERS)
def test_every_form_gives_the_samples_in_order(two, tmp_path, form):
    WRITERS[form](tmp_path / "dataset.npz")
    samples = list(from_path(two, tmp_path / "dataset.npz", Limits()))
    assert [(sample.index, sample.total) for sample in samples] == [(index, 12) for index in range(12)]
    assert np.array_equal([sample.call.args[0].numpy() for sample in samples], XS)
    assert np.array_equal([sample.call.args[1].numpy() for sample in samples], YS)


def truncated(path):
    stream = io.BytesIO()
    np.savez(stream, XS, YS)
    path.write_bytes(stream.getvalue()[:400])


def with_a_stray_file(path):
    write_folder(path)
    (path / "labels.csv").write_text("a,b\n1,2\n")


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (
            lambda path: np.savez(path, x=XS, y=YS[:5]),
            r"one row for each sample.*x: \[12, 2, 3\], y: \[5, 2, 3\]",
        ),
        (lambda path: np.savez(path, XS[0], YS[0]), r"sample 0 cannot be used.*shape \[3\]"),
        (truncated, "truncated or damaged"),
        (with_a_stray_file, r"sample 12 \(labels.csv\) cannot be used.*CSV"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(two, tmp_path, write, said):
    write(tmp_path / "dataset.npz")
    with pytest.raises(TorchKilnError, match=said):
        list(from_path(two, tmp_path / "dataset.npz", Limits()))


def test_a_stacked_array_is_read_a_row_at_a_time(tmp_path):
    np.savez_compressed(tmp_path / "rows.npz", np.zeros((200, 2**14), np.float32))
    tracemalloc.start()
    count = sum(1 for _ in from_path(adopt(gate()), tmp_path / "rows.npz", Limits(max_tensor_mb=1)))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (count, peak < 2**20) == (200, True)


def test_the_command_fails_on_one_sample_and_saves_it_for_diagnosis(tmp_path, capsys):
    model = str(models.save(gate(), (-torch.ones(3),), tmp_path / "model.pt2"))
    rows = -np.ones((9, 3), np.float32)
    rows[6, 1] = 1
    np.save(tmp_path / "rows.npy", rows)
    run = ["run", model, "--timing-budget", "0", "--dataset", str(tmp_path / "rows.npy")]
    with wrong_lowering("0"):
        assert main([*run, "--worst-samples", str(tmp_path / "worst")]) == 1
        assert "9 samples: 1 fail" in capsys.readouterr().out
        assert main(["diagnose", model, "--inputs", str(tmp_path / "worst/sample_6.safetensors")]) == 1
    assert main(run) == 0

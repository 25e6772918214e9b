"""`torchkiln check`."""

import json

import pytest
import torch
from torch import nn

import torchkiln
from tests import models
from torchkiln import _build
from torchkiln._cli import main


class Counts(nn.Module):
    def forward(self, x):
        return torch.poisson(torch.poisson(x))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.drop, self.counts = nn.Linear(4, 4), nn.Dropout(), Counts()

    def forward(self, x):
        y = self.drop(self.layer(x)).cumsum(0)
        return self.counts(y), torch.linalg.ldl_factor(y).LD


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return models.save(Mixed().eval(), (torch.ones(4, 4),), tmp_path_factory.mktemp("check") / "mixed.pt2")


def test_lists_each_route_and_everything_unsupported(mixed, capsys):
    assert main(["check", str(mixed), "--json"]) == 1
    check = json.loads(capsys.readouterr().out)
    assert [(each["op"].split(".")[1], each["route"]) for each in check["operations"]] == [
        ("linear", "tosa"),
        ("dropout", "none"),
        ("cumsum", "direct"),
        ("poisson", "unsupported"),
        ("poisson", "unsupported"),
        ("linalg_ldl_factor", "unsupported"),
    ]
    assert (check["supported"], check["lowering"]) == (False, {"tosa": 1, "direct": 1, "unsupported": 3})
    first = check["unsupported"][0]
    assert (first["module"], first["reason"]) == ("counts", "its random distribution is not supported")
    assert "test_check.py:" in first["source"]
    assert first["source"].endswith("torch.poisson(torch.poisson(x))")


@pytest.mark.parametrize("flags", [[], ["--all"]])
def test_says_so_in_words(mixed, capsys, flags):
    assert main(["check", str(mixed), *flags]) == 1
    shown = capsys.readouterr().out
    assert "aten.poisson.default in counts: its random distribution is not supported" in shown
    assert "mixed.pt2 does not compile: 1 through TOSA, 1 direct, 3 unsupported." in shown


@pytest.mark.parametrize("form", models.FORMATS)
def test_counts_as_a_run_does_without_the_backend(form, tmp_path, capsys, monkeypatch):
    model, args = models.mlp()
    path = models.save(model, args, tmp_path / "model", form)
    torch.save(args, tmp_path / "inputs")
    lowering = torchkiln.compare(path, args, timing_budget_s=0).lowering
    monkeypatch.delattr(_build, "compile_lowered")
    assert main(["check", str(path), "--inputs", str(tmp_path / "inputs"), "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)["lowering"]
    assert counts == {"tosa": lowering.tosa, "direct": lowering.direct, "unsupported": 0}


def test_a_file_that_is_no_model_is_an_error(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("not a model")
    assert main(["check", str(tmp_path / "notes.txt"), "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["stage"] == "load"

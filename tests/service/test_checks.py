"""`POST /v1/checks`, and `torchkiln check --server`."""

import json

import torch

import torchkiln
from tests import models
from tests.service.server import refusal
from torchkiln._cli import main


def test_a_check_lists_what_is_unsupported_and_keeps_nothing(server, tmp_path, capsys):
    model = models.Fn(lambda x: torch.poisson(torch.poisson(x.cumsum(0))))
    path = models.save(model, (torch.ones(8),), tmp_path / "spectrum.pt2")
    assert main(["check", str(path), "--server", server.url, "--json"]) == 1
    check = json.loads(capsys.readouterr().out)
    assert check["model"]["name"] == "spectrum.pt2"
    assert [each["route"] for each in check["operations"]] == ["direct", "unsupported", "unsupported"]
    assert not [file for file in server.data.rglob("*") if check["model"]["id"][2:] in file.name]


def test_an_earlier_upload_is_checked_by_its_id(server, mlp_file):
    run = server.post(mlp_file, timing_budget_s=0).json()
    with torchkiln.Client(server.url) as client:
        check = client.check(model_id=run["model"]["id"])
    assert check.supported
    assert (check.lowering.tosa, check.lowering.direct) == (
        run["lowering"]["tosa"],
        run["lowering"]["direct"],
    )
    assert server.post(model_id=run["model"]["id"], timing_budget_s=0).json()["status"] == "done"


def test_a_bad_request_is_an_error(server):
    refusal(server.client.post("/v1/checks", files={"model": b"not a model"}), 422, "bad_model")
    assert "neither came" in refusal(server.client.post("/v1/checks", files={"options": (None, "{}")}), 422)

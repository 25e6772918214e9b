"""A lower precision over HTTP: its plan is repeated, built into an artifact, served and lowered."""

import json

import numpy as np
import pytest
import torch

import torchkiln
from tests import quantised_models
from tests.service import lowered
from tests.service.server import Server, eventually, refusal
from tests.service.serving.clients import described, put
from torchkiln._schemas.precision import PrecisionPlan

QUICK = {"threads": 1, "timing_budget_s": 0}
BUDGET = 0.9  # int8 is this far off on the model's last layer


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return lowered.saved(tmp_path_factory.mktemp("lowered"))


@pytest.fixture(scope="module")
def client(server):
    with torchkiln.Client(server.url) as connected:
        yield connected


@pytest.fixture(scope="module")
def run(client, files):
    return client.run(files[0], dataset=files[1], precision="int8", max_error=BUDGET, **QUICK)


def post(server, path, options, **parts):
    return server.client.post(path, files={"options": (None, json.dumps(options)), **parts})


def test_a_run_and_its_row_give_the_precision(server, client, run):
    assert (run.parity.verdict, run.precision, run.max_error) == ("pass", "int8", BUDGET)
    row = next(row for row in client.list_runs() if row.id == run.id)
    assert (row.precision, row.relative_error) == ("int8", run.dataset.relative_error.mean)
    assert server.client.get("/v1/runs/export").text.splitlines()[0].endswith("precision,relative_error")


@pytest.mark.slow
def test_the_downloaded_plan_repeats_the_build_without_the_dataset(server, client, run, files, tmp_path):
    (tmp_path / "plan.json").write_bytes(server.client.get(f"/v1/runs/{run.id}/plan").content)
    again = client.run(files[0], plan=tmp_path / "plan.json", **QUICK)
    assert (again.plan, again.outputs, again.parity.verdict) == (run.plan, run.outputs, "inconclusive")
    assert {layer.scales for layer in again.layers} == {layer.scales for layer in run.layers}
    exact = post(server, f"/v1/runs/{again.id}/repeat", {"precision": "exact"}).json()
    assert (exact["precision"], exact["plan_filename"]) == ("exact", None)
    refusal(server.client.get(f"/v1/runs/{exact['id']}/plan"), 404)


@pytest.mark.parametrize(
    ("plan", "code", "cause"),
    [
        (b"{", "bad_plan", "The plan file is not valid JSON"),
        (b'{"precision": "int3"}', "invalid_options", "plan.precision"),
    ],
)
def test_a_bad_plan_is_named(server, run, plan, code, cause):
    reply = post(server, "/v1/runs", {"model_id": run.model.id, **QUICK}, plan=("plan.json", plan))
    assert cause in refusal(reply, 422, code)


@pytest.mark.slow
def test_an_artifact_is_built_by_the_run_s_plan(client, run, files, tmp_path):
    client.save_artifact(run.id, tmp_path / "model.kiln")
    loaded, (x,) = torchkiln.load(tmp_path / "model.kiln"), torch.export.load(files[0]).example_inputs[0]
    assert loaded.precision == "int8"
    assert loaded(x).flatten().tolist() == run.outputs[0].data


@pytest.mark.slow
def test_a_lower_precision_is_not_served_without_a_budget(server, run):
    reply = put(server, "unbounded", model_id=run.model.id, precision="int8-weights", threads=1)
    refusal(reply, 422, "parity_inconclusive")
    assert "max_error" in reply.json()["hint"]


@pytest.mark.slow
def test_a_served_model_keeps_its_plan_and_is_held_to_its_budget(tmp_path):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Conv2d(16, 32, 3), torch.nn.ReLU(), torch.nn.Conv2d(32, 16, 3))
    x = torch.randn(1, 16, 12, 12)
    torch.export.save(torch.export.export(net.eval(), (x,)), tmp_path / "net.pt2")
    np.savez(tmp_path / "dataset.npz", input=torch.randn(16, *x.shape).numpy())
    options = {"precision": "int8", "max_error": 0.05, "check_rate": 1, **QUICK}
    restarting = Server(tmp_path / "data")
    with restarting as server, torchkiln.Client(server.url) as client:
        served = client.serve("net", tmp_path / "net.pt2", dataset=tmp_path / "dataset.npz", **options)
        assert (served.precision, served.max_error) == ("int8", 0.05)
        expected, plan = client.outputs(served.run_id)["output_0"], client.get_run(served.run_id).plan
        client.delete_run(served.run_id)
    with restarting as server, torchkiln.Client(server.url) as client:
        assert PrecisionPlan(**server.client.get("/v1/models/net/plan").json()) == plan
        assert (client.infer("net", {"input": x})["output_0"] == expected).all()
        eventually(lambda: described(server, "net")["checks"]["passed"])
        assert 1e-3 < described(server, "net")["checks"]["relative_error"] < 0.05
        client.infer("net", {"input": 100 * x})  # far outside the calibrated range
        eventually(lambda: described(server, "net")["checks"]["failed"])
        assert "over max_error=0.05" in described(server, "net")["checks"]["last_finding"]["reason"]


@pytest.mark.slow
def test_serving_a_run_does_not_search_again(server, client, files):
    searched = client.run(files[0], dataset=files[1], precision="auto", max_error=0.05, **QUICK)
    assert searched.candidates
    served = client.serve("searched", run_id=searched.id)
    again = client.get_run(served.run_id)
    assert (again.plan, again.candidates, served.precision) == (searched.plan, [], searched.precision)
    client.delete_model("searched")


@pytest.mark.slow
def test_the_workbench_lowers_and_resumes_by_a_plan(server, run, files):
    plan, model = ("plan.json", run.plan.model_dump_json()), ("model.pt2", files[0].read_bytes())
    first = post(server, "/v1/lowerings", {"to": "linalg", **QUICK}, source=model, plan=plan).json()
    text = server.client.get(f"/v1/lowerings/{first['id']}/resumable").raise_for_status().text
    assert "xi8>" in text
    resumed = post(
        server, "/v1/lowerings", {"resume": first["id"], **QUICK}, source=("model.mlir", text)
    ).json()
    assert resumed["outputs"][0]["data"] == pytest.approx(run.outputs[0].data, abs=1e-4)
    mlir = post(server, "/v1/lowerings", {"precision": "int8"}, source=("model.mlir", text))
    assert "applies to a model" in refusal(mlir, 422, "invalid_options")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["static_residual", "pt2e_dynamic_linear", "torchao_int4_groups"])
def test_a_quantised_file_is_run(client, name, tmp_path):
    model, args = quantised_models.case(name)
    if name in quantised_models.EXPORTABLE:
        torch.export.save(torch.export.export(model, args), tmp_path / "model.pt2")
    else:
        torch.jit.save(torch.jit.script(model), tmp_path / "model.pt2")
    assert client.run(tmp_path / "model.pt2", args, **QUICK).parity.verdict == "pass"

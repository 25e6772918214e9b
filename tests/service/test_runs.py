"""The main job over HTTP, and the routes around it."""

import csv
import hashlib
import io
import json

import numpy as np
import pytest
import safetensors.numpy
import torch

from tests import models
from tests.service import probes
from tests.service.server import refusal


@pytest.fixture(scope="module")
def run(server, mlp_file):
    return server.post(mlp_file, timing_budget_s=0.05, threads=1).raise_for_status().json()


def npz(**arrays):
    file = io.BytesIO()
    np.savez(file, **arrays)
    return file.getvalue()


def test_a_run_gives_outputs_parity_and_timing(run, server, mlp_file):
    model, args = models.mlp()
    digest = hashlib.sha256(mlp_file.read_bytes()).hexdigest()
    assert run["model"] == {"id": digest, "name": "mlp.pt2", "format": "export"}
    assert (run["status"], run["parity"]["verdict"], run["timing"]["threads"]) == ("done", "pass", 1)
    np.testing.assert_allclose(run["outputs"][0]["data"], model(*args).detach().flatten(), atol=1e-6)
    assert run["timing"]["samples"] >= 5 and run["lowering"]["kernels"] > 0
    assert server.run(run["id"]) == run


@pytest.mark.parametrize(("build", "form"), [(models.convnet, "torchscript"), (models.transformer, "fx")])
def test_the_content_decides_the_format(server, tmp_path, build, form):
    model, args = build()
    inputs = npz(**{f"arr_{index}": arg.numpy() for index, arg in enumerate(args)})
    run = server.post(models.save(model, args, tmp_path / "net.pt2", form), inputs).raise_for_status().json()
    assert (run["model"]["format"], run["parity"]["verdict"]) == (form, "pass")


def test_files_download(run, server, mlp_file):
    def get(path):
        return server.client.get(f"/v1/runs/{run['id']}/{path}")

    assert (
        np.load(io.BytesIO(get("outputs").content))["output_0"].ravel().tolist() == run["outputs"][0]["data"]
    )
    eager = safetensors.numpy.load(get("outputs?of=eager&format=safetensors").content)
    assert eager["output_0"].ravel().tolist() == run["eager_outputs"][0]["data"]
    assert get("model").content == mlp_file.read_bytes()
    for stage in ("torch", "tosa", "linalg", "llvm"):
        assert f"{stage}." in get(f"ir/{stage}").text
    refusal(get("inputs"), 404)
    refusal(get("ir/assembly"), 404)
    refusal(get("outputs?of=nobody"), 422)


@pytest.mark.parametrize("encoding", ["files", "data"])
def test_a_model_id_stands_for_the_upload_and_finds_its_code(run, server, encoding):
    options = json.dumps({"model_id": run["model"]["id"], "timing_budget_s": 0, "threads": 1})
    again = server.client.post("/v1/runs", **{encoding: {"options": options}}).raise_for_status().json()
    assert (again["model"], again["outputs"], again["timing"]["cached"]) == (
        run["model"],
        run["outputs"],
        True,
    )


def test_code_built_beside_pickled_inputs_serves_only_that_pair(server):
    model, pickled = probes.working_after("'pair'"), io.BytesIO()
    torch.save(torch.ones(1, 8), pickled)
    posts = (pickled.getvalue(), pickled.getvalue(), probes.INPUTS)
    assert [server.post(model, inputs).json()["timing"]["cached"] for inputs in posts] == [False, True, False]


def test_deleting_a_run_frees_its_files_and_code(server):
    def stored():
        return {
            path for part in ("files", "cache") for path in (server.data / part).rglob("*") if path.is_file()
        }

    before = stored()
    run = server.post(probes.working_after("'deleted'"), probes.INPUTS).raise_for_status().json()
    assert stored() > before
    assert server.client.delete(f"/v1/runs/{run['id']}").status_code == 204
    assert stored() == before
    refusal(server.client.get(f"/v1/runs/{run['id']}"), 404)
    refusal(server.post(model_id=run["model"]["id"]), 404)


def test_events_follow_a_run_that_was_not_waited_for(server, mlp_file):
    accepted = server.post(mlp_file, wait=False)
    assert (accepted.status_code, accepted.json()["status"]) == (202, "queued")
    for _ in ("live", "replayed"):
        lines = server.client.get(accepted.headers["Location"] + "/events").text.splitlines()
        *stages, end = [
            json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")
        ]
        assert end["status"] == "done" and stages == end["progress"]
        assert {"load", "compile", "parity"} <= {step["stage"] for step in stages}


def test_a_bundled_example_runs_and_keeps_its_model(server):
    name = server.client.get("/v1/examples").json()["examples"][0]["name"]
    run = (
        server.client.post(f"/v1/examples/{name}/runs", json={"timing_budget_s": 0}).raise_for_status().json()
    )
    assert (run["example"], run["parity"]["verdict"]) == (name, "pass")
    model = server.client.get(f"/v1/runs/{run['id']}/model").content
    assert hashlib.sha256(model).hexdigest() == run["model"]["id"]
    refusal(server.client.post("/v1/examples/absent/runs"), 404)


def test_lists_page_newest_first_and_export_as_text(server):
    names = ["=1+1 listed", "@listed", " -listed", 'a,"b"\nlisted 模型']
    for name in names:
        server.post(b"not a model", name=name)
    first = server.client.get("/v1/runs", params={"q": "LISTED", "limit": 3}).json()
    rest = server.client.get("/v1/runs", params={"q": "LISTED", "cursor": first["next"]}).json()
    assert [row["name"] for row in first["runs"] + rest["runs"]] == names[::-1] and rest["next"] is None

    export = server.client.get("/v1/runs/export?q=listed&order=asc").content.decode("utf-8-sig")
    assert [row["name"] for row in csv.DictReader(io.StringIO(export))] == [
        *(f"'{n}" for n in names[:3]),
        names[3],
    ]
    assert (
        server.client.get("/v1/runs/export?q=listed&format=json").json()["runs"]
        == first["runs"] + rest["runs"]
    )


def test_a_files_name_stays_text(server):
    name = 'ü "x";.pt2'
    body = b'--b\r\nContent-Disposition: form-data; name="model"; filename="../../\xc3\xbc \\"x\\";.pt2"\r\n\r\n?\r\n--b--'  # noqa: E501
    reply = server.client.post(
        "/v1/runs", content=body, headers={"Content-Type": "multipart/form-data; boundary=b"}
    )
    assert server.run(reply.json()["id"])["name"] == name
    header = server.client.get(f"/v1/runs/{reply.json()['id']}/model").headers["Content-Disposition"]
    assert header == "attachment; filename*=utf-8''%C3%BC%20%22x%22%3B.pt2"


def test_bad_uploads_say_what_came_and_harm_nothing(run, server, mlp_file):
    weights = io.BytesIO()
    torch.save(models.mlp()[0].state_dict(), weights)
    for reply, said in (
        (server.post(b""), "empty"),
        (server.post(mlp_file.read_bytes()[:500]), "truncated"),
        (server.post(weights.getvalue()), "state_dict"),
        (server.post(mlp_file, npz(a=np.zeros((2, 8)), b=np.zeros(1))), "but 2 came"),
        (server.post(mlp_file, npz(input=np.zeros((2, 9)))), "shape [2, 9] came"),
        (server.post(mlp_file, thread=1), "did you mean 'threads'"),
        (server.post(mlp_file, name="\ud800"), "nicode"),
        (server.post(mlp_file, model_id="0" * 64), "Both"),
        (server.post(), "neither"),
        (server.client.post("/v1/runs", files={"modle": b"x"}), "modle"),
    ):
        assert said in refusal(reply, 422)
    assert server.run(run["id"]) == run


@pytest.mark.parametrize(
    ("code", "said"),
    [("import ctypes; ctypes.string_at(0)", "signal 11"), ("import os; os._exit(0)", "status 0")],
)
def test_a_crash_fails_one_run_and_no_more(server, mlp_file, code, said):
    reply = server.post(probes.running(code))
    assert said in refusal(reply, 422, "worker_crashed")
    stored = server.run(reply.json()["id"])
    assert stored["status"] == "failed" and reply.json().items() <= stored.items()
    assert server.post(mlp_file).json()["parity"]["verdict"] == "pass"


@pytest.mark.parametrize(
    ("method", "path", "extra", "status"),
    [
        ("GET", "/absent", {}, 404),
        ("GET", "/v1/runs/%00", {}, 404),
        ("GET", "/docs/assets/absent.js", {}, 404),
        ("PUT", "/v1/runs", {}, 405),
        ("GET", "/v1/runs?limit=0", {}, 422),
        ("GET", "/v1/runs?q=%00", {}, 422),
        ("GET", "/v1/runs?cursor=x", {}, 422),
        ("POST", "/v1/runs", {}, 400),
        ("POST", "/v1/runs", {"json": {}}, 400),
        ("POST", "/v1/runs", {"data": {"model": "x"}}, 400),
        ("POST", "/v1/runs", {"files": [("model", b"x"), ("model", b"y")]}, 400),
        ("POST", "/v1/runs", {"files": {"options": b" " * 70_000}}, 413),
    ],
)
def test_every_error_has_the_one_form(server, method, path, extra, status):
    refusal(server.client.request(method, path, **extra), status)


def test_metrics_and_logs_record_a_request(run, server):
    reply = server.post(b"not a model")
    metrics = server.client.get("/metrics").text
    assert 'torchkiln_http_requests_total{method="POST",route="/v1/runs",status="422"}' in metrics
    assert 'torchkiln_verdicts_total{verdict="pass"}' in metrics and run["id"] not in metrics
    lines = [json.loads(line) for line in server.stderr.read_text().splitlines()]
    events = [line["event"] for line in lines if line.get("request_id") == reply.headers["X-Request-ID"]]
    assert events == ["job ended", "request"]


@pytest.mark.parametrize(
    "path", ["/v1/runs", "/v1/runs/absent", "/v1/runs/export", "/v2", "/metrics", "/healthz"]
)
def test_no_reply_with_data_may_be_cached(server, path):
    assert server.client.get(path).headers["Cache-Control"] == "no-store"


def test_cancelling_never_deletes(run, server):
    active = server.post(probes.sleeping(), wait=False).json()["id"]
    for run_id, status in ((active, "cancelled"), (active, "cancelled"), (run["id"], "done")):
        assert server.client.post(f"/v1/runs/{run_id}/cancel").json()["status"] == status
    assert server.run(run["id"]) == run


def test_a_run_is_repeated_with_its_names_and_takes_other_inputs(server, tmp_path):
    def repeat(run, **parts):
        return server.client.post(f"/v1/runs/{run['id']}/repeat", files=parts).raise_for_status().json()

    failed = server.post(models.save(*models.mlp(), tmp_path / "mine.pt", "fx"), atol=0.5, wait=False).json()
    assert server.ended(failed["id"])["code"] == "missing_inputs"
    given = repeat(failed, inputs=("x.json", probes.INPUTS))
    again = repeat(given)
    drawn = repeat(given, options=(None, json.dumps({"input_specs": [{"shape": [3, 8]}]})))
    assert (again["name"], again["model_filename"], again["inputs_filename"]) == (
        "mine.pt",
        "mine.pt",
        "x.json",
    )
    assert (again["outputs"], again["options"]) == (given["outputs"], {"timing_budget_s": 0, "atol": 0.5})
    assert (drawn["inputs_filename"], drawn["outputs"][0]["shape"][0]) == (None, 3)


def test_runs_share_a_setup_only_if_they_can_be_compared(server):
    def setup(model=b"one", inputs=None, **options):
        run_id = server.post(model, inputs, **options).json()["id"]
        return next(
            row["setup"] for row in server.client.get("/v1/runs").json()["runs"] if row["id"] == run_id
        )

    plain, named = setup(), setup(name="net")
    assert (setup(seed=0, timing_budget_s=1), setup(b"two", name="net")) == (plain, named)
    assert len({plain, named, setup(b"two"), setup(inputs=b"[1]"), setup(rtol=0.1), setup(threads=77)}) == 6


@pytest.mark.parametrize(
    ("method", "route"),
    [
        ("GET", "/v2/models/{name}"),
        ("GET", "/v2/models/{name}/ready"),
        ("GET", "/v2/models/{name}/versions/{version}/config"),
        ("POST", "/v2/models/{name}/versions/{version}/infer"),
        ("GET", "/v1/runs/{id}/diagnosis"),
        ("GET", "/v1/lowerings/{id}/inputs"),
    ],
)
def test_metrics_label_a_request_with_its_whole_route(server, method, route):
    server.client.request(method, route.format(name="absent", version=1, id="absent"))
    assert f'{{method="{method}",route="{route}",status="404"}}' in server.client.get("/metrics").text

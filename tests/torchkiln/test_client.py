"""`torchkiln.Client`, and the commands that use it, against a real server."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch.testing import assert_close

import torchkiln
from tests import models
from tests.service.server import Server, refusal
from torchkiln import TorchKilnError
from torchkiln._cli import main

KEY = "a-key-for-this-test-alone"
X = np.linspace(-1, 1, 16, dtype=np.float32).reshape(2, 8)
ARTIFACT = Path(__file__).with_name("version_1.kiln")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = {"TORCHKILN_API_KEY": KEY, "TORCHKILN_WORKERS": 1, "TORCHKILN_MAX_UPLOAD_MB": 1}
    with Server(tmp_path_factory.mktemp("server") / "data", settings) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with torchkiln.Client(server.url, api_key=KEY) as client:
        yield client


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    return models.save(*models.mlp(), tmp_path_factory.mktemp("models") / 'my "model" é.pt2')


@pytest.fixture(scope="module")
def expected():
    return models.mlp()[0](torch.from_numpy(X)).detach().numpy()


def test_a_run_and_all_that_it_gives(client, model_file, expected, tmp_path):
    progress, stages = [], []
    run = client.run(
        model_file,
        [X],
        name="mine",
        timing_budget_s=0,
        on_upload=lambda *sent: progress.append(sent),
        on_stage=stages.append,
    )
    assert (run.name, run.parity.verdict) == ("mine", "pass") and stages
    assert progress == sorted(progress) and progress[-1][0] == progress[-1][1] > model_file.stat().st_size
    assert client.get_run(run.id) == run and run.id in [row.id for row in client.list_runs()]
    assert_close(client.outputs(run.id), {"output_0": expected})
    assert "tosa." in client.ir(run.id, "tosa")
    assert client.diagnose(run.id).first_divergence is None
    assert client.check(model_id=run.model.id).supported
    for _ in range(2):
        client.save_artifact(run.id, tmp_path / "model.kiln")
        assert_close(torchkiln.load(tmp_path / "model.kiln")(X), expected)
    client.delete_run(run.id)
    with pytest.raises(TorchKilnError) as raised:
        client.save_artifact(run.id, tmp_path / "model.kiln")
    assert (raised.value.status, raised.value.code) == (404, "not_found") and raised.value.hint
    torchkiln.load(tmp_path / "model.kiln")


def test_a_dataset_is_judged_and_its_worst_sample_comes_back(client, tmp_path):
    model, samples = (
        models.save(*models.mlp(), tmp_path / "mlp.pt", "fx"),
        np.stack([X * scale for scale in range(1, 8)]),
    )
    np.save(tmp_path / "samples.npy", samples)
    run = client.run(model, dataset=tmp_path / "samples.npy", timing_budget_s=0)
    assert (run.dataset.samples, run.dataset.failed, run.dataset_filename) == (7, 0, "samples.npy")
    for worst in run.dataset.worst:
        client.save_sample(run.id, worst.index, tmp_path / "sample")
        (saved,) = safetensors.numpy.load_file(tmp_path / "sample").values()
        assert_close(saved, samples[worst.index])
    with pytest.raises(TorchKilnError, match="no sample 7"):
        client.save_sample(run.id, 7, tmp_path / "sample")
    assert client.diagnose(run.id).first_divergence is None
    assert client.serve("sampled", run_id=run.id).inputs[0].shape == X.shape
    client.delete_model("sampled")


def test_a_run_that_fails_parity_has_no_artifact(client, tmp_path):
    path = models.save(models.Fn(lambda x: x.tanh().sum()), (torch.randn(9999),), tmp_path / "sum.pt2")
    run = client.run(path, rtol=0, atol=0, trials=["seeds"], timing_budget_s=0)
    with pytest.raises(TorchKilnError, match="fails parity"):
        client.save_artifact(run.id, tmp_path / "model.kiln")


def test_a_served_model_is_called_on_arrays(client, model_file, expected):
    name = client.serve("mlp", model_file, timing_budget_s=0).inputs[0].name
    assert [model.name for model in client.list_models()] == ["mlp"]
    for x in (X, np.asfortranarray(X.astype(">f4")), torch.from_numpy(X)):
        assert_close(client.infer("mlp", {name: x}), {"output_0": expected})
    with pytest.raises(TorchKilnError, match="FP32"):
        client.infer("mlp", {name: torch.from_numpy(X).bfloat16()})
    with pytest.raises(TorchKilnError, match="shape") as raised:
        client.serve("mlp", model_file, [X.T])
    assert (raised.value.code, raised.value.status) == ("wrong_shape", 422)
    client.delete_model("mlp")
    assert client.list_models() == []


@pytest.mark.parametrize(
    ("method", "path", "part"),
    [
        ("POST", "/v1/runs", "model"),
        ("POST", "/v1/runs", "inputs"),
        ("POST", "/v1/checks", "model"),
        ("POST", "/v1/lowerings", "source"),
        ("PUT", "/v1/models/sneaky", "model"),
    ],
)
def test_an_artifact_is_never_accepted(server, method, path, part):
    response = server.client.request(method, path, files={part: ("model.pt2", ARTIFACT.read_bytes())})
    assert "native code" in refusal(response, 422, "artifact_refused")


def test_a_refusal_in_the_middle_of_an_upload_is_heard(client, tmp_path):
    (tmp_path / "large").write_bytes(bytes(30 << 20))
    with pytest.raises(TorchKilnError, match="TORCHKILN_MAX_UPLOAD_MB"):
        client.run(tmp_path / "large")


@pytest.mark.parametrize("name", ["..", "a/b", "?", "é #"])
def test_an_id_cannot_lead_to_another_route(client, name):
    with pytest.raises(TorchKilnError) as raised:
        client.get_run(name)
    assert raised.value.status == 404


@pytest.fixture
def run(server, model_file, capsys, monkeypatch):
    monkeypatch.setenv("TORCHKILN_API_KEY", KEY)

    def run(*words):
        status = main(
            [
                "run",
                str(model_file),
                "--server",
                server.url,
                "--json",
                "--timing-budget",
                "0",
                *map(str, words),
            ]
        )
        return status, json.loads(capsys.readouterr().out)

    return run


def test_inputs_and_options_go_up_and_outputs_come_down(run, tmp_path):
    (tmp_path / "x.json").write_text(json.dumps([[[1] * 8] * 2]))
    status, reply = run("--inputs", tmp_path / "x.json", "--trials", "zeros", "--outputs", tmp_path / "y.npz")
    assert (status, reply["status"], reply["parity"]["worst_trial"]) == (0, "done", "zeros")
    expected = models.mlp()[0](torch.ones(2, 8))
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "y.npz")["output_0"]), expected)


def test_a_failed_run_gives_the_server_s_error(run, tmp_path):
    (tmp_path / "x.json").write_text("[[1]]")
    status, reply = run("--inputs", tmp_path / "x.json")
    assert (status, reply["code"], reply["stage"]) == (2, "wrong_shape", "inputs")


def test_a_wrong_key_is_explained(run, monkeypatch):
    monkeypatch.setenv("TORCHKILN_API_KEY", "another")
    status, reply = run()
    assert status == 2 and "TORCHKILN_API_KEY" in reply["hint"]


def test_an_absent_server_is_explained(run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, reply = run("--server", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert (status, reply["code"]) == (2, "unreachable_server")


@pytest.mark.parametrize(
    ("status", "message", "hint"),
    [
        (504, "A proxy at", "time limit"),
        (413, "A proxy at", "size"),
        (502, "A proxy at", "down"),
        (404, "unlike TorchKiln", "path prefix"),
    ],
)
def test_a_proxys_error_page_is_told_from_a_wrong_address(status, message, hint):
    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy, ThreadPoolExecutor() as pool:
        pool.submit(proxy.handle_request)
        with (
            torchkiln.Client(f"127.0.0.1:{proxy.server_port}") as client,
            pytest.raises(TorchKilnError) as raised,
        ):
            client.list_models()
    assert raised.value.status == status and message in raised.value.message and hint in raised.value.hint

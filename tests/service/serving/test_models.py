"""A served model's life: put, replaced, killed, hung, put to sleep, restarted and deleted."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import httpx
import numpy as np
import psutil
import pytest
import torch
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.service.server import Server, all_dead, eventually, refusal
from tests.service.serving.clients import (
    connect,
    described,
    exported,
    infer,
    output_of,
    put,
    send_together,
    serve,
    serve_and_find_worker,
    triton_input,
)

KEY = "a-key-made-for-this-test"
X = torch.tensor([[1.0, -2.0]])


class Scales(torch.nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.tensor(float(factor)))

    def forward(self, x):
        return x * self.factor


class Tallies(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(1, 2))

    def forward(self, x, *, step: int):
        return {"total": self.total.add_(x * step).clone()}


class Waves(torch.nn.Module):
    def forward(self, x):
        return x.tanh() * x.expm1()


@pytest.fixture(scope="module")
def twice():
    return exported(Scales(2), X)


def factor(server, name):
    return output_of(infer(server, name, x=X))[0, 0].item()


def states(server):
    return {model["name"]: model["state"] for model in server.client.get("/v1/models").json()["models"]}


def test_replacing_drops_no_request_and_a_refused_model_changes_nothing(server, twice):
    old_worker = serve_and_find_worker(server, "scale", twice)
    done = threading.Event()

    def call_until_done(binary):
        def call():
            return client.infer("scale", [triton_input("x", X, binary)]).as_numpy("output_0")[0, 0]

        with connect(server) as client:
            seen = []
            while not done.wait(0.005):
                seen.append(call())
            return [*seen, call()]

    with ThreadPoolExecutor(3) as callers:
        calling = [callers.submit(call_until_done, binary) for binary in (True, True, False)]
        try:
            failing = put(server, "scale", exported(Waves(), torch.randn(64, 64)), rtol=0, atol=0)
            unreadable = put(server, "scale", b"no model")
            replaced = serve(server, "scale", exported(Scales(3), X))
        finally:
            done.set()
    assert "verdict is fail" in refusal(failing, 422, "parity_failed")
    assert server.run(failing.json()["id"])["parity"]["verdict"] == "fail"
    refusal(unreadable, 422, "bad_model")
    assert (replaced["version"], replaced["parity"]["verdict"]) == ("2", "pass")
    for seen in (each.result() for each in calling):
        assert seen == sorted(seen)
        assert set(seen) == {2, 3}
    assert all_dead([old_worker])

    assert server.client.delete("/v1/models/scale").status_code == 204
    refusal(infer(server, "scale", x=X), 404)
    refusal(server.client.delete("/v1/models/scale"), 404)


@pytest.mark.parametrize(
    ("name", "options", "finding"),
    [
        ("a b", {}, "letters, digits"),
        ("stats", {}, "letters, digits"),
        ("fine", {"threads": 0}, "threads"),
        ("fine", {"check_rate": 2}, "check_rate"),
    ],
)
def test_unusable_names_and_options(server, twice, name, options, finding):
    assert finding in refusal(put(server, name, twice, **options), 422)


def test_state_carries_from_call_to_call_and_other_arguments_are_built_in(server):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Tallies(), (X,), {"step": 10}), file)
    assert [spec["name"] for spec in serve(server, "tally", file.getvalue())["inputs"]] == ["x"]
    assert [factor(server, "tally") for _ in range(3)] == [10, 20, 30]
    server.client.delete("/v1/models/tally")


@pytest.mark.slow
def test_a_key_limits_a_restart_and_the_memory_bound(tmp_path, twice):
    settings = {"TORCHKILN_API_KEY": KEY, "TORCHKILN_INFER_TIMEOUT_S": 2, "TORCHKILN_MAX_WAITING_REQUESTS": 1}
    server = Server(tmp_path / "data", settings)
    with server:
        worker = serve_and_find_worker(server, "first", twice)
        first = described(server, "first")
        serve(server, "second", model_id=first["model_id"])
        serve(server, "spare", model_id=first["model_id"])
        check_key(server)
        check_access_on_the_fast_path(server)

        hung, waiting, crowding = send_together(server, "first", worker, [{"x": X}] * 3, lambda _: None)
        assert "TORCHKILN_INFER_TIMEOUT_S" in refusal(hung, 422, "timeout")
        assert output_of(waiting).equal(2 * X)
        assert "TORCHKILN_MAX_WAITING_REQUESTS" in refusal(crowding, 429)
        assert crowding.headers["retry-after"]

        server.client.post("/v2/repository/models/spare/unload").raise_for_status()
        for worker in server.workers():
            worker.kill()
        eventually(lambda: described(server, "second")["traffic"]["restarts"])
        eventually(lambda: states(server) == {"first": "ready", "second": "ready", "spare": "unloaded"})
        for run in server.client.get("/v1/runs").json()["runs"]:
            server.client.delete(f"/v1/runs/{run['id']}").raise_for_status()
        maps = psutil.Process(server.process.pid).memory_maps()
        assert not any("libtorch" in each.path for each in maps)
        each_mb = described(server, "second")["memory_mb"]

    server.env["TORCHKILN_SERVING_MEMORY_MB"] = str(1.6 * each_mb)
    with server:
        assert factor(server, "second") == 2
        assert states(server) == {"first": "asleep", "second": "ready", "spare": "unloaded"}
        assert factor(server, "first") == 2
        eventually(lambda: states(server) == {"first": "ready", "second": "asleep", "spare": "unloaded"})
        assert server.client.get("/v2/models/second/ready").status_code == 200

        large = exported(torch.nn.Embedding(int(each_mb) * 256, 1024), torch.tensor([0]))
        refused = put(server, "first", large)
        assert "TORCHKILN_SERVING_MEMORY_MB" in refusal(refused, 422, "memory_limit")
        assert factor(server, "first") == 2

        server.client.delete(f"/v1/runs/{refused.json()['id']}")
        for name in states(server):
            server.client.delete(f"/v1/models/{name}")
        eventually(lambda: not server.workers())
        assert "torchkiln_stored_bytes 0.0" in server.client.get("/metrics").text


def check_key(server):
    for method, path in (
        ("GET", "/v2/health/live"),
        ("GET", "/v1/models"),
        ("POST", "/v2/models/first/infer"),
    ):
        response = httpx.request(method, server.url + path, trust_env=False)
        refusal(response, 401)
        assert response.headers["www-authenticate"] == "Bearer"
    with connect(server) as client:
        inputs = [triton_input("x", X)]
        with pytest.raises(InferenceServerException, match="key is wrong"):
            client.infer("first", inputs, headers={"Authorization": "Bearer other"})
        result = client.infer("first", inputs, headers={"Authorization": f"Bearer {KEY}"})
        np.testing.assert_array_equal(result.as_numpy("output_0"), 2 * X)


def check_access_on_the_fast_path(server):
    """A connection that has been let in any number of times is checked again at the first changed byte."""
    body, length = triton.InferenceServerClient.generate_request_body([triton_input("x", X)])
    plain = {"Inference-Header-Content-Length": length}
    keyed = plain | {"Authorization": f"Bearer {KEY}"}
    url = server.client.base_url
    with closing(HTTPConnection(url.host, url.port)) as connection:

        def status(headers):
            connection.request("POST", "/v2/models/first/infer", body, headers)
            with connection.getresponse() as reply:
                reply.read()
                return reply.status

        for headers, refused in (
            (plain, 401),
            (keyed | {"Authorization": f"Bearer {KEY[:-1]}!"}, 401),
            (keyed | {"Origin": "https://elsewhere.example"}, 403),
        ):
            assert [status(each) for each in [keyed] * 4 + [headers] * 4] == [200] * 4 + [refused] * 4

"""A real server on a released store, with damaged files, a full disk, and a database that is failing."""

import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import psycopg
import pytest
import torch

from tests.service.postgres import new_database
from tests.service.server import Server, eventually, refusal
from tests.service.serving.clients import described, exported, infer, output_of, put, serve
from torchkiln._errors import TorchKilnError
from torchkiln.service import verify
from torchkiln.service.core.settings import load_settings
from torchkiln.service.jobs.supervisor import resident_bytes

# The data folder that the first release wrote (database revision 3): the served model `sum`, which adds
# its row's four numbers and 1, that model's run and diagnosis, a failed run, and a lowering.
RELEASED_STORE = Path(__file__).with_name("revision_3.tar.gz")


@pytest.fixture
def released(tmp_path):
    with tarfile.open(RELEASED_STORE) as archive:
        archive.extractall(tmp_path / "data", filter="data")
    return Server(tmp_path / "data", {"TORCHKILN_WORKERS": 1})


def answer(server):
    return output_of(infer(server, "sum", input=torch.ones(1, 4))).item()


def stored(server, sha256):
    return server.data / "files" / sha256[:2] / sha256


def findings(server, capsys):
    status = verify.main(["--data", str(server.data), "--json"])
    bad = json.loads(capsys.readouterr().out)["bad"]
    assert status == int(bool(bad))
    return {
        (file["problem"], user["kind"], user["id"], user["role"]) for file in bad for user in file["users"]
    }


def test_a_released_store_opens_whole_and_its_damage_is_found_and_repaired(released, capsys):
    assert findings(released, capsys) == set()
    with released as server:
        assert answer(server) == 5
        model = described(server, "sum")
        assert (model["checks"]["rate"], model["smallest_shapes"]) == (0.25, {"input": [1, 4]})
        rows = server.client.get("/v1/runs").json()["runs"]
        assert [(row["name"], row["status"]) for row in rows] == [("broken", "failed"), ("sum", "done")]
        run = f"/v1/runs/{model['run_id']}"
        assert server.client.get(f"{run}/diagnosis").json()["first_divergence"] is None
        (lowering,) = server.client.get("/v1/lowerings").json()["lowerings"]
        assert server.client.get(f"/v1/lowerings/{lowering['id']}").json()["outputs"][0]["data"] == [2, 4]
        again = server.client.post(f"{run}/repeat").raise_for_status().json()
        assert server.client.get("/v1/runs").json()["runs"][0]["setup"] == rows[1]["setup"]
        server.client.delete(f"/v1/runs/{again['id']}").raise_for_status()
        inputs = server.client.get(f"{run}/inputs").content

    file = stored(server, model["model_id"])
    intact, weights = file.read_bytes(), np.ones(4, np.float32).tobytes()
    file.write_bytes(intact.replace(weights, np.float32([1.5, 1, 1, 1]).tobytes()))
    assert findings(server, capsys) == {
        ("damaged", "run", model["run_id"], "model"),
        ("damaged", "served model", "sum", "model"),
    }
    with server:
        assert file.name in refusal(infer(server, "sum", input=torch.ones(1, 4)), 503, "file_damaged")
        file.write_bytes(intact[: len(intact) // 2])
        refusal(server.client.get(f"{run}/model"), 503, "file_damaged")
        refusal(server.post(None, inputs, model_id=model["model_id"]), 503, "file_damaged")
        assert server.post(intact, inputs).json()["outputs"][0]["data"] == [5, 9]
        server.client.post("/v2/repository/models/sum/load").raise_for_status()
        assert (answer(server), findings(server, capsys)) == (5, set())

        diagnosis = next(
            path for path in file.parents[1].glob("??/*") if b"first_divergence" in path.read_bytes()
        )
        diagnosis.unlink()
        assert findings(server, capsys) == {("missing", "run", model["run_id"], "diagnosis result")}
        assert server.client.post(f"{run}/diagnosis").raise_for_status().json()["nodes"]

        for path in file.parents[1].glob("??/*"):
            os.truncate(path, path.stat().st_size // 2)
        for path in ("", "/outputs", "/ir/llvm", "/inputs", "/diagnosis"):
            refusal(server.client.get(run + path), 503, "file_damaged")
        refusal(server.client.get(f"/v1/lowerings/{lowering['id']}"), 503, "file_damaged")
        assert verify.main(["--data", str(server.data)]) == 1
        assert f"  model of the run {model['run_id']} ('sum')" in capsys.readouterr().out
        assert server.client.delete(run).status_code == 204


def test_verify_makes_no_store_where_there_is_none(tmp_path):
    with pytest.raises(TorchKilnError, match="no store"):
        verify.main(["--data", str(tmp_path / "mistyped")])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_a_job_on_a_nearly_full_disk_blames_the_disk(tmp_path, mlp_file):
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"], check=False).returncode:
        pytest.skip("a small disk needs a mount namespace")
    (disk := tmp_path / "disk").mkdir()
    mount = [*private, "sh", "-c", 'mount -t tmpfs -o size=8m tmpfs "$0" && exec "$@"', disk]
    with Server(disk, {"TORCHKILN_WORKERS": 1}, wrapper=mount) as server:
        seen = Path(f"/proc/{server.process.pid}/root{disk}")

        def post_with(free_kb):
            (seen / "filler").write_bytes(bytes(shutil.disk_usage(seen).free - 1024 * free_kb))
            refusal(reply := server.post(mlp_file), 413, "disk_full")
            (seen / "filler").unlink()
            return reply.json()["stage"]

        # In a new store the database's log must grow, so the database is the first to find no room.
        assert {post_with(free_kb) for free_kb in (16, 48, 96)} & {"request", "queue"}
        for _ in range(12):
            refusal(server.post(b"not a model"), 422)
        shutil.rmtree(seen / "cache", ignore_errors=True)
        assert post_with(16) not in ("request", "queue")
        assert server.post(mlp_file).json()["parity"]["verdict"] == "pass"


@pytest.mark.slow
def test_models_and_metrics_go_on_while_the_database_is_read_only_or_away(postgres, tmp_path):
    def switch(statement):
        admin.execute(f"ALTER DATABASE {name} {statement}")
        admin.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s", [name])

    def reads_go_on():
        assert answer(server) == 4
        for path in ("/v2/models/sum/ready", "/v2/models/sum", "/v2/health/ready", "/v1/models", "/healthz"):
            server.client.get(path).raise_for_status()
        return server.client.get("/metrics").raise_for_status().text

    def writes():
        yield server.post(b"model")
        yield put(server, "other", model)
        yield server.client.delete(f"/v1/runs/{run_id}")
        yield server.client.delete("/v1/models/sum")
        yield server.client.post("/v2/repository/models/sum/unload")

    linear = torch.nn.Linear(4, 1, bias=False)
    torch.nn.init.ones_(linear.weight)
    model, url = exported(linear, torch.ones(1, 4)), new_database(postgres)
    name = psycopg.conninfo.conninfo_to_dict(url)["dbname"]
    server = Server(tmp_path / "data", {"TORCHKILN_DATABASE_URL": url})
    with psycopg.connect(postgres, autocommit=True) as admin:
        with server:
            run_id = serve(server, "sum", model)["run_id"]
            switch("ALLOW_CONNECTIONS false")
            assert "torchkiln_database_up 0.0" in reads_go_on()
            for reply in writes():
                refusal(reply, 503, "database_unavailable")
            admin.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
            accepted = eventually(
                lambda: (reply := put(server, "late", model, wait=False)).is_success and reply
            )
            server.kill()

        switch("SET default_transaction_read_only = on")
        with server:
            assert answer(server) == 4 and "torchkiln_database_up 1.0" in reads_go_on()
            for reply in writes():
                assert "read-only" in refusal(reply, 503, "database_unavailable")
            admin.execute(f"ALTER DATABASE {name} RESET default_transaction_read_only")
            eventually(lambda: server.client.get(accepted.headers["Location"]).json()["status"] == "done")
            assert output_of(infer(server, "late", input=torch.ones(1, 4))).item() == 4


def test_the_ports_that_kubernetes_sets_for_a_service_are_ignored(monkeypatch):
    monkeypatch.setenv("TORCHKILN_PORT", "tcp://10.0.0.11:80")
    monkeypatch.setenv("TORCHKILN_GRPC_PORT", "tcp://10.0.0.12:8001")
    assert (load_settings().port, load_settings().grpc_port, load_settings(port=9).port) == (8000, None, 9)
    monkeypatch.setenv("TORCHKILN_PORT", "eighty")
    with pytest.raises(TorchKilnError, match="TORCHKILN_PORT"):
        load_settings()


def test_memory_is_counted_under_gvisor_too():
    assert resident_bytes({"VmRSS": 900, "RssAnon": 300, "RssFile": 600}) == 300 * 1024
    assert resident_bytes({"VmSize": 5000, "VmRSS": 900, "VmData": 2000}) == 900 * 1024

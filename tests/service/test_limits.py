"""One server with tight limits, a key, and PostgreSQL."""

import io
import resource
import signal
import zipfile

import httpx
import psutil
import pytest

from tests import models
from tests.service import probes
from tests.service.postgres import running_postgres
from tests.service.server import Server, eventually, refusal

KEY = "a-key-for-the-tests"
LIMITS = {
    "WORKERS": 1,
    "MAX_QUEUE": 1,
    "MAX_UPLOAD_MB": 1,
    "MAX_UNPACKED_MB": 2,
    "MAX_TENSOR_MB": 1,
    "MAX_JSON_DEPTH": 5,
    "MAX_GRAPH_NODES": 2,
    "MAX_SCRATCH_MB": 5,
    "MAX_STORED_MB": 2,
    "JOB_TIMEOUT_S": 6,
    "JOB_MEMORY_MB": 200,
    "API_KEY": KEY,
}


@pytest.fixture(scope="module")
def tight(tmp_path_factory):
    with running_postgres() as url:
        env = {f"TORCHKILN_{name}": value for name, value in (LIMITS | {"DATABASE_URL": url}).items()}
        with Server(tmp_path_factory.mktemp("tight") / "data", env) as running:
            yield running


def leftovers(server):
    return [path for path in (server.data / "torchkiln-work").iterdir() if path.is_file()]


def test_an_upload_over_the_limit_is_refused_with_or_without_a_length(tight):
    def chunks():
        yield b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\n'
        yield from [bytes(2**16)] * 64

    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    for reply in (
        tight.post(bytes(2**20 + 1)),
        tight.post(bytes(2**25)),
        tight.client.post("/v1/runs", content=chunks(), headers=headers),
    ):
        assert "TORCHKILN_MAX_UPLOAD_MB" in refusal(reply, 413)
    assert leftovers(tight) == []


def test_what_a_small_file_expands_to_is_limited(tight, mlp_file, tmp_path):
    bomb = io.BytesIO()
    with zipfile.ZipFile(bomb, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(2**23))
    fx = models.save(*models.mlp(), tmp_path / "mlp.pt", "fx")
    for reply, setting in (
        (tight.post(bomb.getvalue()), "MAX_UNPACKED_MB"),
        (tight.post(mlp_file, bomb.getvalue()), "MAX_UNPACKED_MB"),
        (tight.post(fx, input_specs=[{"shape": [10**9, 8]}]), "MAX_TENSOR_MB"),
        (tight.post(mlp_file, b"[" * 9 + b"]" * 9), "MAX_JSON_DEPTH"),
        (tight.post(mlp_file), "MAX_GRAPH_NODES"),
    ):
        assert f"TORCHKILN_{setting}" in refusal(reply, 413)


@pytest.mark.parametrize(
    ("code", "setting"),
    [
        ("import time; time.sleep(600)", "JOB_TIMEOUT_S"),
        ("import time; held = b'x' * (300 << 20); time.sleep(600)", "JOB_MEMORY_MB"),
        (
            "import mmap, time; m = mmap.mmap(-1, 300 << 20); m[::4096] = b'x' * 76800; time.sleep(9)",
            "JOB_MEMORY_MB",
        ),
        ("import torch; torch.ones(1 << 33)", "JOB_MEMORY_MB"),
        ("bytearray(1 << 33)", "JOB_MEMORY_MB"),
        ("open('big', 'wb').write(bytes(6 << 20))", "MAX_SCRATCH_MB"),
        (
            "import time; [open(n, 'wb').write(bytes(2 << 20)) for n in 'abcd']; time.sleep(9)",
            "MAX_SCRATCH_MB",
        ),
    ],
    ids=["time", "memory", "shared-memory", "tensor", "bytes", "one-file", "many-files"],
)
def test_a_job_past_a_limit_is_stopped(tight, code, setting):
    assert f"TORCHKILN_{setting}" in refusal(tight.post(probes.running(code)), 422)
    eventually(lambda: not tight.workers(), timeout=5)


def test_a_full_store_refuses_until_a_run_is_deleted(tight):
    replies = [tight.post(bytes([fill]) * 900_000) for fill in range(3)]
    assert "TORCHKILN_MAX_STORED_MB" in refusal(replies[2], 413, "store_full")
    for reply in replies[:2]:
        tight.client.delete(f"/v1/runs/{reply.json()['id']}").raise_for_status()
    refusal(tight.post(bytes([2]) * 900_000), 422, "bad_model")


def test_a_write_that_the_disk_refuses_fails_one_request(tight):
    process = psutil.Process(tight.process.pid)
    before = process.rlimit(resource.RLIMIT_FSIZE)
    process.rlimit(resource.RLIMIT_FSIZE, (200_000, before[1]))
    try:
        refusal(tight.post(b"x" * 300_000), 413, "disk_full")
        refusal(tight.post(b"small"), 422, "bad_model")
    finally:
        process.rlimit(resource.RLIMIT_FSIZE, before)
    assert leftovers(tight) == []


def test_the_queue_is_bounded_and_jobs_can_be_cancelled(tight):
    running, queued = (tight.post(probes.sleeping(), wait=False).json()["id"] for _ in range(2))
    full = tight.post(probes.sleeping(), wait=False)
    assert "TORCHKILN_MAX_QUEUE" in refusal(full, 429) and int(full.headers["Retry-After"]) >= 1
    eventually(lambda: tight.run(running)["stage"] == "load")
    assert tight.run(queued)["status"] == "queued"
    refusal(tight.client.get(f"/v1/runs/{running}/outputs"), 404)
    for run_id in (queued, running):
        assert tight.client.delete(f"/v1/runs/{run_id}").json()["status"] == "cancelled"
    assert tight.workers() == []
    refusal(tight.post(b"room again"), 422, "bad_model")
    assert tight.run(queued)["progress"] == []


def test_the_key_guards_all_data_and_reaches_no_log(tight):
    with httpx.Client(base_url=tight.url, trust_env=False) as stranger:
        document = stranger.get("/openapi.json").json()
        routes = [(method, path) for path, methods in document["paths"].items() for method in methods]
        assert len(routes) > 10
        for method, path in routes:
            for header in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": KEY}):
                reply = stranger.request(method, path, headers=header)
                if path == "/healthz":
                    assert reply.json()["auth"] is True
                else:
                    refusal(reply, 401)
                    assert reply.headers["WWW-Authenticate"] == "Bearer"
        refusal(stranger.get("/v1/runs", headers={b"Authorization": b"Bearer \xff"}), 401)
        stranger.get(f"/v1/runs/{KEY}?key={KEY}", headers={"X-Request-ID": KEY})
    assert tight.client.get("/v1/runs", headers={"Host": "kiln.example"}).status_code == 200
    refusal(tight.client.get("/v1/runs", headers={"Origin": "http://other.example"}), 403)
    eventually(lambda: "/v1/runs/[redacted]" in tight.stderr.read_text(), timeout=5)
    assert KEY not in tight.stderr.read_text() + tight.stdout.read_text()


def test_the_workers_parent_is_replaced_if_it_dies(tight):
    run_id = tight.post(probes.sleeping(), wait=False).json()["id"]
    (worker,) = eventually(tight.workers)
    eventually(lambda: tight.run(run_id)["stage"] == "load")
    worker.parent().send_signal(signal.SIGKILL)
    assert tight.ended(run_id)["code"] == "worker_crashed"
    refusal(tight.post(b"not a model"), 422, "bad_model")

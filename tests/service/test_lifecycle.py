"""Starting, stopping and being killed."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service import probes
from tests.service.server import Server, all_dead, eventually, refusal
from torchkiln.service.jobs.scheduler import MAX_ATTEMPTS
from torchkiln.service.store.database import open_database
from torchkiln.service.store.tables import jobs


@pytest.mark.slow
def test_no_job_is_lost_and_no_worker_is_left(tmp_path, mlp_file):
    server = Server(tmp_path / "data", {"TORCHKILN_WORKERS": 2})
    with server:
        done = server.post(mlp_file).raise_for_status().json()
        stuck, cursed, queued = (
            server.post(model, wait=False).json()["id"]
            for model in (probes.sleeping(), probes.sleeping(), mlp_file)
        )
        eventually(lambda: server.run(stuck)["stage"] == server.run(cursed)["stage"] == "load")
        family = server.descendants()
        assert len(family) == 3
        server.kill()
        eventually(lambda: all_dead(family), timeout=5)

    with open_database(f"sqlite:///{server.data}/torchkiln.db").begin() as connection:
        connection.execute(jobs.update().where(jobs.c.id == cursed).values(attempts=MAX_ATTEMPTS))

    with server, ThreadPoolExecutor() as pool:
        assert server.run(done["id"]) == done
        assert server.run(cursed)["code"] == "interrupted"
        assert server.ended(queued)["parity"]["verdict"] == "pass"
        assert server.run(stuck)["status"] == "running"

        waiting = pool.submit(server.post, probes.sleeping())
        eventually(lambda: len(server.workers()) == 2)
        family = server.descendants()
        assert server.stop() == 0 and all_dead(family)
        refusal(waiting.result(), 503, "stopping")

    with server:
        eventually(lambda: server.run(waiting.result().json()["id"])["stage"] == "load")


@pytest.mark.slow
def test_examples_run_on_an_empty_store_only(tmp_path):
    server = Server(tmp_path / "data", flags=["--examples"])
    for passes in (3, 0):
        with server:
            eventually(lambda: f"Dashboard: {server.url}/" in server.stdout.read_text(), timeout=300)
            assert len(re.findall(r"parity pass .* speed-up \d", server.stdout.read_text())) == passes
            assert len(server.client.get("/v1/runs").json()["runs"]) == 3


def test_beyond_loopback_a_key_is_made_and_printed(tmp_path):
    with Server(tmp_path / "data", flags=["--host", "0.0.0.0"]) as server:
        key = re.search(r"API key: (\S{32,})", server.stdout.read_text())[1]
        refusal(server.client.get("/v1/runs"), 401)
        assert server.client.get("/v1/runs", headers={"Authorization": f"Bearer {key}"}).status_code == 200
    assert key not in server.stderr.read_text()


@pytest.mark.parametrize("clash", ["another server is using it", "Cannot listen", "TORCHKILN_WORKERS"])
def test_a_start_that_cannot_work_says_why(server, tmp_path, clash):
    flags = {
        "another server is using it": ["--data", server.data],
        "Cannot listen": ["--port", server.url.rpartition(":")[2]],
        "TORCHKILN_WORKERS": ["--workers", "0"],
    }[clash]
    command = [sys.executable, "-m", "torchkiln.service.main", "--port", "0", "--data", tmp_path, *flags]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert ended.returncode == 2 and clash in ended.stderr and "Traceback" not in ended.stderr

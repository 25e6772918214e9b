"""Two servers on one PostgreSQL, one FTP store and a Ray cluster of two nodes, all of them real.

The tests share these, and those that kill something come last.
"""

import io
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import psycopg
import pytest

from tests.service import probes
from tests.service.ftp import Ftp
from tests.service.nodes import Cluster, free_port
from tests.service.postgres import new_database
from tests.service.server import Server, all_dead, eventually, refusal
from torchkiln._measure.timing import cpu_name
from torchkiln._workbench.cookbook import FOLDER

pytestmark = pytest.mark.slow

LEASE_S = 6


@pytest.fixture(scope="module")
def site(postgres, tmp_path_factory):
    """Each node has two cores. Each server runs two jobs at once, and lets one more wait."""
    folder = tmp_path_factory.mktemp("site")
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster())
        nodes = [cluster.add(cores=2, head=True), cluster.add(cores=2)]
        database = new_database(postgres)
        admin = stack.enter_context(psycopg.connect(database, autocommit=True))
        admin.execute("CREATE ROLE a SUPERUSER LOGIN; CREATE ROLE b SUPERUSER LOGIN")
        env = cluster.env | {
            "TORCHKILN_FILES_URL": stack.enter_context(Ftp(folder)).url,
            "TORCHKILN_CACHE_DIR": folder / "cache",
            "TORCHKILN_LEASE_S": LEASE_S,
            "TORCHKILN_WORKERS": 2,
            "TORCHKILN_THREADS": 1,
            "TORCHKILN_MAX_QUEUE": 1,
            "TORCHKILN_JOB_MEMORY_MB": 600,
        }
        a, b = (
            Server(folder / name, env | {"TORCHKILN_DATABASE_URL": database.replace("test@", f"{name}@")})
            for name in "ab"
        )
        with ThreadPoolExecutor() as pool:
            list(pool.map(stack.enter_context, (a, b)))
        yield SimpleNamespace(a=a, b=b, servers=[a, b], nodes=nodes, cluster=cluster, admin=admin)


def events(servers, event, **facts):
    """The lines of their logs that match."""
    lines = (line for server in servers for line in server.stderr.read_text().splitlines())
    logged = (json.loads(line) for line in lines if line.startswith("{") and line.endswith("}"))
    return [line for line in logged if (facts | {"event": event}).items() <= line.items()]


def workers(site):
    return [worker for node in site.nodes for worker in node.workers()]


def start(server, model, inputs=None, **options):
    return server.post(model, inputs, wait=False, **options).raise_for_status().json()["id"]


def loading(server, run_id):
    return server.run(run_id)["stage"] == "load"


def cancel(site, *run_ids):
    for run_id in reversed(run_ids):
        assert site.b.client.delete(f"/v1/runs/{run_id}").json()["status"] == "cancelled"
    eventually(lambda: not workers(site))


def gated():
    """A model that goes on to pass once its worker is sent SIGUSR1."""
    return probes.working_after("""
        import os, signal, time
        signal.signal(signal.SIGUSR1, lambda *_: os.environ.update(OPEN="1"))
        while not os.environ.get("OPEN"):
            time.sleep(0.05)
    """)


def waits_at_gate(worker):
    caught = Path(f"/proc/{worker.pid}/status").read_text().partition("SigCgt:")[2].split()[0]
    return int(caught, 16) >> (signal.SIGUSR1 - 1) & 1


def open_gate(worker):
    eventually(lambda: waits_at_gate(worker))
    worker.send_signal(signal.SIGUSR1)


def test_every_kind_of_job_runs_on_a_node_and_is_read_through_either_server(site, mlp_file):
    run = site.a.post(mlp_file, timing_budget_s=0.05).raise_for_status().json()
    assert (run["parity"]["verdict"], run["timing"]["cpu"], run["timing"]["cached"]) == (
        "pass",
        cpu_name(),
        False,
    )
    assert [step["stage"] for step in run["progress"]][:2] == ["load", "inputs"]
    assert site.b.run(run["id"]) == run
    other = site.b.client
    outputs = np.load(io.BytesIO(other.get(f"/v1/runs/{run['id']}/outputs").content))
    assert outputs["output_0"].ravel().tolist() == pytest.approx(run["outputs"][0]["data"])
    assert other.get(f"/v1/runs/{run['id']}/model").content == mlp_file.read_bytes()
    assert site.b.post(model_id=run["model"]["id"]).json()["timing"]["cached"]

    with ThreadPoolExecutor() as pool:
        asked = [pool.submit(each.client.post, f"/v1/runs/{run['id']}/diagnosis") for each in site.servers]
        assert [reply.result().json()["first_divergence"] for reply in asked] == [None, None]
    assert len(events(site.servers, "placed", kind="diagnosis")) == 1

    lowering = other.post("/v1/lowerings", files={"source": (FOLDER / "arith_on_tensors.mlir").read_bytes()})
    assert "arith.addf" in site.a.client.get(f"/v1/lowerings/{lowering.json()['id']}/steps/0").text
    assert other.get(f"/v1/runs/{run['id']}/artifact").raise_for_status().content
    assert other.post("/v1/checks", files={"model": mlp_file.read_bytes()}).status_code == 200


def test_ray_talks_to_nobody_outside(site):
    processes = [*(each for node in site.nodes for each in node.family()), *site.a.descendants()]
    assert not [each for each in processes if "dashboard.py" in " ".join(each.cmdline())]
    ends = [end for each in processes for link in each.net_connections() for end in (link.laddr, link.raddr)]
    assert {end.ip.removeprefix("::ffff:") for end in ends if end} == {"127.0.0.1"}


def test_a_worker_on_a_node_reaches_neither_ray_nor_any_secret(site):
    assert site.a.client.get("/healthz").json()["confinement"]["missing"] == []
    probe = probes.running(f"""
        import os, socket, sys
        refused = 0
        for attempt in (
            lambda: socket.create_connection(("127.0.0.1", {site.cluster.address.partition(":")[2]})),
            lambda: os.listdir("{site.cluster.folder}/ray"),
            lambda: open("/proc/{site.nodes[0].process.pid}/environ"),
        ):
            try:
                attempt()
            except PermissionError:
                refused += 1
        secrets = [name for name in os.environ if name.startswith(("RAY", "TORCHKILN_"))]
        raise RuntimeError(f"refused={{refused}} secrets={{secrets}} ray={{'ray' in sys.modules}}")
    """)
    assert "refused=3 secrets=[] ray=False" in refusal(site.a.post(probe), 422)


@pytest.mark.parametrize(
    ("code", "expected"),
    [("import ctypes; ctypes.string_at(0)", "worker_crashed"), ("b'x' * 2**31", "memory_limit")],
)
def test_a_model_that_ends_its_worker_is_tried_once(site, code, expected):
    reply = site.a.post(probes.running(code))
    refusal(reply, 422, expected)
    assert len(events(site.servers, "placed", job=reply.json()["id"])) == 1


def test_another_service_on_the_cluster_has_its_own_limits_and_its_workers_die_with_it(site, tmp_path):
    with Server(tmp_path / "data", site.cluster.env | {"TORCHKILN_JOB_TIMEOUT_S": 2}) as server:
        assert "2 s, set by TORCHKILN_JOB_TIMEOUT_S" in refusal(
            server.post(probes.sleeping()), 422, "timeout"
        )
        start(server, probes.sleeping())
        family = [*eventually(lambda: workers(site)), *server.descendants()]
        server.kill()
        eventually(lambda: all_dead(family))


def test_the_queue_its_progress_and_its_limit_are_shared(site):
    jobs = [start(site.a, probes.sleeping()) for _ in range(4)]
    for server in site.servers:
        eventually(lambda: all(loading(server, job) for job in jobs))  # noqa: B023
        assert server.client.get("/healthz").json()["running"] == 2
    assert [len(node.workers()) for node in site.nodes] == [2, 2]
    assert [len(events(site.servers, "placed", job=job)) for job in jobs] == [1] * 4

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(site.a.post, b"no model")
        eventually(lambda: site.b.client.get("/healthz").json()["queued"])
        refusal(site.b.post(b"one too many"), 429, "queue_full")
        # Only the other server gets a free worker, so it must be the one that runs the waiting job.
        theirs = next(job for job in jobs if events([site.b], "placed", job=job))
        with site.a.client.stream("GET", f"/v1/runs/{theirs}/events") as stream:
            site.a.client.delete(f"/v1/runs/{theirs}").raise_for_status()
            told = stream.read().decode()
        assert told.index('"stage":"load"') < told.index("event: end") < told.index('"cancelled"')
        refusal(waiting.result(), 422)
        assert events([site.b], "placed", job=waiting.result().json()["id"])
    cancel(site, *(job for job in jobs if job != theirs))


def test_a_timed_job_has_its_cores_reserved(site):
    timed = start(site.a, probes.sleeping(), threads=2, timing_budget_s=1)
    eventually(lambda: loading(site.a, timed))
    others = [start(site.a, probes.sleeping()) for _ in range(3)]
    eventually(lambda: sum(loading(site.a, job) for job in others) == 2)
    assert sorted(len(node.workers()) for node in site.nodes) == [1, 2]
    site.a.client.delete(f"/v1/runs/{timed}")
    eventually(lambda: all(loading(site.a, job) for job in others))
    cancel(site, *others)


def test_a_stalled_servers_job_is_taken_over_and_its_late_result_refused(site):
    job = start(site.a, gated(), probes.INPUTS)
    (first,) = eventually(lambda: workers(site))
    stalled, other = (site.a, site.b) if events([site.a], "placed", job=job) else (site.b, site.a)
    stalled.process.send_signal(signal.SIGSTOP)
    try:
        open_gate(first)
        (second,) = eventually(lambda: [each for each in workers(site) if each != first])
        eventually(lambda: workers(site) == [second])
    finally:
        stalled.process.send_signal(signal.SIGCONT)
    eventually(lambda: stalled.client.get("/healthz").json()["running"] == 0)
    assert stalled.run(job)["status"] == "running"
    open_gate(second)
    assert stalled.ended(job)["parity"]["verdict"] == "pass"
    assert eventually(lambda: events([other], "job ended", job=job))
    assert not events([stalled], "job ended", job=job)


def test_a_server_cut_off_from_the_database_stops_its_job_before_another_starts_it(site):
    job = start(site.a, probes.sleeping())
    (first,) = eventually(lambda: workers(site))
    cut_off, other = (site.a, site.b) if events([site.a], "placed", job=job) else (site.b, site.a)
    role = cut_off.data.name
    site.admin.execute(f"ALTER ROLE {role} NOLOGIN")
    try:
        site.admin.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = %s", [role]
        )
        refusal(cut_off.client.get("/v1/runs"), 503, "database_unavailable")
        eventually(lambda: events([other], "placed", job=job))
        assert all_dead([first])
    finally:
        site.admin.execute(f"ALTER ROLE {role} LOGIN")
    eventually(lambda: loading(cut_off, job))
    cancel(site, job)


def infer(server):
    row = {"name": "input", "datatype": "FP32", "shape": [2, 8], "data": list(range(16))}
    return server.client.post("/v2/models/mlp/infer", json={"inputs": [row]})


def test_a_killed_nodes_job_and_served_model_go_on_elsewhere(site, mlp_file):
    head, doomed = site.nodes
    site.a.client.put("/v1/models/mlp", files={"model": mlp_file.read_bytes()}).raise_for_status()
    answers = [infer(server).raise_for_status().json()["outputs"] for server in site.servers]
    assert answers[0] == answers[1]
    served = workers(site)
    assert [len(node.workers()) for node in site.nodes] == [1, 1]

    # Each takes a whole node.
    jobs = [start(site.a, gated(), probes.INPUTS, threads=2, timing_budget_s=0.01) for _ in site.nodes]
    eventually(lambda: all(loading(site.a, job) for job in jobs))
    doomed.kill()

    for server in site.servers:
        assert eventually(lambda: infer(server).json().get("outputs")) == answers[0]  # noqa: B023
    site.b.client.delete("/v1/models/mlp").raise_for_status()

    def all_ended():
        for worker in head.workers():
            with suppress(psutil.NoSuchProcess, OSError):
                if worker not in served and waits_at_gate(worker):
                    worker.send_signal(signal.SIGUSR1)
        return all(site.b.run(job)["status"] != "running" for job in jobs)

    eventually(all_ended)
    assert [site.b.run(job)["parity"]["verdict"] for job in jobs] == ["pass", "pass"]
    assert sorted(len(events(site.servers, "node lost", job=job)) for job in jobs) == [0, 1]


def test_without_its_head_a_server_says_so_and_still_answers(site, mlp_file):
    site.nodes[0].kill()
    assert site.cluster.address in refusal(site.a.post(mlp_file), 503, "cluster_unreachable")
    assert site.a.client.get("/v1/runs").json()["runs"][0]["status"] == "failed"


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["main", "--port", "0", "--ray-address", "ADDRESS"], "cannot be reached: Connection refused"),
        (["main", "--port", "0", "--ray-address", "ray://head"], "HOST:PORT"),
        (["cluster.main", "ADDRESS"], "cannot be reached: Connection refused"),
        (["cluster.main", "ADDRESS", "--head"], "Set RAY_AUTH_TOKEN"),
    ],
)
def test_a_start_that_cannot_work_says_why(tmp_path, monkeypatch, words, reason):
    monkeypatch.setenv("HOME", str(tmp_path))  # where Ray looks for a token
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    module, *flags = (word.replace("ADDRESS", f"127.0.0.1:{free_port()}") for word in words)
    command = [sys.executable, "-m", f"torchkiln.service.{module}", *flags]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120, check=False)
    assert ended.returncode == 2 and reason in ended.stderr and "Traceback" not in ended.stderr

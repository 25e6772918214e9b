"""Mixed requests from many clients, a fifth of them bad, while workers are killed at random.

    python -m benchmarks.soak [--requests 1000] [--clients 16]

Exits 1 on any 500, lost run, growth of the server, or /healthz over 100 ms at the 99th percentile.
"""

import argparse
import http.client
import multiprocessing
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from tests import models
from tests.service import probes
from tests.service.server import Server, eventually

GROWTH_MB = 15
GROWTH_DESCRIPTORS = 4
HEALTH_MS = 100


class Traffic:
    def __init__(self, server, folder):
        self.server = server
        self.files = [
            models.save(*build(), folder / f"{build.__name__}.pt2") for build in (models.mlp, models.convnet)
        ]
        self.fx = models.save(*models.mlp(), folder / "mlp.pt", "fx")
        self.crasher = probes.running("import ctypes; ctypes.string_at(0)")
        self.finished = [server.post(file).raise_for_status().json()["id"] for file in self.files]
        self.acknowledged = set(self.finished)
        self.unexpected = []

    def request(self, seed):
        rng = random.Random(seed)
        good = seed % 5 != 0
        reply = self._good(rng) if good else self._bad(rng)
        posted = reply.request.method == "POST"
        body = reply.json() if posted else {}
        if "id" in body:
            self.acknowledged.add(body["id"])
        if good:
            passed = body.get("parity", {}).get("verdict", "pass") == "pass"
            expected = (reply.is_success and passed) or body.get("code") == "worker_crashed"
        else:
            expected = reply.is_client_error
        if not expected:
            self.unexpected.append(f"{reply.request.url.path}: {reply.status_code} {reply.text[:200]}")
        return reply.status_code

    def _good(self, rng):
        server, run = self.server, f"/v1/runs/{rng.choice(self.finished)}"
        choices = {
            lambda: server.post(rng.choice(self.files)): 3,
            lambda: server.post(self.fx, probes.INPUTS): 1,
            lambda: server.post(self.files[0], timing_budget_s=0.05): 1,
            lambda: server.post(self.files[0], wait=False): 1,
            lambda: server.client.get("/v1/runs"): 2,
            lambda: server.client.get(run + rng.choice(["", "/outputs", "/ir/llvm"])): 4,
        }
        return rng.choices(list(choices), list(choices.values()))[0]()

    def _bad(self, rng):
        server, mlp = self.server, self.files[0]
        return rng.choice(
            [
                lambda: server.post(rng.randbytes(2000)),
                lambda: server.post(mlp.read_bytes()[: rng.randrange(1, 2000)]),
                lambda: server.post(mlp, b"[[1, 2, 3]]"),
                lambda: server.post(mlp, no_such_option=1),
                lambda: server.post(self.crasher),
                lambda: server.client.get("/v1/runs/absent"),
            ]
        )()


def poll_health(address, stop, results):
    """In a process of its own, so that the clients' threads do not delay it."""
    connection, milliseconds = http.client.HTTPConnection(address), []
    while not stop.wait(0.05):
        started = time.perf_counter()
        connection.request("GET", "/healthz")
        reply = connection.getresponse()
        reply.read()
        milliseconds.append((time.perf_counter() - started) * 1000 if reply.status == 200 else np.inf)
    results.put(milliseconds)


def kill_workers(server, stop, killed):
    rng = random.Random(0)
    while not stop.wait(rng.uniform(1, 5)):
        with suppress(psutil.NoSuchProcess, IndexError):
            worker = rng.choice(server.workers())
            worker.kill()
            killed.append(worker.pid)


def at_rest(server):
    """Resident megabytes and open descriptors, without the clients' connections."""
    eventually(lambda: (health := server.client.get("/healthz").json())["running"] + health["queued"] == 0)
    process = psutil.Process(server.process.pid)
    return process.memory_info().rss / 2**20, process.num_fds() - len(process.net_connections("tcp"))


def soak(server, traffic, requests, clients):
    context = multiprocessing.get_context("fork")
    stop, results, killed = context.Event(), context.Queue(), []
    context.Process(
        target=poll_health, args=(server.url.removeprefix("http://"), stop, results), daemon=True
    ).start()
    threading.Thread(target=kill_workers, args=(server, stop, killed), daemon=True).start()
    statuses, footprints, started = Counter(), [], time.monotonic()
    with ThreadPoolExecutor(clients) as pool:
        for quarter in np.array_split(range(requests), 4):
            statuses.update(pool.map(traffic.request, quarter.tolist()))
            footprints.append(at_rest(server))
    stop.set()
    health = results.get()
    stored = {
        run["id"]: run["status"] for run in server.client.get("/v1/runs/export?format=json").json()["runs"]
    }
    lost = [run for run in traffic.acknowledged if stored.get(run) not in ("done", "failed")]
    memory, descriptors = zip(*footprints, strict=True)
    p99 = np.percentile(health, 99)

    print(f"{requests} requests from {clients} clients in {time.monotonic() - started:.0f} s")
    print(f"statuses: {dict(sorted(statuses.items()))}; workers killed: {len(killed)}")
    print(f"runs acknowledged: {len(traffic.acknowledged)}; lost: {len(lost)}")
    print(f"server after each quarter: {[round(mb) for mb in memory]} MB, {list(descriptors)} descriptors")
    print(f"/healthz: median {np.median(health):.1f} ms, p99 {p99:.1f} ms, of {len(health)} calls")
    checks = {
        f"unexpected replies: {traffic.unexpected[:5]}": not traffic.unexpected,
        "runs were lost": not lost,
        "memory grew": memory[-1] - memory[0] <= GROWTH_MB,
        "descriptors grew": descriptors[-1] - descriptors[0] <= GROWTH_DESCRIPTORS,
        "/healthz was slow": p99 < HEALTH_MS,
    }
    return [failure for failure, held in checks.items() if not held]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--clients", type=int, default=16)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder, "data")) as server:
        failures = soak(server, Traffic(server, Path(folder)), arguments.requests, arguments.clients)
    sys.exit(f"FAILED: {'; '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()

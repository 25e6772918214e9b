"""From request to reply for a small cached model, with confinement and the default timing budget.

    python -m benchmarks.request_latency [--requests 10]

Exits 1 if the median is 1.5 s or more.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from tests.service.server import Server

TARGET_S = 1.5


def timed_post(server, model):
    started = time.perf_counter()
    run = server.client.post("/v1/runs", files={"model": model}).raise_for_status().json()
    assert run["timing"]["cached"] and run["timing"]["samples"] and run["parity"]["verdict"] == "pass"
    return time.perf_counter() - started, run["progress"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=10)
    parser.add_argument("--example", default="mlp", help="a bundled example's name")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder, "data")) as server:
        assert not server.client.get("/healthz").json()["confinement"]["missing"]
        first = server.client.post(f"/v1/examples/{arguments.example}/runs").raise_for_status().json()
        model = server.client.get(f"/v1/runs/{first['id']}/model").content
        seconds, progress = zip(*(timed_post(server, model) for _ in range(arguments.requests)), strict=True)
    median = statistics.median(seconds)
    print(f"{arguments.example}: median {median:.2f} s, slowest {max(seconds):.2f} s of {len(seconds)}")
    print("stages began at:", ", ".join(f"{step['stage']} {step['elapsed_s']:.2f}" for step in progress[-1]))
    sys.exit(f"FAILED: over {TARGET_S} s" if median >= TARGET_S else 0)


if __name__ == "__main__":
    main()

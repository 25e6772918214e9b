"""Kills the server with SIGKILL at random moments while clients post, then looks for every run.

    python -m benchmarks.recovery [--kills 20]

Exits 1 if an acknowledged run is lost or damaged, or a worker outlives the server.
"""

import argparse
import itertools
import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests import models
from tests.service.server import Server, all_dead, eventually

CLIENTS = 2


def post_until_killed(server, model, seed, acknowledged):
    """Each run has its own inputs, so that a kill can also land in the writing of a new file."""
    rng = random.Random(seed)
    while True:
        inputs = str([[[rng.random() for _ in range(8)] for _ in range(2)]]).encode()
        try:
            reply = server.post(model, inputs, wait=rng.random() < 0.3)
        except httpx.TransportError:
            return
        acknowledged[reply.raise_for_status().json()["id"]] = inputs
        time.sleep(rng.uniform(0, 0.5))


def intact(server, run_id, inputs):
    path = f"/v1/runs/{run_id}"
    if server.client.get(f"{path}/inputs").content != inputs:
        return "lost"
    run = server.ended(run_id)
    if run["status"] == "done" and run["parity"]["verdict"] == "pass":
        return "done" if server.client.get(f"{path}/outputs").is_success else "lost"
    return "failed with the reason" if run.get("code") == "interrupted" else "lost"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=20)
    kills = parser.parse_args().kills
    rng, seeds, acknowledged = random.Random(0), itertools.count(), {}
    with tempfile.TemporaryDirectory() as folder:
        model = models.save(*models.mlp(), Path(folder, "mlp.pt2"))
        server = Server(Path(folder, "data"), {"TORCHKILN_MAX_QUEUE": 10_000})
        for kill in range(kills):
            with server, ThreadPoolExecutor(CLIENTS) as pool:
                clients = [
                    pool.submit(post_until_killed, server, model, next(seeds), acknowledged)
                    for _ in range(CLIENTS)
                ]
                try:
                    if kill % 4:  # the others land while the service is still starting
                        eventually(server.workers)
                    time.sleep(rng.uniform(0, 4))
                    family = server.descendants()
                finally:
                    server.kill()
                eventually(lambda family=family: all_dead(family), timeout=5)
                for client in clients:
                    client.result()
        with server:
            outcomes = Counter(intact(server, run_id, inputs) for run_id, inputs in acknowledged.items())
    print(f"{kills} kills, {len(acknowledged)} runs acknowledged: {dict(outcomes)}; no worker left")
    sys.exit("FAILED: runs were lost" if outcomes["lost"] or not acknowledged else 0)


if __name__ == "__main__":
    main()

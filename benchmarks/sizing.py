"""What a job costs in CPU time and memory, and what a Ray cluster adds: the figures for sizing one.

    python -m benchmarks.sizing [MODEL...] [--jobs 3]

Each model is posted to a lone server and to one on a cluster of one node on loopback: once with an empty
cache, and then again. Timing is off, since it costs what `timing_budget_s` says. Then each serves `mlp`.
"""

import argparse
import io
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil
import safetensors.torch
import torch

from tests.service.nodes import Cluster
from tests.service.server import Server, eventually
from torchkiln._bench.models import build_model

MB = 2**20


class Meter:
    """Everything under some processes. A worker's CPU time passes to its parent when it ends."""

    def __init__(self, *roots):
        self._roots = [psutil.Process(root.process.pid) for root in roots]

    def _each(self, reading):
        total = 0
        for root in self._roots:
            for process in (root, *root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    total += reading(process)
        return total

    def cpu_s(self):
        return self._each(lambda process: sum(process.cpu_times()[:4]))

    def idle_mb(self):
        return self._each(lambda process: process.memory_full_info().pss) / MB

    def job_mb(self):
        """What a worker has beyond its parent's, as the memory limit counts it."""

        def own(process):
            return process.memory_info().rss - process.memory_info().shared

        def growth(process):
            parent = process.parent()
            forked = (
                "torchkiln.service.worker.parent" in process.cmdline()
                and process.cmdline() == parent.cmdline()
            )
            return max(0, own(process) - own(parent)) if forked else 0

        return self._each(growth) / MB


def files(name):
    model, inputs = build_model(name)
    archive = io.BytesIO()
    torch.export.save(torch.export.export(model, inputs), archive)
    return archive.getvalue(), safetensors.torch.save({f"arr_{n}": each for n, each in enumerate(inputs)})


def post(server, meter, model, inputs):
    """Seconds to the reply, CPU seconds, and the worker's peak megabytes."""
    cpu, began, peak = meter.cpu_s(), time.perf_counter(), 0

    def timed():
        run = server.post(model, inputs, threads=1).raise_for_status().json()
        assert run["parity"]["verdict"] == "pass"
        return time.perf_counter() - began

    with ThreadPoolExecutor(1) as pool:
        posting = pool.submit(timed)
        while wait([posting], 0.1).not_done:
            peak = max(peak, meter.job_mb())
    return posting.result(), meter.cpu_s() - cpu, peak


def inference_ms(server, model, inputs):
    served = server.client.put("/v1/models/m", files={"model": model, "options": (None, '{"threads": 1}')})
    (declared,) = served.raise_for_status().json()["inputs"]
    (tensor,) = safetensors.torch.load(inputs).values()
    request = {"inputs": [declared | {"shape": list(tensor.shape), "data": tensor.flatten().tolist()}]}
    prepared = server.client.build_request("POST", "/v2/models/m/infer", json=request)
    times = []
    for _ in range(500):
        began = time.perf_counter()
        server.client.send(prepared).raise_for_status()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def measure(title, server, nodes, uploads, jobs):
    meter = Meter(server, *nodes)
    server.post(b"waits for the workers' parent to import PyTorch")
    eventually(lambda: meter.job_mb() == 0)
    cpu = meter.cpu_s()
    time.sleep(3)
    print(f"\n{title}: idle, {(meter.cpu_s() - cpu) / 3:.3f} cores and {meter.idle_mb():.0f} MB", end="")
    print(f", of which the node has {Meter(*nodes).idle_mb():.0f} MB" if nodes else "")
    print(f"{'':12}{'upload MB':>10}{'cold s':>8}{'CPU s':>8}{'cached s':>10}{'CPU s':>8}{'peak MB':>9}")
    for name, (model, inputs) in uploads.items():
        cold_s, cold_cpu, peak = post(server, meter, model, inputs)
        cached = [post(server, meter, model, inputs) for _ in range(jobs)]
        cached_s, cached_cpu, _ = map(statistics.median, zip(*cached, strict=True))
        figures = f"{cold_s:8.2f}{cold_cpu:8.2f}{cached_s:10.2f}{cached_cpu:8.2f}{peak:9.0f}"
        print(f"{name:12}{len(model) / MB:10.1f}{figures}", flush=True)
    print(f"mlp served, as JSON: {inference_ms(server, *uploads['mlp']):.2f} ms at the median", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=["mlp", "resnet18", "minilm"])
    parser.add_argument("--jobs", type=int, default=3, help="cached jobs for each model")
    arguments = parser.parse_args()
    uploads = {name: files(name) for name in dict.fromkeys(("mlp", *arguments.models))}
    with tempfile.TemporaryDirectory() as folder:
        with Server(Path(folder, "alone")) as server:
            measure("One machine", server, [], uploads, arguments.jobs)
        with Cluster() as cluster:
            node = cluster.add(cores=2, head=True)
            with Server(Path(folder, "clustered"), cluster.env) as server:
                measure("On Ray", server, [node], uploads, arguments.jobs)


if __name__ == "__main__":
    main()

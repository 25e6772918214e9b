"""The benchmark's models through a real service with an empty store.

    python benchmarks/http_models.py [MODEL...]

Prints each verdict, the time from upload to reply, the service's peak memory and the share of operations
that went through TOSA. The exit status is 1 unless all pass.
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import httpx
import psutil
import safetensors.torch
import torch

from torchkiln._bench.catalogue import STANDARD_MODELS
from torchkiln._bench.models import build_model


@contextlib.contextmanager
def service(folder: Path, threads: int | None) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {name: value for name, value in os.environ.items() if not name.startswith("TORCHKILN_")}
    command = [
        Path(sys.executable).with_name("torchkiln"),
        "serve",
        "--port",
        str(port),
        "--data",
        folder / "data",
    ]
    command += ["--threads", str(threads)] if threads else []
    log = folder / "service.log"
    with log.open("w") as output:
        server = subprocess.Popen(
            command,
            env=settings | {"TORCHKILN_CACHE_DIR": str(folder / "cache")},
            stdout=output,
            stderr=output,
        )
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None) as client:
            while not _answers(client):
                if server.poll() is not None:
                    raise RuntimeError(f"The service did not start:\n{log.read_text()}")
                time.sleep(0.5)
            yield client, psutil.Process(server.pid)
    finally:
        server.terminate()
        server.wait()


def _answers(client: httpx.Client) -> bool:
    try:
        return client.get("/healthz").is_success
    except httpx.TransportError:
        return False


def resident_mb(server: psutil.Process) -> float:
    """Summed over the server and its workers, so pages that they share count more than once."""
    total = 0
    for process in (server, *server.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 2**20


def save(name: str, form: str, folder: Path) -> dict[str, Path]:
    model, args = build_model(name)
    parts = {"model": folder / "model.pt2", "inputs": folder / "inputs.safetensors"}
    if form == "torchscript":
        torch.jit.save(torch.jit.trace(model, args), parts["model"])
    else:
        torch.export.save(torch.export.export(model, args), parts["model"])
    safetensors.torch.save_file({f"arr_{i}": tensor for i, tensor in enumerate(args)}, parts["inputs"])
    return parts


def post(client: httpx.Client, server: psutil.Process, name: str, parts: dict[str, Path]) -> bool:
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(1) as pool:
        files = {part: stack.enter_context(path.open("rb")) for part, path in parts.items()}
        started, peak = time.perf_counter(), 0.0
        reply = pool.submit(client.post, "/v1/runs", files=files)
        while not wait([reply], timeout=0.25).done:
            peak = max(peak, resident_mb(server))
        seconds, run = time.perf_counter() - started, reply.result().json()
    if "error" in run:
        print(f"{name:<14}{run['error']}", flush=True)
        return False
    counts, verdict = run["lowering"], run["parity"]["verdict"]
    print(
        f"{name:<14}{verdict:<6}{seconds:6.1f} s{peak:7.0f} MB{run['timing']['speedup']:7.2f}x eager"
        f"{counts['tosa'] / (counts['tosa'] + counts['direct']):6.0%} TOSA"
        f"{counts['kernels']:5} kernels, {counts['plain_loops']} plain",
        flush=True,
    )
    return bool(verdict == "pass")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=list(STANDARD_MODELS)[:6])
    parser.add_argument("--format", choices=["export", "torchscript"], default="export")
    parser.add_argument("--threads", type=int, help="default: all cores")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        service(Path(scratch), arguments.threads) as (client, server),
    ):
        passed = [
            post(client, server, name, save(name, arguments.format, Path(scratch)))
            for name in arguments.models
        ]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())

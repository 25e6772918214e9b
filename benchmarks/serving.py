"""What serving adds to a call, and requests a second beside ONNX Runtime behind FastAPI.

    python -m benchmarks.serving [mlp] [resnet18] [minilm] [--rounds 5] [--keep DIR]

The sides take turns, and client and server share the machine's cores.
"""

import argparse
import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import torch
import tritonclient.http as triton

import torchkiln
from tests.service.server import Server
from tests.service.serving.clients import connect, described, exported, serve, triton_input
from torchkiln._bench.models import build_model
from torchkiln.backend.runtime.resources import available_resources

CLIENTS = 16
TURN_S = 0.25
LOAD_S = 2.5
SLOW_PATH = {"X-Request-ID": "benchmark"}  # a request with its own id is always parsed
REST_S = 0.1  # until the other side's threads have stopped spinning


def saved(path, make):
    if not path.exists():
        path.write_bytes(make())
    return path


class Endpoint:
    """A plain client with its request made ready, which takes little time from the server's cores."""

    def __init__(self, port, path, body, headers=()):
        self.port, self.request = port, ("POST", path, body, dict(headers))

    @classmethod
    def of_model(cls, server, name, inputs):
        body, json_bytes = triton.InferenceServerClient.generate_request_body(inputs)
        headers = {"Inference-Header-Content-Length": json_bytes}
        return cls(server.client.base_url.port, f"/v2/models/{name}/infer", body, headers)

    @contextmanager
    def caller(self):
        def call():
            connection.request(*self.request)
            response = connection.getresponse()
            body = response.read()
            assert response.status == 200, body
            return body

        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            yield call

    def check(self, expected):
        with self.caller() as call:
            found = np.frombuffer(call()[-expected.nbytes :], np.float32)
        np.testing.assert_allclose(found, expected.reshape(-1), atol=1e-3)

    def rate(self):
        def count(_):
            with self.caller() as call:
                return len(timings(call, LOAD_S))

        time.sleep(REST_S)
        started = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as clients:
            return sum(clients.map(count, range(CLIENTS))) / (time.perf_counter() - started)


def timings(call, duration_s):
    """Each call's seconds, and those of them that this thread spent on a core."""
    seconds, end = [], time.perf_counter() + duration_s
    while time.perf_counter() < end:
        busy, started = time.thread_time(), time.perf_counter()
        call()
        seconds.append((time.perf_counter() - started, time.thread_time() - busy))
    return seconds


def added_latency(server, name, folder, rounds):
    """A call with binary tensors, against the same compiled model in this process."""
    model, example = build_model(name)
    path = saved(folder / f"{name}.pt2", lambda: exported(model, *example))
    specs = serve(server, name, path.read_bytes())["inputs"]
    compiled = torchkiln.compile(path)
    inputs = [triton_input(spec["name"], tensor) for spec, tensor in zip(specs, example, strict=True)]
    with connect(server) as client, Endpoint.of_model(server, name, inputs).caller() as plain:
        sides = {
            "in process": lambda: compiled(*example),
            "http.client": plain,
            "tritonclient": lambda: client.infer(name, inputs).as_numpy("output_0"),
            "tritonclient, off the fast path": lambda: client.infer(name, inputs, headers=SLOW_PATH).as_numpy(
                "output_0"
            ),
        }
        np.testing.assert_array_equal(sides["tritonclient"](), sides["in process"]())
        seconds = {side: [] for side in sides}
        for _ in range(4 * rounds):
            for side, call in sides.items():
                time.sleep(REST_S)
                seconds[side] += timings(call, TURN_S)[1:]
    server.client.delete(f"/v1/models/{name}")
    direct, _ = 1000 * np.median(seconds.pop("in process"), axis=0)
    print(f"{name}: {direct:.3f} ms in process")
    for side, samples in seconds.items():
        served, in_client = 1000 * np.median(samples, axis=0)
        added = served - direct
        print(
            f"{name}: {side} adds {added:.2f} ms ({added / direct:.1%}); the client uses {in_client:.2f} ms"
        )


@contextmanager
def onnx_app(path, body, threads, at_once):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = map(str, (path, listener.fileno(), threads, at_once))
        process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.onnx_app", *arguments],
            pass_fds=[listener.fileno()],
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
        )
        port = listener.getsockname()[1]
    try:
        yield Endpoint(port, "/infer", body)
    finally:
        process.kill()
        process.wait()


def throughput(server, name, folder, rounds):
    """Each request is one row. ONNX Runtime gets the fixed shape, and the better of two ways to use cores."""
    model, example = build_model(name)
    doubled, rows = [tensor.repeat(2, 1) for tensor in example], {0: torch.export.Dim("rows", max=64)}
    path = saved(folder / f"{name}.pt2", lambda: exported(model, *doubled, dynamic=rows))
    specs = serve(server, name, path.read_bytes())["inputs"]
    inputs = [triton_input(spec["name"], tensor) for spec, tensor in zip(specs, example, strict=True)]
    body = b"".join(tensor.numpy().tobytes() for tensor in example)
    if not (onnx := folder / f"{name}.onnx").exists():
        torch.onnx.export(model, example, onnx, dynamo=True, verbose=False)

    cores = available_resources().cores
    with ExitStack() as running:
        sides = {"torchkiln": Endpoint.of_model(server, name, inputs)}
        for threads, at_once in ((cores, 1), (1, cores)):
            peer = running.enter_context(onnx_app(onnx, body, threads, at_once))
            sides[f"onnxruntime, {at_once} at once on {threads} thread(s)"] = peer
        for side in sides.values():
            side.check(model(*example).numpy())
        rates = [[side.rate() for side in sides.values()] for _ in range(rounds)]
    medians = np.median(rates, axis=0)
    for side, rate in zip(sides, medians, strict=True):
        print(f"{name}, {CLIENTS} clients: {rate:.1f} requests/s by {side}")
    traffic = described(server, name)["traffic"]
    ratio = medians[0] / max(medians[1:])
    rows_a_call = traffic["requests"] / traffic["calls"]
    print(f"{name}: {ratio:.2f} times the best peer, at {rows_a_call:.1f} rows a call")


MEASURES = {"mlp": added_latency, "resnet18": added_latency, "minilm": throughput}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=list(MEASURES), help=", ".join(MEASURES))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep exports and compiled code here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(exist_ok=True)
        with Server(Path(scratch, "data"), {"TORCHKILN_CACHE_DIR": folder / "cache"}) as server:
            for name in arguments.models:
                MEASURES[name](server, name, folder, arguments.rounds)


if __name__ == "__main__":
    main()

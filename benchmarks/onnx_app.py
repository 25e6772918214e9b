"""The peer of `benchmarks.serving`: ONNX Runtime behind a minimal FastAPI app, with raw bytes in and out.

python -m benchmarks.onnx_app MODEL LISTENER THREADS AT_ONCE
"""

import asyncio
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import uvicorn
from fastapi import FastAPI, Request, Response


def create_app(model, threads, at_once):
    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    callers = ThreadPoolExecutor(at_once)
    app = FastAPI()

    @app.post("/infer")
    async def infer(request: Request):
        arrays = np.frombuffer(await request.body(), np.int64).reshape(len(names), 1, -1)
        feeds = dict(zip(names, arrays, strict=True))
        outputs = await asyncio.get_running_loop().run_in_executor(callers, session.run, None, feeds)
        return Response(outputs[0].tobytes())

    return app


if __name__ == "__main__":
    listener, threads, at_once = map(int, sys.argv[2:])
    server = uvicorn.Server(uvicorn.Config(create_app(sys.argv[1], threads, at_once), log_level="warning"))
    server.run([socket.socket(fileno=listener)])

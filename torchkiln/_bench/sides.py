"""How each side compiles a model, at its best float32 settings. `load` does the untimed imports."""

import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Args = tuple[torch.Tensor, ...]
Prepare = Callable[[torch.nn.Module, Args, int], Callable[[], Any]]


def load(side: str) -> Prepare:
    return _LOADERS[side]()


def _torchkiln() -> Prepare:
    from torchkiln._api import compile

    return lambda model, args, threads: functools.partial(compile(model, args, threads=threads), *args)


def _eager() -> Prepare:
    return lambda model, args, threads: functools.partial(model, *args)


def _inductor() -> Prepare:
    from torchkiln._torch.dynamo import load_inductor_with_freezing

    load_inductor_with_freezing()
    return lambda model, args, threads: functools.partial(torch.compile(model, dynamic=False), *args)


def _onnxruntime() -> Prepare:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    importlib.import_module("onnxscript")

    def prepare(model: torch.nn.Module, args: Args, threads: int) -> Callable[[], Any]:
        path = Path(tempfile.gettempdir()) / "model.onnx"
        torch.onnx.export(model, args, path, dynamo=True, verbose=False)
        settings = onnxruntime.SessionOptions()
        settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        settings.intra_op_num_threads = threads
        settings.inter_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
        feeds = {slot.name: tensor.numpy() for slot, tensor in zip(session.get_inputs(), args, strict=True)}
        return lambda: session.run(None, feeds)[0]

    return prepare


def _openvino() -> Prepare:
    # Importing OpenVINO reports usage over the network, unless this package seems to be absent.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    def prepare(model: torch.nn.Module, args: Args, threads: int) -> Callable[[], Any]:
        converted = openvino.convert_model(
            torch.export.export(model, args), input=[list(t.shape) for t in args]
        )
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": "f32",
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
        }
        request = openvino.Core().compile_model(converted, "CPU", settings).create_infer_request()
        arrays = [tensor.numpy() for tensor in args]
        return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]

    return prepare


_LOADERS = {
    load.__name__.removeprefix("_"): load for load in (_torchkiln, _eager, _inductor, _onnxruntime, _openvino)
}

"""How each side compiles a model, at its best settings for a precision. `load` does the untimed imports."""

import functools
import importlib
import os
import sys
import tempfile
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

Args = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class SideSettings:
    threads: int
    precision: str = "exact"
    calibration: Sequence[Args] = ()
    is_transformer: bool = False


# Given the arguments, it gives the call that is timed.
Bind = Callable[[Args], Callable[[], Any]]
Prepare = Callable[[torch.nn.Module, Args, SideSettings], Bind]


def load(side: str) -> Prepare:
    return _LOADERS[side]()


def _binding(function: Callable[..., Any]) -> Bind:
    return lambda args: functools.partial(function, *args)


def _torchkiln() -> Prepare:
    from torchkiln._api import compile

    def prepare(model: torch.nn.Module, args: Args, settings: SideSettings) -> Bind:
        precision: Any = settings.precision
        dataset = settings.calibration or None
        return _binding(compile(model, args, threads=settings.threads, precision=precision, dataset=dataset))

    return prepare


def _eager() -> Prepare:
    return lambda model, args, settings: _binding(model)


def _inductor() -> Prepare:
    from torchkiln._torch.dynamo import load_inductor_with_freezing

    load_inductor_with_freezing()
    return lambda model, args, settings: _binding(torch.compile(model, dynamic=False))


def _onnxruntime() -> Prepare:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    importlib.import_module("onnxscript")

    def prepare(model: torch.nn.Module, args: Args, settings: SideSettings) -> Bind:
        path = Path(tempfile.gettempdir()) / "model.onnx"
        torch.onnx.export(model, args, path, dynamo=True, verbose=False)
        if settings.precision == "int8":
            path = _quantised_onnx(path, settings)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = settings.threads
        options.inter_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

        def bind(args: Args) -> Callable[[], Any]:
            feeds = _by_name(session.get_inputs(), args)
            return lambda: session.run(None, feeds)[0]

        return bind

    return prepare


def _by_name(inputs: Sequence[Any], args: Args) -> dict[str, Any]:
    return {slot.name: tensor.numpy() for slot, tensor in zip(inputs, args, strict=True)}


def _quantised_onnx(path: Path, settings: SideSettings) -> Path:
    """As ONNX Runtime recommends: dynamic for a transformer, and static for a convolutional network."""
    import onnx
    from onnxruntime import quantization

    model, quantised = onnx.load(path), path.with_name("int8.onnx")
    del model.graph.value_info[:]  # The quantiser's shape inference rejects the exporter's.
    if settings.is_transformer:
        quantization.quantize_dynamic(model, quantised, per_channel=True)
        return quantised
    feeds = (_by_name(model.graph.input, args) for args in settings.calibration)
    reader = types.SimpleNamespace(get_next=functools.partial(next, feeds, None))
    unsigned = quantization.QuantType.QUInt8  # which its x86 kernels take
    quantization.quantize_static(model, quantised, reader, per_channel=True, activation_type=unsigned)
    return quantised


def import_openvino() -> Any:
    # Importing OpenVINO or NNCF reports usage over the network, unless this package seems to be absent.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return importlib.import_module("openvino")


def convert_to_openvino(model: torch.nn.Module, args: Args) -> Any:
    shapes = [list(tensor.shape) for tensor in args]
    return import_openvino().convert_model(torch.export.export(model, args), input=shapes)


def compile_openvino(converted: Any, threads: int, precision: str) -> Bind:
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16" if precision == "bfloat16" else "f32",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or it may use fewer threads than the others
    }
    request = import_openvino().Core().compile_model(converted, "CPU", options).create_infer_request()

    def bind(args: Args) -> Callable[[], Any]:
        arrays = [tensor.numpy() for tensor in args]
        return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]

    return bind


def _openvino() -> Prepare:
    import_openvino()

    def prepare(model: torch.nn.Module, args: Args, settings: SideSettings) -> Bind:
        converted = convert_to_openvino(model, args)
        if settings.precision not in ("exact", "bfloat16"):
            converted = _quantised_by_nncf(converted, settings)
        return compile_openvino(converted, settings.threads, settings.precision)

    return prepare


def import_nncf() -> Any:
    import_openvino()
    return importlib.import_module("nncf")


def nncf_dataset(calls: Sequence[Args]) -> Any:
    return import_nncf().Dataset(calls, lambda args: [tensor.numpy() for tensor in args])


def _quantised_by_nncf(converted: Any, settings: SideSettings) -> Any:
    nncf = import_nncf()
    if settings.precision == "int8-weights":
        return nncf.compress_weights(converted)
    if settings.precision == "int4-weights":
        mode = nncf.CompressWeightsMode.INT4_SYM
        return nncf.compress_weights(converted, mode=mode, group_size=32, all_layers=True)
    kind = nncf.ModelType.TRANSFORMER if settings.is_transformer else None
    count = len(settings.calibration)
    return nncf.quantize(converted, nncf_dataset(settings.calibration), subset_size=count, model_type=kind)


_LOADERS = {
    load.__name__.removeprefix("_"): load for load in (_torchkiln, _eager, _inductor, _onnxruntime, _openvino)
}

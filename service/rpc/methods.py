"""The methods of GRPCInferenceService. Each returns a message, or a document to convert to one."""

import time
from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.rpc.messages import read_request, write_reply
from torchkiln.service.serving.protocol import documents
from torchkiln.service.serving.protocol.requests import refuse_load_parameters
from torchkiln.service.serving.registry import Registry

Method = Callable[[Registry, Any], Awaitable[Any]]


async def _server_live(registry: Registry, request: Any) -> Any:
    return {"live": True}


async def _server_ready(registry: Registry, request: Any) -> Any:
    try:
        registry.require_ready()
    except TorchKilnError:
        return {"ready": False}
    return {"ready": True}


async def _server_metadata(registry: Registry, request: Any) -> Any:
    return documents.ServerMetadata(version=version("torchkiln"))


async def _model_ready(registry: Registry, request: Any) -> Any:
    try:
        (await registry.latest(request.name, request.version or None)).require_ready()
    except TorchKilnError as error:
        if error.code not in (Code.NOT_FOUND, Code.MODEL_NOT_READY):
            raise
        return {"ready": False}
    return {"ready": True}


async def _model_metadata(registry: Registry, request: Any) -> Any:
    return documents.ModelMetadata.of(await registry.latest(request.name, request.version or None))


async def _model_config(registry: Registry, request: Any) -> Any:
    return {"config": documents.ModelConfig.of(await registry.latest(request.name, request.version or None))}


async def _model_statistics(registry: Registry, request: Any) -> Any:
    if request.name:
        models = [await registry.latest(request.name, request.version or None)]
    else:
        models = await registry.current()
    return {"model_stats": [documents.ModelStatistics.of(model) for model in models]}


async def _repository_index(registry: Registry, request: Any) -> Any:
    return {"models": documents.index_of(await registry.current(), only_ready=request.ready)}


async def _load(registry: Registry, request: Any) -> Any:
    refuse_load_parameters(request.parameters)
    await registry.load(request.model_name)
    return {}


async def _unload(registry: Registry, request: Any) -> Any:
    await registry.unload(request.model_name)
    return {}


async def infer(registry: Registry, request: Any) -> Any:
    started = time.perf_counter()
    model = await registry.find(request.model_name, request.model_version or None)
    with model.request(started):
        unpacked = 0 if request.raw_input_contents else request.ByteSize()
        parsed = await model.convert(unpacked, lambda: read_request(request, model.interface))
        return write_reply(model, request.id, parsed, await model.infer(parsed.inputs))


METHODS: dict[str, Method] = {
    "ServerLive": _server_live,
    "ServerReady": _server_ready,
    "ServerMetadata": _server_metadata,
    "ModelReady": _model_ready,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "ModelStatistics": _model_statistics,
    "ModelInfer": infer,
    "ModelStreamInfer": infer,
    "RepositoryIndex": _repository_index,
    "RepositoryModelLoad": _load,
    "RepositoryModelUnload": _unload,
}

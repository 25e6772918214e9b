"""The Open Inference Protocol's routes and Triton's extensions. Inference itself is in `http.inference`."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic import BaseModel, ValidationError

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.errors import not_found
from torchkiln.service.http.dependencies import TheRegistry
from torchkiln.service.http.forms import small_body
from torchkiln.service.serving.deployment import Deployment
from torchkiln.service.serving.protocol.documents import (
    AllStatistics,
    IndexEntry,
    ModelConfig,
    ModelMetadata,
    ModelReady,
    ModelStatistics,
    ServerLive,
    ServerMetadata,
    ServerReady,
    index_of,
)
from torchkiln.service.serving.protocol.requests import refuse_load_parameters

router = APIRouter(prefix="/v2", tags=["open inference protocol"])

_LACKING = (
    "/systemsharedmemory/{rest:path}",
    "/cudasharedmemory/{rest:path}",
    "/trace/setting",
    "/models/{name}/trace/setting",
    "/logging",
)


class _RepositoryRequest(BaseModel):
    ready: bool = False
    parameters: dict[str, Any] | None = None


async def _model(name: str, request: Request, registry: TheRegistry) -> Deployment:
    return await registry.latest(name, request.path_params.get("version"))


async def _repository_request(request: Request) -> _RepositoryRequest:
    """Parses the body by hand, since clients send no Content-Type, and often no body."""
    try:
        return _RepositoryRequest.model_validate_json((await small_body(request)).strip() or b"{}")
    except ValidationError as error:
        message = f"The request's body cannot be used: {error.errors()[0]['msg']}."
        raise TorchKilnError(
            message, code=Code.INVALID_REQUEST, hint="Send {} or nothing.", status=400
        ) from None


_TheModel = Annotated[Deployment, Depends(_model)]
_TheRequest = Annotated[_RepositoryRequest, Depends(_repository_request)]


@router.get("/", include_in_schema=False)
@router.get("")
async def server_metadata(request: Request) -> ServerMetadata:
    return ServerMetadata(version=request.app.version)


@router.get("/health/live")
async def server_live() -> ServerLive:
    return ServerLive()


@router.get("/health/ready")
async def server_ready(registry: TheRegistry) -> ServerReady:
    """400 while a model is loading. One that cannot be loaded does not hold the others back."""
    registry.require_ready()
    return ServerReady()


@router.get("/models/stats")
async def all_statistics(registry: TheRegistry) -> AllStatistics:
    return AllStatistics(model_stats=[ModelStatistics.of(model) for model in await registry.current()])


@router.get("/models/{name}/versions/{version}", include_in_schema=False)
@router.get("/models/{name}")
async def model_metadata(model: _TheModel) -> ModelMetadata:
    return ModelMetadata.of(model)


@router.get("/models/{name}/versions/{version}/ready", include_in_schema=False)
@router.get("/models/{name}/ready")
async def model_ready(model: _TheModel) -> ModelReady:
    """400 if it is loading, unloaded or cannot be loaded."""
    model.require_ready()
    return ModelReady(name=model.record.name)


@router.get("/models/{name}/versions/{version}/config", include_in_schema=False)
@router.get("/models/{name}/config")
async def model_config(model: _TheModel) -> ModelConfig:
    return ModelConfig.of(model)


@router.get("/models/{name}/versions/{version}/stats", include_in_schema=False)
@router.get("/models/{name}/stats")
async def model_statistics(model: _TheModel) -> AllStatistics:
    return AllStatistics(model_stats=[ModelStatistics.of(model)])


@router.post("/repository/index")
async def repository_index(wanted: _TheRequest, registry: TheRegistry) -> list[IndexEntry]:
    """With the body `{"ready": true}`, only the models that take requests."""
    return index_of(await registry.current(), only_ready=wanted.ready)


@router.post("/repository/models/{name}/load", response_class=Response)
async def load_model(name: str, wanted: _TheRequest, registry: TheRegistry) -> Response:
    """InferReply once the model is warm."""
    refuse_load_parameters(wanted.parameters or {})
    await registry.load(name)
    return Response()


@router.post("/repository/models/{name}/unload", response_class=Response)
async def unload_model(name: str, _: _TheRequest, registry: TheRegistry) -> Response:
    """Frees its workers, and refuses its requests until it is loaded again, even after a restart."""
    await registry.unload(name)
    return Response()


async def _lacking(request: Request) -> None:
    message = f"This server lacks the protocol's extension for {request.scope['path'][:200]!r}."
    raise not_found(message, "GET /v2 lists the extensions that it has.")


for _path in _LACKING:
    router.add_api_route(_path, _lacking, methods=["GET", "POST"], include_in_schema=False)

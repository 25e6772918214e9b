"""The application: every route, and who may call it."""

from importlib.metadata import version

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from torchkiln.service.api import (
    checks,
    diagnosis,
    downloads,
    lowerings,
    models,
    open_inference,
    openapi,
    runs,
)
from torchkiln.service.api.access import require_key
from torchkiln.service.api.dependencies import TheService
from torchkiln.service.api.errors import handle_errors
from torchkiln.service.api.gate import Gate
from torchkiln.service.api.inference import Inference
from torchkiln.service.dashboard.routes import router as dashboard
from torchkiln.service.schemas import Health
from torchkiln.service.service import Service
from torchkiln.service.serving.collector import ModelsCollector
from torchkiln.service.serving.registry import Registry

_operations = APIRouter(tags=["operations"])


@_operations.head("/healthz", include_in_schema=False)
@_operations.get("/healthz")
async def health(request: Request, service: TheService) -> Health:
    """Needs no key. Says which protections hold the workers."""
    running, queued = service.scheduler.counts()
    return Health(
        version=request.app.version,
        auth=service.settings.api_key is not None,
        confinement=service.protections,
        workers=service.settings.workers,
        threads=service.settings.threads,
        running=running,
        queued=queued,
    )


@_operations.get(
    "/metrics",
    dependencies=[Depends(require_key)],
    response_class=Response,
    responses=openapi.media("text/plain"),
)
def metrics(service: TheService) -> Response:
    """For Prometheus."""
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def create_app(service: Service) -> FastAPI:
    registry = Registry(service.attempts)
    service.metrics.registry.register(ModelsCollector(registry))
    app = FastAPIOffline(
        lifespan=lambda app: registry.running(),
        title="TorchKiln",
        version=version("torchkiln"),
        description=openapi.DESCRIPTION,
        redoc_url=None,
        static_url="/docs/assets",
        swagger_ui_parameters={"validatorUrl": None},  # or the page would call on swagger.io
        responses=openapi.ERRORS,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service, app.state.registry = service, registry
    for router in (
        runs.router,
        downloads.router,
        diagnosis.router,
        lowerings.router,
        checks.router,
        models.router,
        open_inference.router,
    ):
        app.include_router(router, dependencies=[Depends(require_key)])
    app.include_router(_operations)
    app.include_router(dashboard)
    handle_errors(app)
    app.add_middleware(Inference, registry=registry, service=service)
    app.add_middleware(Gate, service=service)
    openapi.document_options(app)
    return app

"""Routes for health checks and Prometheus."""

from fastapi import APIRouter, Depends, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.concurrency import run_in_threadpool

from torchkiln.service.core.schemas import Health
from torchkiln.service.http.access import require_key
from torchkiln.service.http.dependencies import TheService
from torchkiln.service.routes import openapi

router = APIRouter(tags=["operations"])


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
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


@router.get(
    "/metrics",
    dependencies=[Depends(require_key)],
    response_class=Response,
    responses=openapi.media("text/plain"),
)
async def metrics(service: TheService) -> Response:
    """For Prometheus."""
    await service.update_metrics()
    text = await run_in_threadpool(generate_latest, service.metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

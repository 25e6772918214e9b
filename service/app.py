"""Builds the ASGI application from the routes and middleware."""

from importlib.metadata import version

from fastapi import Depends, FastAPI
from fastapi_offline import FastAPIOffline

from torchkiln.service.dashboard.routes import router as dashboard
from torchkiln.service.http.access import require_key
from torchkiln.service.http.errors import handle_errors
from torchkiln.service.http.inference import InferenceMiddleware
from torchkiln.service.http.middleware import RequestMiddleware
from torchkiln.service.operations.service import Service
from torchkiln.service.routes import (
    checks,
    diagnosis,
    downloads,
    lowerings,
    models,
    monitoring,
    open_inference,
    openapi,
    runs,
)


def create_app(service: Service) -> FastAPI:
    app = FastAPIOffline(
        lifespan=lambda app: service.models.running(),
        title="TorchKiln",
        version=version("torchkiln"),
        description=openapi.DESCRIPTION,
        redoc_url=None,
        static_url="/docs/assets",
        swagger_ui_parameters={"validatorUrl": None},  # or the page would call on swagger.io
        responses=openapi.ERRORS,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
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
    app.include_router(monitoring.router)
    app.include_router(dashboard)
    handle_errors(app)
    app.add_middleware(InferenceMiddleware, service=service)
    app.add_middleware(RequestMiddleware, service=service)
    openapi.complete_document(app)
    return app

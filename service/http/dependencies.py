"""Helpers for routes: dependencies, waiting for a job, and JSON replies."""

import asyncio
from typing import Annotated

from fastapi import Depends, Request, Response
from pydantic import BaseModel

from torchkiln._errors import TorchKilnError
from torchkiln.service.jobs.handles import JobHandle
from torchkiln.service.operations.service import Service
from torchkiln.service.serving.registry import Registry


async def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _registry_of(request: Request) -> Registry:
    return (await service_of(request)).registry


TheService = Annotated[Service, Depends(service_of)]
TheRegistry = Annotated[Registry, Depends(_registry_of)]


async def wait_for(handle: JobHandle) -> TorchKilnError | None:
    """Waits for a job without blocking a thread, and returns its error, if any."""
    return await asyncio.wrap_future(handle.outcome)


def json_reply(body: BaseModel, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """A JSON response, serialised in the caller's thread so as not to block the event loop."""
    return Response(body.model_dump_json(), status, headers, media_type="application/json")


def location(service: Service, path: str) -> dict[str, str]:
    return {"Location": service.settings.path_prefix + path}

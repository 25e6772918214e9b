"""What routes share: the service, waiting for a job without holding a thread, and replying."""

import asyncio
from typing import Annotated

from fastapi import Depends, Request, Response
from pydantic import BaseModel

from torchkiln._errors import TorchKilnError
from torchkiln.service.jobs.scheduler import Ticket
from torchkiln.service.service import Service
from torchkiln.service.serving.registry import Registry


async def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _registry_of(request: Request) -> Registry:
    registry: Registry = request.app.state.registry
    return registry


TheService = Annotated[Service, Depends(service_of)]
TheRegistry = Annotated[Registry, Depends(_registry_of)]


async def ending_of(ticket: Ticket) -> TorchKilnError | None:
    return await asyncio.wrap_future(ticket.ending)


def json_reply(body: BaseModel, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Serialises in the caller's thread, where FastAPI would hold up the event loop."""
    return Response(body.model_dump_json(), status, headers, media_type="application/json")

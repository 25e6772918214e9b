"""What routes share: the service, and waiting for a job without holding a thread."""

import asyncio
from typing import Annotated

from fastapi import Depends, Request

from torchkiln._errors import TorchKilnError
from torchkiln.service.jobs.scheduler import Ticket
from torchkiln.service.service import Service


async def service_of(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(service_of)]


async def ending_of(ticket: Ticket) -> TorchKilnError | None:
    return await asyncio.wrap_future(ticket.ending)

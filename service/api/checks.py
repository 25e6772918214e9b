"""The route that says what a model would compile to."""

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from torchkiln._check.report import Check
from torchkiln._schemas.options import parse_options
from torchkiln.service.api import openapi
from torchkiln.service.api.dependencies import TheService, ending_of, json_reply
from torchkiln.service.api.errors import error_response
from torchkiln.service.api.forms import posted_form

router = APIRouter(prefix="/v1", tags=["checks"])


@router.post("/checks", response_model=Check, openapi_extra=openapi.RUN_FORM)
async def check_model(request: Request, service: TheService) -> Response:
    """Lists each operation's route and everything unsupported, without compiling to native code.

    A model that would not compile gives 200 too. It always waits, and keeps nothing.
    """
    service.scheduler.check_room()
    async with posted_form(request, ("model", "inputs"), service) as form:
        options = parse_options(form.options)
        model, inputs = form.files.get("model"), form.files.get("inputs")
        ticket = await run_in_threadpool(service.checks.submit, model, inputs, options)
    try:
        if error := await ending_of(ticket):
            return error_response(error)
        return await run_in_threadpool(lambda: json_reply(service.checks.result(ticket.job.id)))
    finally:
        await run_in_threadpool(service.checks.discard, ticket.job.id)

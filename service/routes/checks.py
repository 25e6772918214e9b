"""The route that says what a model would compile to."""

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from torchkiln._check.report import Check
from torchkiln._schemas.options import parse_options
from torchkiln.service.http.dependencies import TheService, json_reply, wait_for
from torchkiln.service.http.errors import error_response
from torchkiln.service.http.forms import posted_form
from torchkiln.service.routes import openapi

router = APIRouter(prefix="/v1", tags=["checks"])


@router.post("/checks", response_model=Check, openapi_extra=openapi.CHECK_FORM)
async def check_model(request: Request, service: TheService) -> Response:
    """Lists each operation's route and everything unsupported, without compiling to native code.

    A model that would not compile gives 200 too. It always waits, and keeps nothing.
    """
    service.scheduler.check_room()
    async with posted_form(request, ("model", "inputs"), service) as form:
        options = parse_options(form.options)
        handle = await run_in_threadpool(service.checks.submit, form.files, options)
    try:
        if error := await wait_for(handle):
            return error_response(error)
        return await run_in_threadpool(lambda: json_reply(service.checks.result(handle.job.id)))
    finally:
        await run_in_threadpool(service.checks.discard, handle.job.id)

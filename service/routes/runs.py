"""Routes that make, read, list and delete runs."""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from torchkiln._examples.catalogue import EXAMPLES
from torchkiln._schemas.options import parse_options
from torchkiln.service.core.schemas import Example, Examples, ExportQuery, PageQuery, Run, RunPage, Schema
from torchkiln.service.http.dependencies import TheService, json_reply, location, wait_for
from torchkiln.service.http.errors import error_response
from torchkiln.service.http.forms import posted_form, small_body
from torchkiln.service.jobs.handles import JobHandle
from torchkiln.service.operations import export, views
from torchkiln.service.operations.runs import RUN_PARTS
from torchkiln.service.operations.service import Service
from torchkiln.service.routes import openapi

router = APIRouter(prefix="/v1", tags=["runs"])


@router.post("/runs", response_model=Run, responses=openapi.RUN_REPLIES, openapi_extra=openapi.RUN_FORM)
async def compile_and_run(request: Request, service: TheService) -> Response:
    """Compiles a model, runs it beside eager PyTorch, and gives outputs, a parity verdict and timing."""
    service.scheduler.check_room()  # before a byte of the upload is read
    async with posted_form(request, RUN_PARTS, service) as form:
        options = parse_options(form.options)
        handle = await run_in_threadpool(service.runs.submit, form.files, options)
    return await _reply(handle, service, wait=options.wait)


@router.get("/runs", responses=openapi.example_reply("page"))
def list_runs(query: Annotated[PageQuery, Query()], service: TheService) -> RunPage:
    """Newest first, unless `sort` and `order` say otherwise."""
    return service.runs.page(query)


@router.get("/runs/export", response_class=Response, responses=openapi.media("text/csv", "application/json"))
def export_runs(query: Annotated[ExportQuery, Query()], service: TheService) -> Response:
    """Every run that matches, as one file."""
    write, media_type = (
        (export.as_csv, "text/csv") if query.format == "csv" else (export.as_json, "application/json")
    )
    headers = {"Content-Disposition": f'attachment; filename="runs.{query.format}"'}
    return StreamingResponse(write(service.runs.batches(query)), media_type=media_type, headers=headers)


@router.get("/runs/{id}", response_model=Run, responses=openapi.example_reply("done"))
def get_run(id: str, service: TheService) -> Response:
    return json_reply(service.runs.get(id))


@router.delete("/runs/{id}", response_model=Run, responses={204: {"description": "Removed."}})
def cancel_or_delete_run(id: str, service: TheService) -> Response:
    """Cancels a queued or running run, and gives it. Removes any other, with the files that only it used."""
    run = service.runs.cancel_or_delete(id)
    return json_reply(run) if run else Response(status_code=204)


@router.post("/runs/{id}/cancel", response_model=Run)
def cancel_run(id: str, service: TheService) -> Response:
    """Cancels a queued or running run. Any other stays as it is. It never deletes."""
    return json_reply(service.runs.cancel(id))


@router.post(
    "/runs/{id}/repeat", response_model=Run, responses=openapi.RUN_REPLIES, openapi_extra=openapi.REPEAT_FORM
)
async def repeat_run(id: str, request: Request, service: TheService) -> Response:
    """A new run of this one's model, inputs and options. A posted part or option replaces its own."""
    service.scheduler.check_room()
    async with posted_form(request, RUN_PARTS[1:], service, optional=True) as form:
        options = parse_options(form.options)
        handle = await run_in_threadpool(service.runs.repeat, id, form.files, options)
    return await _reply(handle, service, wait=options.wait)


@router.get("/runs/{id}/events", response_class=Response, responses=openapi.media("text/event-stream"))
async def follow_run(id: str, service: TheService) -> Response:
    """Server-sent events: `stage` as each stage begins, from the first, then `end` with the run."""
    handle = await run_in_threadpool(service.scheduler.handle, id)
    await run_in_threadpool(service.runs.get, id)

    async def events() -> AsyncIterator[str]:
        sent = 0
        while handle and not handle.outcome.done():
            for step in handle.execution.progress[sent:]:
                sent += 1
                yield _event("stage", step)
            await asyncio.sleep(0.05)
        run = await run_in_threadpool(service.runs.get, id)
        for step in run.progress[sent:]:
            yield _event("stage", step)
        yield _event("end", run)

    headers = {"X-Accel-Buffering": "no"}
    return StreamingResponse(events(), media_type="text/event-stream", headers=headers)


@router.get("/examples")
async def list_examples() -> Examples:
    return Examples(
        examples=[Example(name=each.name, description=each.description) for each in EXAMPLES.values()]
    )


@router.post(
    "/examples/{name}/runs",
    response_model=Run,
    responses=openapi.RUN_REPLIES,
    openapi_extra=openapi.OPTIONS_BODY,
)
async def run_example(name: str, request: Request, service: TheService) -> Response:
    """Runs a bundled model. The body, if there is one, holds the run's options."""
    options = parse_options(await small_body(request))
    handle = await run_in_threadpool(service.runs.submit_example, name, options)
    return await _reply(handle, service, wait=options.wait)


async def _reply(handle: JobHandle, service: Service, *, wait: bool) -> Response:
    if not wait:
        return json_reply(
            views.unfinished_run(handle.job, []), 202, location(service, f"/v1/runs/{handle.job.id}")
        )
    if error := await wait_for(handle):
        return error_response(error, handle.job.id)
    return await run_in_threadpool(get_run, handle.job.id, service)


def _event(name: str, data: Schema) -> str:
    return f"event: {name}\ndata: {data.model_dump_json()}\n\n"

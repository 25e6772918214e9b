"""The workbench's routes."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.concurrency import run_in_threadpool

from torchkiln._schemas.options import parse_into
from torchkiln._workbench.cookbook import Recipe, recipes
from torchkiln._workbench.journal import OUTPUTS
from torchkiln._workbench.options import LoweringOptions
from torchkiln._workbench.report import Extra
from torchkiln.backend.workbench.catalogue import PassInfo, available_passes
from torchkiln.service.core.schemas import Schema
from torchkiln.service.http.dependencies import TheService, json_reply, location, wait_for
from torchkiln.service.http.errors import error_response
from torchkiln.service.http.files import BINARY, stored_file, stored_outputs
from torchkiln.service.http.forms import posted_form
from torchkiln.service.operations.lowerings import LoweringPage, StoredLowering
from torchkiln.service.operations.runs import reading_stored
from torchkiln.service.routes import openapi

router = APIRouter(prefix="/v1/lowerings", tags=["workbench"])

_Kernel = Annotated[str | None, Query(description="Only this one of `kernels`, by position or name.")]
_Line = Annotated[str | None, Query(description="Only what came from this location in `lines`.")]


class Passes(Schema):
    passes: list[PassInfo]


class Cookbook(Schema):
    examples: list[Recipe]


@router.post(
    "",
    response_model=StoredLowering,
    responses={202: {"model": StoredLowering, "description": "With `wait` false: stored and queued."}},
    openapi_extra=openapi.LOWERING_FORM,
)
async def lower(request: Request, service: TheService) -> Response:
    """Lowers MLIR or a model. A pipeline that fails gives 200, with `notes` and the steps so far."""
    service.scheduler.check_room()
    async with posted_form(request, ("source", "inputs", "plan"), service) as form:
        options = parse_into(LoweringOptions, form.options)
        handle = await run_in_threadpool(service.lowerings.submit, form.files, options)
    if options.wait and (error := await wait_for(handle)):
        return error_response(error, handle.job.id)
    lowering = await run_in_threadpool(service.lowerings.get, handle.job.id)
    return json_reply(
        lowering, 200 if options.wait else 202, location(service, f"/v1/lowerings/{lowering.id}")
    )


@router.get("")
def list_lowerings(
    service: TheService, limit: Annotated[int, Query(ge=1, le=200)] = 50, cursor: str = ""
) -> LoweringPage:
    """Newest first."""
    return service.lowerings.page(limit, cursor)


@router.get("/passes")
def list_passes() -> Passes:
    """Every pass that a pipeline may name, with the operation that it runs on and its options' defaults."""
    return Passes(passes=list(available_passes().values()))


@router.get("/examples")
def list_lowering_examples() -> Cookbook:
    """Post an example's `source`, if it has one, with its `options`."""
    return Cookbook(examples=recipes())


@router.get("/{id}", response_model=StoredLowering)
def get_lowering(id: str, service: TheService) -> Response:
    return json_reply(service.lowerings.get(id))


@router.delete("/{id}", response_model=StoredLowering, responses={204: {"description": "Removed."}})
def cancel_or_delete_lowering(id: str, service: TheService) -> Response:
    lowering = service.lowerings.cancel_or_delete(id)
    return json_reply(lowering) if lowering else Response(status_code=204)


@router.post("/{id}/cancel", response_model=StoredLowering)
def cancel_lowering(id: str, service: TheService) -> Response:
    """Cancels a queued or running lowering. Any other stays as it is. It never deletes."""
    return json_reply(service.lowerings.cancel(id))


@router.get("/{id}/steps/{n}", response_class=PlainTextResponse)
def get_step(id: str, n: int, service: TheService, kernel: _Kernel = None, line: _Line = None) -> str:
    """The IR after step n, with large constants elided. Step 0 is the source."""
    with reading_stored():
        return service.lowerings.trace(id).text(n, kernel, line)


@router.get("/{id}/steps/{n}/diff", response_class=PlainTextResponse)
def get_step_diff(id: str, n: int, service: TheService, kernel: _Kernel = None, line: _Line = None) -> str:
    """A unified diff with the step before. It is empty if nothing changed."""
    with reading_stored():
        return service.lowerings.trace(id).diff(n, kernel, line)


@router.get("/{id}/outputs", response_class=Response, responses=openapi.media(BINARY))
def get_lowering_outputs(
    id: str, service: TheService, format: Literal["npz", "safetensors"] = "npz"
) -> Response:
    """Whole outputs, keyed by name."""
    return stored_outputs(service.lowerings.file(id, OUTPUTS)[1], "outputs", format, service.work)


@router.get("/{id}/source", response_class=Response, responses=openapi.media(BINARY))
def get_lowering_source(id: str, service: TheService) -> Response:
    """The source, as it was posted."""
    job, path = service.lowerings.file(id, "source")
    return stored_file(path, job.request.model_filename)


@router.get("/{id}/inputs", response_class=Response, responses=openapi.media(BINARY))
def get_lowering_inputs(id: str, service: TheService) -> Response:
    """The inputs, as they were posted."""
    job, path = service.lowerings.file(id, "inputs")
    return stored_file(path, job.request.inputs_filename or "inputs")


@router.get("/{id}/{text}", response_class=PlainTextResponse)
def get_lowering_text(
    id: str, text: Extra, service: TheService, kernel: _Kernel = None, line: _Line = None
) -> str:
    """The LLVM IR, the assembly, or the IR where it stopped, whole and ready to be edited and resumed."""
    with reading_stored():
        return service.lowerings.trace(id).text(text, kernel, line)

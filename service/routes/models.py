"""Routes that serve, list and delete models."""

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from torchkiln._errors import TorchKilnError
from torchkiln._schemas.options import parse_into
from torchkiln._schemas.precision import PrecisionPlan
from torchkiln._schemas.served import NewlyServedModel, ServedModel, ServedModels, ServeOptions
from torchkiln.service.core.errors import not_found
from torchkiln.service.http.dependencies import TheRegistry, TheService, json_reply, location, wait_for
from torchkiln.service.http.errors import error_response
from torchkiln.service.http.forms import posted_form
from torchkiln.service.operations.models import Rollout
from torchkiln.service.operations.runs import RUN_PARTS
from torchkiln.service.routes import openapi
from torchkiln.service.serving.registry import check_name

router = APIRouter(prefix="/v1/models", tags=["serving"])


@router.put(
    "/{name}",
    response_model=NewlyServedModel,
    responses={202: {"model": Rollout, "description": "With `wait` false: stored and queued."}},
    openapi_extra=openapi.SERVE_FORM,
)
async def serve_model(name: str, request: Request, service: TheService) -> Response:
    """Makes a run of the model, and serves it under /v2 if parity passes. If not, nothing served changes."""
    check_name(name)
    service.scheduler.check_room()  # before a byte of the upload is read
    async with posted_form(request, RUN_PARTS, service) as form:
        options = parse_into(ServeOptions, form.options)
        handle, plan = await run_in_threadpool(service.models.submit, name, form.files, options)
    run_id = handle.job.id
    if not options.wait:
        service.models.expedite(handle)
        headers = location(service, f"/v1/models/{name}/rollouts/{run_id}")
        return json_reply(Rollout(id=run_id, name=name, status="queued"), 202, headers)
    if error := await wait_for(handle):
        return error_response(error, run_id)
    try:
        return json_reply(await service.models.roll_out(run_id, plan))
    except TorchKilnError as refusal:
        return error_response(refusal, run_id)


@router.get("/{name}/rollouts/{id}", response_model=Rollout)
def get_rollout(name: str, id: str, service: TheService) -> Response:
    """How a PUT with `wait` false is going. It is kept as long as its run."""
    return json_reply(service.models.rollout(name, id))


@router.get("")
async def list_models(registry: TheRegistry) -> ServedModels:
    """By name, each with its latency and live checks."""
    return ServedModels(models=[deployment.describe() for deployment in await registry.current()])


@router.get("/{name}")
async def get_served_model(name: str, registry: TheRegistry) -> ServedModel:
    return (await registry.latest(name)).describe()


@router.get("/{name}/plan", response_model_exclude_none=True)
async def get_served_plan(name: str, registry: TheRegistry) -> PrecisionPlan:
    """The precision plan that it is built by, which outlasts its run."""
    plan = (await registry.latest(name)).record.definition.plan
    if plan is None:
        raise not_found(f"The model {name!r} has no precision plan.", "It was put with no `precision`.")
    return plan


@router.delete("/{name}", status_code=204)
async def delete_model(name: str, registry: TheRegistry) -> None:
    """Stops serving it, once the requests that it has taken are answered. Its runs stay."""
    await registry.delete(name)

"""Routes that serve, list and delete models."""

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.options import RunOptions, parse_into
from torchkiln._schemas.served import NewlyServedModel, ServedModel, ServedModels, ServeOptions
from torchkiln.service.core.errors import bad_request
from torchkiln.service.core.schemas import FinishedRun, Run
from torchkiln.service.http.dependencies import TheRegistry, TheService, json_reply, wait_for
from torchkiln.service.http.errors import error_response
from torchkiln.service.http.forms import posted_form
from torchkiln.service.routes import openapi
from torchkiln.service.serving.registry import check_name
from torchkiln.service.store.records import as_posted
from torchkiln.service.store.served import Definition, ServedRecord

router = APIRouter(prefix="/v1/models", tags=["serving"])


@router.put("/{name}", response_model=NewlyServedModel, openapi_extra=openapi.SERVE_FORM)
async def serve_model(name: str, request: Request, service: TheService, registry: TheRegistry) -> Response:
    """Makes a run of the model, and serves it under /v2 if parity passes. If not, nothing served changes."""
    check_name(name)
    await run_in_threadpool(service.scheduler.check_room)  # before a byte of the upload is read
    async with posted_form(request, ("model", "inputs"), service) as form:
        options = parse_into(ServeOptions, form.options)
        model, inputs = form.files.get("model"), form.files.get("inputs")
        handle = await run_in_threadpool(service.runs.submit, model, inputs, _run_options(name, options))
    job = handle.job
    if error := await wait_for(handle):
        return error_response(error, job.id)
    record = ServedRecord(
        name=name,
        run_id=job.id,
        model_id=job.model_id,
        inputs_id=inputs.file.sha256 if inputs else None,
        definition=Definition(
            options=as_posted(options), model_filename=job.request.model_filename, threads=job.threads
        ),
    )
    try:
        run = _passed(await run_in_threadpool(service.runs.get, job.id))
        deployment = await registry.put(record)
    except TorchKilnError as refusal:
        return error_response(refusal, job.id)
    return json_reply(NewlyServedModel(**dict(deployment.describe()), parity=run.parity, timing=run.timing))


@router.get("")
async def list_models(registry: TheRegistry) -> ServedModels:
    """By name, each with its latency and live checks."""
    return ServedModels(models=[deployment.describe() for deployment in await registry.current()])


@router.get("/{name}")
async def get_served_model(name: str, registry: TheRegistry) -> ServedModel:
    await registry.refresh()
    return (await registry.find(name)).describe()


@router.delete("/{name}", status_code=204)
async def delete_model(name: str, registry: TheRegistry) -> None:
    """Stops serving it, once the requests that it has taken are answered. Its runs stay."""
    await registry.delete(name)


def _run_options(name: str, options: ServeOptions) -> RunOptions:
    if not options.wait:
        raise bad_request(
            "A model is served only once its verdict is known, so `wait` cannot be false here.",
            "Leave it out. To compile beforehand, POST /v1/runs, then PUT with that run's `model_id`.",
        )
    posted = options.model_dump(include=set(RunOptions.model_fields), exclude_unset=True)
    return RunOptions.model_validate(posted | {"name": options.name or name})


def _passed(run: Run) -> FinishedRun:
    if not isinstance(run, FinishedRun):
        raise TorchKilnError(
            "The model is not served: its run was cancelled.", code=Code.CANCELLED, hint="Put it again."
        )
    if run.parity.verdict != "pass":
        raise TorchKilnError(
            f"The model is not served, since its parity verdict is {run.parity.verdict}. {run.parity.reason}",
            code=Code.PARITY_FAILED if run.parity.verdict == "fail" else Code.PARITY_INCONCLUSIVE,
            stage="parity",
            hint=f"GET /v1/runs/{run.id} has the report, and a POST to its /diagnosis finds the cause.",
        )
    return run

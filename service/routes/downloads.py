"""Routes that give a run's files."""

from pathlib import PurePosixPath
from typing import Literal

from fastapi import APIRouter, Response
from starlette.concurrency import run_in_threadpool

from torchkiln._schemas.report import IR_STAGES
from torchkiln.service.core.errors import not_found
from torchkiln.service.http.dependencies import TheService, wait_for
from torchkiln.service.http.errors import error_response
from torchkiln.service.http.files import BINARY, stored_file, stored_outputs
from torchkiln.service.jobs.kinds import ARTIFACT
from torchkiln.service.jobs.protocol import CHOSEN_PLAN
from torchkiln.service.routes import openapi

router = APIRouter(prefix="/v1", tags=["files"], default_response_class=Response)


@router.get("/runs/{id}/outputs", responses=openapi.media(BINARY))
def get_outputs(
    id: str,
    service: TheService,
    of: Literal["compiled", "eager"] = "compiled",
    format: Literal["npz", "safetensors"] = "npz",
) -> Response:
    """Whole outputs, keyed by name. Ask for safetensors where NumPy lacks a type, as it does bfloat16."""
    _, path = service.runs.file(id, f"outputs.{of}", "outputs")
    return stored_outputs(path, of, format, service.work)


@router.get("/runs/{id}/ir/{stage}", responses=openapi.media("text/plain"))
def get_ir(id: str, stage: str, service: TheService) -> Response:
    """The IR at `torch`, `tosa`, `linalg` or `llvm`, with large constants elided."""
    if stage not in IR_STAGES:
        raise not_found(f"There is no stage named {stage[:60]!r}.", f"The stages are {', '.join(IR_STAGES)}.")
    return stored_file(service.runs.file(id, f"ir.{stage}", f"{stage} IR")[1], None)


@router.get("/runs/{id}/model", responses=openapi.media(BINARY))
def get_model(id: str, service: TheService) -> Response:
    """The model, as it was uploaded."""
    job, path = service.runs.file(id, "model", "model file")
    return stored_file(path, job.request.model_filename)


@router.get("/runs/{id}/inputs", responses=openapi.media(BINARY))
def get_inputs(id: str, service: TheService) -> Response:
    """The inputs, as they were uploaded."""
    job, path = service.runs.file(id, "inputs", "inputs file")
    return stored_file(path, job.request.inputs_filename or "inputs")


@router.get("/runs/{id}/dataset", responses=openapi.media(BINARY))
def get_dataset(id: str, service: TheService) -> Response:
    """The dataset, as it was uploaded."""
    job, path = service.runs.file(id, "dataset", "dataset")
    return stored_file(path, job.request.dataset_filename or "dataset")


@router.get("/runs/{id}/plan", responses=openapi.media("application/json"))
def get_plan(id: str, service: TheService) -> Response:
    """Each layer's precision and calibration. Post it as the part `plan` to repeat the build."""
    return stored_file(service.runs.file(id, CHOSEN_PLAN, "precision plan")[1], "plan.json")


@router.get("/runs/{id}/samples/{index}", responses=openapi.media(BINARY))
def get_sample(id: str, index: int, service: TheService) -> Response:
    """One of `dataset.worst`, by its `index`, as an inputs file."""
    return stored_file(service.runs.sample(id, index), f"sample_{index}.safetensors")


@router.get("/runs/{id}/artifact", responses=openapi.media(BINARY))
async def get_artifact(id: str, service: TheService) -> Response:
    """Native code and weights for `torchkiln.load`. The first request builds it, and checks parity again."""
    handle = await run_in_threadpool(service.runs.derive, id, ARTIFACT)
    if handle and (error := await wait_for(handle)):
        return error_response(error)
    return await run_in_threadpool(_stored_artifact, id, service)


def _stored_artifact(run_id: str, service: TheService) -> Response:
    run, _ = service.runs.file(run_id, "model", "model file")
    name = PurePosixPath(run.request.model_filename).stem or "model"
    return stored_file(service.runs.derived_file(run_id, ARTIFACT, "artifact"), f"{name}.kiln")

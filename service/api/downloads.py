"""Routes that give a run's files."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Literal
from urllib.parse import quote

from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.report import IR_STAGES
from torchkiln._system.npz import safetensors_to_npz
from torchkiln.service.api import openapi
from torchkiln.service.api.dependencies import TheService, ending_of
from torchkiln.service.api.errors import error_response
from torchkiln.service.jobs.kinds import ARTIFACT
from torchkiln.service.runs import reading_stored

BINARY = "application/octet-stream"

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
    return stored_outputs(path, of, format, service)


def stored_outputs(path: Path, name: str, format: str, service: TheService) -> Response:
    if format == "safetensors":
        return stored_file(path, f"{name}.safetensors")
    archive = tempfile.SpooledTemporaryFile(2**22, dir=str(service.work))  # noqa: SIM115
    try:
        with reading_stored():
            safetensors_to_npz(path, archive)
        return _stream(archive, f"{name}.npz")
    except Exception:
        archive.close()
        raise


@router.get("/runs/{id}/ir/{stage}", responses=openapi.media("text/plain"))
def get_ir(id: str, stage: str, service: TheService) -> Response:
    """The IR at `torch`, `tosa`, `linalg` or `llvm`, with large constants elided."""
    if stage not in IR_STAGES:
        hint = f"The stages are {', '.join(IR_STAGES)}."
        raise TorchKilnError(
            f"There is no stage named {stage[:60]!r}.",
            code=Code.NOT_FOUND,
            hint=hint,
        )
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


@router.get("/runs/{id}/artifact", responses=openapi.media(BINARY))
async def get_artifact(id: str, service: TheService) -> Response:
    """Native code and weights for `torchkiln.load`. The first request builds it, and checks parity again."""
    ticket = await run_in_threadpool(service.runs.derive, id, ARTIFACT)
    if ticket and (error := await ending_of(ticket)):
        return error_response(error)
    return await run_in_threadpool(_stored_artifact, id, service)


def _stored_artifact(run_id: str, service: TheService) -> Response:
    run, _ = service.runs.file(run_id, "model", "model file")
    name = PurePosixPath(run.request.model_filename).stem or "model"
    return stored_file(service.runs.derived_file(run_id, ARTIFACT, "artifact"), f"{name}.kiln")


def stored_file(path: Path, filename: str | None) -> Response:
    """As text if it has no name. It is opened now, so that a deletion cannot cut the download short."""
    with reading_stored():
        return _stream(path.open("rb"), filename)


def _stream(file: IO[bytes], filename: str | None) -> Response:
    headers = {"Content-Length": str(file.seek(0, os.SEEK_END))}
    if filename:
        escaped = quote(filename, safe="")
        name = f'filename="{filename}"' if escaped == filename else f"filename*=utf-8''{escaped}"
        headers["Content-Disposition"] = f"attachment; {name}"

    def chunks() -> Iterator[bytes]:
        with file:
            file.seek(0)
            while chunk := file.read(2**20):
                yield chunk

    return StreamingResponse(chunks(), media_type=BINARY if filename else "text/plain", headers=headers)

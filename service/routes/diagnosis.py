"""Routes that find the first operation at which a run diverges from eager."""

from fastapi import APIRouter, Response
from starlette.concurrency import run_in_threadpool

from torchkiln._diagnosis.report import Diagnosis
from torchkiln.service.http.dependencies import TheService, json_reply, wait_for
from torchkiln.service.http.errors import error_response
from torchkiln.service.http.files import BINARY, stored_file
from torchkiln.service.routes import openapi

router = APIRouter(prefix="/v1/runs/{id}/diagnosis", tags=["diagnosis"])


@router.post("", response_model=Diagnosis, responses=openapi.example_reply("diagnosis"))
async def diagnose_run(id: str, service: TheService) -> Response:
    """Compares every node with eager and with float64. The result is stored, so asking again is quick."""
    handle = await run_in_threadpool(service.runs.diagnose, id)
    if handle and (error := await wait_for(handle)):
        return error_response(error)
    return await run_in_threadpool(get_diagnosis, id, service)


@router.get("", response_model=Diagnosis, responses=openapi.example_reply("diagnosis"))
def get_diagnosis(id: str, service: TheService) -> Response:
    return json_reply(service.runs.diagnosis(id))


@router.get("/subgraph", response_class=Response, responses=openapi.media(BINARY))
def get_subgraph(id: str, service: TheService) -> Response:
    """The smallest failing subgraph with its inputs, as a `.pt2` that can be posted again."""
    return stored_file(service.runs.diagnosis_file(id, "subgraph"), "subgraph.pt2")

"""Routes that find the first operation at which a run diverges from eager."""

from fastapi import APIRouter, Response
from starlette.concurrency import run_in_threadpool

from torchkiln._diagnosis.report import Diagnosis
from torchkiln.service.api import openapi
from torchkiln.service.api.dependencies import TheService, ending_of, json_reply
from torchkiln.service.api.downloads import BINARY, stored_file
from torchkiln.service.api.errors import error_response

router = APIRouter(prefix="/v1/runs/{id}/diagnosis", tags=["diagnosis"])


@router.post("", response_model=Diagnosis, responses=openapi.example_reply("diagnosis"))
async def diagnose_run(id: str, service: TheService) -> Response:
    """Compares every node with eager and with float64. The result is stored, so asking again is quick."""
    ticket = await run_in_threadpool(service.runs.diagnose, id)
    if ticket and (error := await ending_of(ticket)):
        return error_response(error)
    return await run_in_threadpool(get_diagnosis, id, service)


@router.get("", response_model=Diagnosis, responses=openapi.example_reply("diagnosis"))
def get_diagnosis(id: str, service: TheService) -> Response:
    return json_reply(service.runs.diagnosis(id))


@router.get("/subgraph", response_class=Response, responses=openapi.media(BINARY))
def get_subgraph(id: str, service: TheService) -> Response:
    """The smallest failing subgraph with its inputs, as a `.pt2` that can be posted again."""
    return stored_file(service.runs.diagnosis_file(id, "subgraph"), "subgraph.pt2")

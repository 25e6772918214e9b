"""The parts of the OpenAPI document that signatures cannot say. examples.json holds real replies."""

import json
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from torchkiln._schemas.options import RunOptions
from torchkiln._schemas.served import ServeOptions
from torchkiln._workbench.options import LoweringOptions
from torchkiln.service.schemas import Problem, UnfinishedRun
from torchkiln.service.serving.protocol.requests import InferenceRequest

Replies = dict[int | str, dict[str, Any]]

EXAMPLES = json.loads(Path(__file__).with_name("examples.json").read_text())

DESCRIPTION = """
Post a PyTorch model. Get its outputs from compiled code, a parity verdict, and timing next to eager.

```python
torch.export.save(torch.export.export(model.eval(), (example,)), "model.pt2")
```
```sh
curl -F model=@model.pt2 http://127.0.0.1:8000/v1/runs
```
"""


def media(*types: str) -> Replies:
    return {200: {"content": {each: {} for each in types}}}


def example_reply(name: str) -> Replies:
    return {200: _example(name)}


def _example(name: str) -> dict[str, Any]:
    return {"content": {"application/json": {"example": EXAMPLES[name]}}}


ERRORS: Replies = {
    "4XX": {"model": Problem, "description": "What happened, and what to do.", **_example("error")},
    "5XX": {"model": Problem, "description": "A fault in the service (500), or it is stopping (503)."},
}
RUN_REPLIES: Replies = {
    200: {"description": "The run, whatever its verdict.", **_example("done")},
    202: {
        "model": UnfinishedRun,
        "description": "With `wait` false: stored and queued.",
        **_example("queued"),
    },
}

_OPTIONS = {"$ref": "#/components/schemas/RunOptions"}
_FILE = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
_PARTS = {
    "model": _FILE
    | {"description": "From `torch.export.save`, `torch.jit.save`, or `torch.save` of an FX `GraphModule`."},
    "inputs": _FILE
    | {
        "description": "`.npz`, `.npy`, safetensors, JSON or `torch.save`. Default: those saved in the model."
    },
}


def _form(options: dict[str, str]) -> dict[str, Any]:
    form = {
        "schema": {
            "type": "object",
            "properties": _PARTS | {"options": options},
            "additionalProperties": False,
        },
        "encoding": {"options": {"contentType": "application/json"}},
    }
    return {"requestBody": {"required": True, "content": {"multipart/form-data": form}}}


RUN_FORM = _form(_OPTIONS)
SERVE_FORM = _form({"$ref": "#/components/schemas/ServeOptions"})
OPTIONS_BODY = {"requestBody": {"content": {"application/json": {"schema": _OPTIONS}}}}

_ERROR = {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}}
_INFER = {
    "tags": ["open inference protocol"],
    "summary": "Infer",
    "operationId": "infer",
    "description": "Binary tensors follow the JSON, whose length is then in Inference-Header-Content-Length. "
    "Every route of a model also takes `/versions/{version}` after its name.",
    "parameters": [{"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}],
    "security": [{"HTTPBearer": []}],
    "requestBody": {
        "required": True,
        "content": {"application/json": {"schema": {"$ref": "#/components/schemas/InferenceRequest"}}},
    },
    "responses": {
        "200": {"description": "The outputs.", **media("application/json", "application/octet-stream")[200]},
        **{
            str(status): {"description": reply["description"], "content": _ERROR}
            for status, reply in ERRORS.items()
        },
    },
}


def document_options(app: FastAPI) -> None:
    """Adds what FastAPI does not know of: options, which no route takes as a parameter, and inference."""
    _, found = models_json_schema(
        [(each, "validation") for each in (RunOptions, LoweringOptions, ServeOptions, InferenceRequest)],
        ref_template="#/components/schemas/{model}",
    )
    found["$defs"]["RunOptions"]["examples"] = [{"threads": 1, "timing_budget_s": 0.5}]
    generate = app.openapi

    def completed() -> dict[str, Any]:
        document = generate()
        document["components"]["schemas"] |= found["$defs"]
        document["paths"]["/v2/models/{name}/infer"] = {"post": _INFER}
        return document

    app.openapi = completed  # type: ignore[method-assign]

"""The parts of the OpenAPI document that signatures cannot express. examples.json holds real replies."""

import json
from pathlib import Path
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from torchkiln._schemas.options import RunOptions
from torchkiln._schemas.served import ServeOptions
from torchkiln._workbench.options import LoweringOptions
from torchkiln.service.core.schemas import Problem, UnfinishedRun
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

_FILE = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
_RUN_FILES = {
    "model": "From `torch.export.save`, `torch.jit.save`, or `torch.save` of an FX `GraphModule`.",
    "inputs": "`.npz`, `.npy`, safetensors, JSON or `torch.save`. Default: those saved in the model.",
}
_DATASET = "An inputs file whose every entry has one more axis in front, or a zip of inputs files."
_PLAN = "A saved precision plan, in place of the option `precision`."


def _ref(schema: str) -> dict[str, str]:
    return {"$ref": f"#/components/schemas/{schema}"}


def _form(options: str, **files: str) -> dict[str, Any]:
    parts = {name: _FILE | {"description": text} for name, text in files.items()} | {"options": _ref(options)}
    form = {
        "schema": {"type": "object", "properties": parts, "additionalProperties": False},
        "encoding": {"options": {"contentType": "application/json"}},
    }
    return {"requestBody": {"required": True, "content": {"multipart/form-data": form}}}


CHECK_FORM = _form("RunOptions", **_RUN_FILES)
RUN_FORM = _form("RunOptions", **_RUN_FILES, dataset=_DATASET, plan=_PLAN)
REPEAT_FORM = _form("RunOptions", inputs="In place of the run's own inputs.", dataset=_DATASET, plan=_PLAN)
REPEAT_FORM["requestBody"]["required"] = False
SERVE_FORM = _form("ServeOptions", **_RUN_FILES, dataset=_DATASET, plan=_PLAN)
LOWERING_FORM = _form(
    "LoweringOptions",
    source="MLIR text or bytecode, or a model file.",
    inputs="As for a run. With them the result is executed and timed.",
    plan=_PLAN,
)
OPTIONS_BODY = {"requestBody": {"content": {"application/json": {"schema": _ref("RunOptions")}}}}

# Generated clients take their class names from the document, so a renamed class keeps its published name.
_PUBLISHED_NAMES = {
    "Lowering": "torchkiln___report__Lowering",
    "StoredLowering": "torchkiln__service__lowerings__Lowering",
}

_ERROR = {"application/json": {"schema": _ref("Problem")}}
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
        "content": {"application/json": {"schema": _ref("InferenceRequest")}},
    },
    "responses": {
        "200": {"description": "The outputs.", **media("application/json", "application/octet-stream")[200]},
        **{
            str(status): {"description": reply["description"], "content": _ERROR}
            for status, reply in ERRORS.items()
        },
    },
}


def complete_document(app: FastAPI) -> None:
    """Adds what FastAPI cannot see: the schemas of options, and the inference route."""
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
        return _with_published_names(document)

    app.openapi = completed  # type: ignore[method-assign]


def _with_published_names(document: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(document)
    for name, published in _PUBLISHED_NAMES.items():
        text = text.replace(f'/schemas/{name}"', f'/schemas/{published}"')
    renamed: dict[str, Any] = json.loads(text)
    schemas = renamed["components"]["schemas"]
    renamed["components"]["schemas"] = {_PUBLISHED_NAMES.get(name, name): schemas[name] for name in schemas}
    return renamed

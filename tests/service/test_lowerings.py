import io
import json

import numpy as np
import pytest

from tests.service.server import eventually, refusal
from torchkiln._workbench.cookbook import FOLDER

SUM = (FOLDER / "arith_on_tensors.mlir").read_text()
WILD_LOAD = """func.func @f() -> i32 {
  %null = llvm.mlir.zero : !llvm.ptr
  %x = llvm.load volatile %null : !llvm.ptr -> i32
  return %x : i32 }"""


def post(server, source=None, inputs=None, **options):
    parts = {"options": (None, json.dumps({"timing_budget_s": 0} | options))}
    if source is not None:
        parts["source"] = ("source.mlir", source)
    if inputs is not None:
        parts["inputs"] = ("inputs.json", json.dumps(inputs))
    return server.client.post("/v1/lowerings", files=parts)


def get(server, lowering, part="", **query):
    return server.client.get(f"/v1/lowerings/{lowering['id']}{part}", params=query)


@pytest.fixture(scope="module")
def summed(server):
    return (
        post(server, SUM, [[[1, 2, 3, 4]], [[10, 20, 30, 40]]], timing_budget_s=0.01)
        .raise_for_status()
        .json()
    )


def test_a_lowering_has_steps_outputs_and_timing(server, summed):
    assert summed["status"] == "done"
    assert summed["outputs"] == [
        {"name": "output_0", "dtype": "float32", "shape": [1, 4], "data": [11, 22, 33, 44]}
    ]
    assert summed["lowering"]["kernels"] == 1
    assert summed["timing"]["compiled_ms"]["median"] > 0
    assert get(server, summed).json() == summed
    assert summed["id"] in [row["id"] for row in server.client.get("/v1/lowerings").json()["lowerings"]]
    assert np.load(io.BytesIO(get(server, summed, "/outputs").content))["output_0"].tolist() == [
        [11, 22, 33, 44]
    ]


def test_a_lowering_shows_its_inputs_and_outlasts_a_late_cancel(server, summed):
    assert get(server, summed, "/inputs").json() == [[[1, 2, 3, 4]], [[10, 20, 30, 40]]]
    assert (summed["source_filename"], summed["has_weights"]) == ("source.mlir", False)
    assert server.client.post(f"/v1/lowerings/{summed['id']}/cancel").json() == summed


def test_steps_load_on_demand(server, summed):
    step = next(step["index"] for step in summed["steps"] if step["changed"])
    assert "arith.addf" in get(server, summed, "/steps/0").text
    assert "linalg.generic" in get(server, summed, f"/steps/{step}", line="4").text
    assert "\n-    %0 = arith.addf" in get(server, summed, f"/steps/{step}/diff").text
    assert "define " in get(server, summed, "/llvm-ir").text
    assert "addps" in get(server, summed, "/assembly", kernel="0").text
    for part, query in (
        ("/steps/999", {}),
        ("/steps/-1", {}),
        ("/resumable", {}),
        ("/steps/1", {"kernel": "7"}),
    ):
        refusal(get(server, summed, part, **query), 404)


def test_unusable_sources_and_inputs_give_422(server):
    message = refusal(post(server, SUM, [[[1] * 4] * 3, [[1] * 4] * 5]), 422)
    assert "is 3" in message
    assert "is 5" in message
    assert "line 1, column" in refusal(post(server, "func.func @f( {"), 422, "invalid_mlir")
    assert "Expected a `source` part" in refusal(post(server), 422)
    assert "did you mean 'pipeline'" in refusal(post(server, SUM, pipline="cse"), 422)
    refusal(post(server, resume="0" * 32), 404)


def test_a_crash_keeps_the_earlier_steps(server):
    reply = post(server, WILD_LOAD, pipeline="convert-func-to-llvm").raise_for_status().json()
    assert "running the" in reply["failure"]
    assert "signal" in reply["failure"]
    assert "outputs" not in reply
    assert "llvm.func @f" in get(server, reply, "/steps/1").text


def test_a_model_resumes_with_its_stored_weights(server, mlp_file):
    stopped = post(server, mlp_file.read_bytes(), to="tosa", wait=False)
    assert stopped.status_code == 202
    stopped = stopped.json()
    eventually(lambda: get(server, stopped).json()["status"] == "done")
    resumed = (
        post(server, get(server, stopped, "/resumable").text, resume=stopped["id"]).raise_for_status().json()
    )
    assert get(server, stopped).json()["has_weights"] and resumed["has_weights"]
    eager = server.post(mlp_file).json()["eager_outputs"]
    assert resumed["outputs"][0]["data"] == pytest.approx(eager[0]["data"], abs=1e-5)
    assert server.client.delete(f"/v1/lowerings/{stopped['id']}").status_code == 204
    refusal(get(server, stopped), 404)
    assert post(server, resume=resumed["id"]).json()["outputs"] == resumed["outputs"]


def test_a_run_takes_a_pipeline_of_ones_own(server, mlp_file):
    refused = server.post(mlp_file, pipeline="builtin.module(tosa-to-linalg-named)")
    assert "tosa-to-linalg" in refusal(refused, 422, "pipeline_failed")
    pipeline = "builtin.module" + refused.json()["hint"].partition("builtin.module")[2]
    run = server.post(mlp_file, pipeline=pipeline, timing_budget_s=0.01).raise_for_status().json()
    assert run["parity"]["verdict"] == "pass"
    assert run["timing"]["speedup"] > 0


def test_passes_and_examples_are_listed(server):
    passes = {each["name"]: each for each in server.client.get("/v1/lowerings/passes").json()["passes"]}
    assert passes["tosa-to-linalg"]["anchor"] == "func.func"
    assert passes["canonicalize"]["options"]["top-down"] == "true"
    examples = {each["name"] for each in server.client.get("/v1/lowerings/examples").json()["examples"]}
    assert {path.stem for path in FOLDER.iterdir()} | {"mlp"} <= examples

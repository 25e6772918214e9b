# ruff: noqa: E501 (pipelines and schedules as people write them)
import numpy as np
import pytest

from tests.workbench.programs import PROGRAMS, bundled
from torchkiln._workbench.cookbook import FOLDER, recipes
from torchkiln.backend.workbench import catalogue
from torchkiln.backend.workbench.context import new_context
from torchkiln.backend.workbench.passes import completion, repairs
from torchkiln.backend.workbench.passes.parsing import pipeline_text, read_passes

SUM = PROGRAMS["arith_on_tensors"]
BUFFERIZE = "one-shot-bufferize{bufferize-function-boundaries}"
TO_LLVM = "convert-linalg-to-loops,convert-scf-to-cf,convert-to-llvm,reconcile-unrealized-casts"
WORKING = f"convert-elementwise-to-linalg,{BUFFERIZE},{TO_LLVM}"


def follow_suggestion(lower, program, failed):
    arrays = program.arrays()
    again = lower(program.text, arrays, pipeline=failed.report.suggested_pipeline)
    again.assert_gives(program.wanted(arrays))
    assert again.report.parity.verdict == "pass"


@pytest.mark.parametrize(
    "text",
    [
        "builtin.module(cse, func.func(affine-loop-tile{tile-size=4 separate}))",
        " 'builtin.module(\n  cse,\n  affine-loop-tile{tile-size=4\n separate}\n)' ",
        "module(cse, builtin.func(affine-loop-tile{tile-size=4 separate}))",
        "cse\naffine-loop-tile{tile-size=4 separate}",
        '\ufeff$ ./bin/mlir-opt-18 in.mlir \\\r\n  --cse \\\r\n  -affine-loop-tile="tile-size=4 separate" -o out.mlir',
        "// RUN: mlir-opt %s -cse | mlir-opt --affine-loop-tile='tile-size=4 separate' | FileCheck %s",
        'torch-mlir-opt --pass-pipeline="builtin.module(cse, affine-loop-tile{tile-size=4 separate})" --mlir-timing',
    ],
)
def test_spellings_of_one_pipeline(text):
    repaired = repairs.repair(read_passes(text, []), new_context(), [])
    assert not repaired.faults
    assert (
        pipeline_text(repaired.passes)
        == "builtin.module(cse, func.func(affine-loop-tile{tile-size=4 separate}))"
    )


def test_the_old_tutorials_pipeline_is_explained_and_repaired(lower):
    program = PROGRAMS["softmax_columns"]
    old = lower(program.text, pipeline=(FOLDER / "old_pipeline.txt").read_text())
    assert old.report.outputs is None
    for word in ("linalg-bufferize", "finalizing-bufferize", "one-shot-bufferize", "OpenMP", "decomposition"):
        assert word in old.notes
    left = old.report.leftovers[0]
    assert (left.op, left.locations, left.lowered_by) == (
        "linalg.softmax",
        ["line 5, column 8"],
        catalogue.DECOMPOSE,
    )
    assert "leaves out affine-loop-fusion" in old.notes
    assert "affine-parallelize" in old.report.suggested_pipeline
    follow_suggestion(lower, program, old)


def test_tosa_to_linalg_is_nested_and_needs_its_named_sibling(lower):
    program = PROGRAMS["tosa_before_1_0_conv"]
    failed = lower(program.text, pipeline="builtin.module(tosa-to-linalg)")
    assert "tosa-to-linalg was nested in func.func" in failed.notes
    assert "tosa.conv2d (line 12, column 11) need tosa-to-linalg-named" in failed.notes
    follow_suggestion(lower, program, failed)


@pytest.mark.parametrize(
    ("pipeline", "note"),
    [
        ("builtin.module(canonicalise)", "Did you mean canonicalize?"),
        ("canonicalize{topdown=false}", "Did you mean top-down?"),
        ("canonicalize{max-iterations=many}", "cannot take max-iterations=many"),
        ("builtin.module(cse", "brackets do not match"),
        ("--test-linalg-transform-patterns", "test passes"),
        ("builtin.module(cse, symbol-dce)", "changed nothing"),
        ("builtin.module(func.func(one-shot-bufferize))", "one-shot-bufferize was moved out"),
        (f"{BUFFERIZE},{TO_LLVM}", "convert-elementwise-to-linalg"),
        (
            WORKING.replace("convert-to-llvm", "convert-func-to-llvm{use-bare-ptr-memref-call-conv}"),
            "convert-func-to-llvm",
        ),
    ],
)
def test_a_faulty_pipeline_gets_a_reason_and_a_repair(lower, pipeline, note):
    failed = lower(SUM.text, SUM.arrays(), pipeline=pipeline)
    assert note in failed.notes
    assert failed.report.outputs is None
    assert failed.report.suggested_pipeline not in (None, pipeline)
    assert "agrees with the reference pipeline" in failed.notes


def test_steps_before_a_failure_are_kept(lower):
    failed = lower(bundled("conv_broadcast_add"), pipeline="tosa-to-arith,cse,tosa-to-linalg")
    assert [(step.name, step.changed) for step in failed.report.steps] == [
        ("tosa-to-arith", True),
        ("cse", False),
    ]
    assert "failed to legalize" in failed.report.failure
    assert "arith.constant" in failed.trace.text(2)
    assert failed.trace.diff(2) == ""


def test_results_may_become_arguments(lower):
    program = PROGRAMS["softmax_columns"]
    pipeline = f"{catalogue.DECOMPOSE},{repairs.BUFFERIZE},buffer-results-to-out-params{{modify-public-functions}},{TO_LLVM}"
    arrays = program.arrays()
    lowered = lower(program.text, arrays, pipeline=pipeline, timing_budget_s=0.01)
    lowered.assert_gives(program.wanted(arrays))
    assert lowered.step("buffer-results-to-out-params").changed
    assert lowered.report.timing.reference_ms.median > 0


def schedule(body):
    return f"transform.named_sequence @__transform_main(%root: !transform.any_op) {{\n{body}\n transform.yield }}"


TILE = schedule("""%op = transform.structured.match ops{["linalg.matmul"]} in %root : (!transform.any_op) -> !transform.any_op
  %a, %b = transform.structured.tile_using_forall %op tile_sizes [2] : (!transform.any_op) -> (!transform.any_op, !transform.any_op)""")


@pytest.mark.parametrize("option", ["schedule", "pipeline"])
def test_a_schedule_of_ones_own(lower, option):
    program = PROGRAMS["old_linalg"]
    arrays = program.arrays()
    lowered = lower(program.text, arrays, **{option: TILE})
    lowered.assert_gives(program.wanted(arrays))
    assert "scf.forall" in lowered.trace.text(lowered.step("transform-interpreter").index)


def test_a_schedule_that_changes_the_result_is_caught(lower):
    swap = schedule("""%op = transform.structured.match ops{["arith.constant"]} attributes {value = 0.0 : f32} in %root
        : (!transform.any_op) -> !transform.any_op
      %one = transform.param.constant 1.0 : f32 -> !transform.any_param
      transform.annotate %op "value" = %one : !transform.any_op, !transform.any_param""")
    program = PROGRAMS["old_linalg"]
    wrong = lower(program.text, program.arrays(), schedule=swap)
    assert wrong.report.parity.verdict == "fail"
    assert "differ" in wrong.notes
    assert "transform-interpreter" not in wrong.report.suggested_pipeline


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (schedule("oops"), "does not parse"),
        (TILE.replace("linalg.matmul", "tensor.empty"), "failed"),
    ],
)
def test_a_faulty_schedule_is_explained(lower, text, reason):
    assert reason in lower(PROGRAMS["old_linalg"].text, schedule=text).report.failure


def test_a_call_to_the_runner_utilities_is_named(lower):
    text = """func.func private @printI64(i64)
      func.func @main(%x: i64) { call @printI64(%x) : (i64) -> ()\n return }"""
    assert "printI64" in lower(text, [np.int64(1)]).report.failure


def test_the_list_of_passes_is_that_of_the_installed_build():
    context, listed = new_context(), catalogue.available_passes()
    named = {each.name for rule in completion.RULES for each in rule.steps()}
    assert named | {name for names in repairs._SUCCESSORS.values() for name in names} <= listed.keys()
    assert not listed.keys() & repairs._SUCCESSORS.keys()
    assert not [
        name
        for name in listed.keys() - {*catalogue.OWN_PASSES}
        if repairs.parse_error(f"any({name})", context)
    ]


@pytest.mark.parametrize("recipe", [each for each in recipes() if each.source], ids=lambda each: each.name)
def test_every_example_runs_or_is_repaired(lower, recipe):
    report = lower(recipe.source, **recipe.options).report
    assert report.suggested_pipeline if "pipeline" in recipe.options else report.outputs

import numpy as np
import pytest
import torch

from tests.workbench.programs import PROGRAMS, bundled
from torchkiln import TorchKilnError
from torchkiln.backend.workbench.lowering import PipelineRun
from torchkiln.backend.workbench.native.interface import read_interface
from torchkiln.backend.workbench.source.reading import read_source

SUM = bundled("arith_on_tensors")
ONES = [np.ones((2, 4), "float32")] * 2


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_give_their_results(lower, name):
    program = PROGRAMS[name]
    arrays = program.arrays()
    lowered = lower(program.text, arrays)
    lowered.assert_gives(program.wanted(arrays))
    assert program.note in lowered.notes


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_empty_pipeline_is_completed_for_every_program(lower, name):
    lowered = lower(PROGRAMS[name].text, PROGRAMS[name].arrays(), pipeline="builtin.module()")
    assert lowered.report.suggested_pipeline
    assert "agrees with the reference pipeline on these inputs" in lowered.notes


@pytest.mark.parametrize("pipeline", ["tuned", "reference"])
def test_softmax_is_stable_on_large_values(lower, pipeline):
    x = PROGRAMS["softmax_columns"].arrays()[0] * 1e4
    x[:, 0] -= 1e6
    lowered = lower(bundled("softmax_columns"), [x], pipeline=pipeline)
    lowered.assert_gives([torch.from_numpy(x).softmax(0).numpy()])


@pytest.mark.parametrize("pipeline", ["tuned", "reference", "convert-elementwise-to-linalg"])
@pytest.mark.parametrize("name", ["arith_on_tensors", "old_bufferization", "tosa_dynamic_batch"])
def test_sizes_that_disagree_are_named(lower, name, pipeline):
    with pytest.raises(TorchKilnError, match=r"is 3 and .* is 5 \(line \d|is 5 and .* is 3 \(line \d"):
        lower(
            PROGRAMS[name].text, [np.ones((3, 4), "float32"), np.ones((5, 4), "float32")], pipeline=pipeline
        )


def test_one_build_serves_any_row_count():
    source = read_source(SUM.encode(), [])
    interface = read_interface(source.module.body.operations[0])
    add = PipelineRun(source, interface, []).built_in("tuned").executable.bind([], threads=1)
    for rows in (0, 1, 3, 1000):
        x = np.arange(rows * 4, dtype="float32").reshape(rows, 4)
        np.testing.assert_array_equal(add(x, x)[0], 2 * x, strict=True)


def test_a_window_larger_than_its_input_is_refused(lower):
    text = """func.func @f(%x: memref<?xf32>, %w: memref<?xf32>, %y: memref<?xf32>) {
      linalg.conv_1d ins(%x, %w : memref<?xf32>, memref<?xf32>) outs(%y : memref<?xf32>)
      return }"""
    x, w = np.ones(6, "float32"), np.ones(3, "float32")
    lower(text, [x, w, np.zeros(4, "float32")]).assert_gives([np.full(4, 3, "float32")])
    with pytest.raises(TorchKilnError, match=r"needs 7 elements .* has 6"):
        lower(text, [x, w, np.zeros(5, "float32")])


def test_broadcast_add_is_one_kernel_with_no_copy(lower):
    lowered = lower(bundled("conv_broadcast_add"))
    assert lowered.report.lowering.kernels == 1
    assert lowered.step("vectorise").ops["nest"] == 1


@pytest.mark.parametrize("name", ["stablehlo_row_sums", "mhlo_row_sums", "stablehlo_argmax"])
def test_a_reduction_is_one_generic_with_a_scalar_body(lower, name):
    lowered = lower(PROGRAMS[name].text)
    text = lowered.trace.text(lowered.step("stablehlo-legalize-to-linalg").index + 1)
    assert text.count("linalg.generic") == 1
    assert "tensor" not in text.partition("^bb0")[2].partition("linalg.yield")[0]
    assert lowered.report.lowering.kernels == 1


def test_a_constant_weight_is_not_transposed_on_each_call(lower):
    def kernels(pipeline):
        report = lower(bundled("tosa_before_1_0_conv"), pipeline=pipeline).report
        assert any("line_12" in kernel.nodes for kernel in report.kernels)
        return len(report.kernels)

    assert kernels("tuned") < kernels("reference")


def test_inputs_bind_by_the_names_in_the_source(lower):
    a, b = np.full((1, 4), 5, "float32"), np.ones((1, 4), "float32")
    lower(PROGRAMS["old_bufferization"].text, {"b": b, "a": a}).assert_gives([a - b])


def test_a_function_that_cannot_be_called_is_still_lowered(lower):
    text = "func.func @f(%x: complex<f32>) -> f32 { %y = complex.abs %x : complex<f32>\n return %y : f32 }"
    lowered = lower(text)
    assert "cannot be called" in lowered.notes
    assert set(lowered.report.steps[-1].ops) == {"llvm"}

import re

import numpy as np
import pytest
import torch

import torchkiln
from tests.workbench.programs import PROGRAMS, bundled
from torchkiln._workbench.cookbook import FOLDER


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(2, 4, 3, padding=1)
        self.head = torch.nn.Linear(4, 3)

    def forward(self, x):
        features = self.convolution(x).relu()
        return self.head(features.mean((2, 3)))


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    torch.manual_seed(0)
    model, x = Net().eval().requires_grad_(False), torch.randn(1, 2, 6, 6)
    path = tmp_path_factory.mktemp("net") / "net.pt2"
    torch.export.save(torch.export.export(model, (x,)), path)
    return model, x, path


def test_a_models_steps_narrow_to_a_line(lower, net):
    model, x, path = net
    lowered = lower(path)
    lowered.assert_gives([model(x).numpy()])
    report, trace = lowered.report, lowered.trace
    assert "torch.aten.convolution" in trace.text(0)
    line = next(
        each.location for each in report.lines if "self.convolution" in each.text or "conv" in each.nodes[0]
    )
    assert "tosa.conv2d" in trace.text(1, line=line)
    assert "linear" not in trace.text(lowered.step("read-loop-nests").index, line=line)


def test_native_code_narrows_to_a_kernel(lower):
    lowered = lower(PROGRAMS["mhlo_dense_layer"].text, pipeline="reference")
    report, trace = lowered.report, lowered.trace
    dot = next(str(number) for number, kernel in enumerate(report.kernels) if "line_3" in kernel.nodes[:1])
    for key in (len(report.steps), "llvm-ir", "assembly"):
        assert "mul" in trace.text(key, line="3")
        assert 0 < len(trace.text(key, kernel=dot)) < len(trace.text(key)) / 2


def test_the_diff_of_a_rewrite_shows_the_fusion(lower):
    lowered = lower(PROGRAMS["conv_broadcast_add"].text)
    added = [
        line
        for line in lowered.trace.diff(lowered.step("fuse-epilogues").index).splitlines()
        if line[0] == "+"
    ]
    assert any("result0[" in line and "maximumf(acc0 + input2[" in line for line in added)


@pytest.mark.parametrize("stage", ["torch", "tosa", "linalg", "loops", "llvm"])
def test_a_model_resumes_from_every_stage(lower, net, stage):
    model, x, path = net
    text = lower(path, to=stage).trace.text("resumable")
    assert {"loops": "scf.for"}.get(stage, f"{stage}.") in text
    lower(text, [x.numpy() * 2], weights=path).assert_gives([model(x * 2).numpy()])


def test_an_edit_takes_effect(lower, net):
    model, x, path = net
    text = lower(path, to="linalg").trace.text("resumable").replace("arith.maximumf", "arith.minimumf", 1)
    lower(text, weights=path).assert_gives(
        [model.head(model.convolution(x).clamp(max=0).mean((2, 3))).numpy()]
    )


def test_code_from_a_users_pipeline_resumes_at_llvm(lower):
    program = PROGRAMS["affine_loops_and_scalars"]
    pipeline = lower(program.text, pipeline="cse").report.suggested_pipeline
    text = lower(program.text, pipeline=pipeline, to="llvm").trace.text("resumable")
    arrays = program.arrays()
    lower(text, arrays).assert_gives(program.wanted(arrays))


def test_large_constants_are_elided_but_resume_whole(lower):
    text = f"""func.func @f(%x: tensor<500xi32>) -> tensor<500xi32> {{
      %c = arith.constant dense<{list(range(500))}> : tensor<500xi32>
      %y = arith.addi %x, %c : tensor<500xi32>
      return %y : tensor<500xi32> }}"""
    stopped = lower(text, to="linalg")
    assert "__elided__" in stopped.trace.text(0)
    assert len(stopped.trace.text(0, line="2")) < 200
    lower(stopped.trace.text("resumable"), [np.ones(500, "int32")]).assert_gives(
        [np.arange(1, 501, dtype="int32")]
    )


def test_a_users_pipeline_keeps_the_models_checks_and_weights():
    model, ids = torch.nn.Embedding(5, 3).requires_grad_(False), torch.tensor([1, 4])
    with pytest.raises(torchkiln.TorchKilnError, match="cannot reach LLVM") as refused:
        torchkiln.compile(model, (ids,), pipeline="--llvm-request-c-wrappers")
    compiled = torchkiln.compile(model, (ids,), pipeline=refused.value.hint.partition(": ")[2])
    with pytest.raises(torchkiln.TorchKilnError, match="7 is out of range"):
        compiled(torch.tensor([1, 7]))
    torch.testing.assert_close(compiled(ids), model(ids))


@pytest.mark.parametrize("stage", ["tosa", "linalg", "loops", "llvm"])
@pytest.mark.parametrize("name", ["tosa_before_1_0_conv", "mhlo_row_sums", "old_bufferization"])
def test_a_source_that_needed_a_repair_resumes(lower, name, stage):
    program = PROGRAMS[name]
    text = lower(program.text, to=stage).trace.text("resumable")
    lower(text, program.arrays()).assert_gives(program.wanted(program.arrays()))


@pytest.mark.parametrize("stage", ["linalg", "llvm"])
def test_inputs_bind_by_the_same_names_after_a_stop(lower, stage):
    a, b = np.full((1, 4), 5, "float32"), np.ones((1, 4), "float32")
    text = lower(bundled("arith_on_tensors").replace("addf", "subf"), to=stage).trace.text("resumable")
    lower(text, {"b": b, "a": a}).assert_gives([a - b])


@pytest.mark.parametrize("pipeline", ["cse", (FOLDER / "old_pipeline.txt").read_text()], ids=["short", "old"])
def test_what_a_pipeline_left_unfinished_resumes(lower, pipeline):
    program = PROGRAMS["softmax_columns"]
    text = lower(program.text, pipeline=pipeline).trace.text("resumable")
    lower(text, program.arrays()).assert_gives(program.wanted(program.arrays()))


@pytest.mark.parametrize(
    ("pipeline", "step", "marker"),
    [
        ("tuned", "vectorise", r"(?m)^kernel\b"),
        ("tuned", "write-kernels", r"func\.func "),
        ("tuned", "llvm-ir", r"(?m)^define "),
        ("reference", "one-shot-bufferize", r"linalg\.generic"),
    ],
)
def test_narrowing_to_a_kernel_shows_no_other(lower, pipeline, step, marker):
    """Every operation comes from one line, so only their order tells the kernels apart."""
    square = "tensor<64x64xf32>"
    product = f"linalg.matmul ins(%{{0}}, %{{0}} : {square}, {square}) outs(%x : {square}) -> {square}"
    body = f"%y = {product.format('x')} %z = linalg.softmax dimension(0) ins(%y : {square}) outs(%y : {square}) -> {square}"  # noqa: E501
    text = f"func.func @f(%x: {square}) -> {square} {{ {body} return %z : {square} }}"
    lowered = lower(text, pipeline=pipeline)
    key = step if step == "llvm-ir" else lowered.step(step).index
    texts = [lowered.trace.text(key, kernel=str(n)) for n in range(len(lowered.report.kernels))]
    assert len(set(texts)) == len(texts) > 1
    assert [len(re.findall(marker, each)) for each in texts] == [1] * len(texts)


def test_a_kernel_that_is_not_yet_apart_says_so(lower):
    lowered = lower(bundled("softmax_columns"), pipeline="reference")
    assert lowered.report.lowering.kernels > 1
    first, rest = lowered.trace.text(0, kernel="0").split("\n", 1)
    assert "not apart from the others" in first
    assert "linalg.softmax" in rest

"""A program with control flow, seen in the workbench."""

import numpy as np

from tests.backend import staged_programs as programs

W = np.random.default_rng(0).standard_normal((24, 24), np.float32) / 5
X = np.random.default_rng(1).standard_normal((3, 24), np.float32)
SOURCE = programs.BRANCH.replace(" {torchkiln.weight}", "")


def test_each_stage_is_shown_and_the_code_can_be_resumed(lower):
    inputs, wanted = [W, X, np.array(False)], programs.branch(W, X, False)
    lowered = lower(SOURCE, inputs, to="llvm")
    lowered.assert_gives(wanted)
    names = [step.name for step in lowered.report.steps]
    assert names.count("write-kernels") == 3
    assert names.index("cut-stages") < names.index("write-kernels") < names.index("link-stages")
    product = next(kernel for kernel in lowered.report.kernels if "otherwise" in kernel.nodes)
    assert f"{product.name}:" in lowered.trace.text("assembly", kernel=product.name)
    lower(lowered.trace.text("resumable"), inputs).assert_gives(wanted)

"""Builds one program in several ways, for tests that compare them."""

import dataclasses

import numpy as np
import torch

from torchkiln._bound import as_array
from torchkiln._build import Build
from torchkiln._compiled import CompiledModel
from torchkiln.backend import mlir
from torchkiln.backend.compiler import build, compile_module
from torchkiln.backend.loop_ir.verifier import verify_step
from torchkiln.backend.options import CompileOptions
from torchkiln.backend.runtime.cpu import missing_features
from torchkiln.backend.target import find_target
from torchkiln.frontend.capture.capture import capture
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.lowering.pipeline import lower


class Function(torch.nn.Module):
    """`function(*weights, *inputs)`, with the weights as parameters."""

    def __init__(self, function, *weights):
        super().__init__()
        self.function = function
        self.weights = torch.nn.ParameterList(torch.nn.Parameter(w, requires_grad=False) for w in weights)

    def forward(self, *inputs):
        return self.function(*self.weights, *inputs)


class Bundle(torch.nn.Module):
    """Unrelated modules side by side, each on one input, since a compilation has a fixed cost."""

    def __init__(self, modules):
        super().__init__()
        self.parts = torch.nn.ModuleList(modules)

    def forward(self, *inputs):
        return [part(x) for part, x in zip(self.parts, inputs, strict=True)]


def compiled(text, options):
    """`compile_module`, with the loop IR verified after each rewrite."""
    return compile_module(text, options, verify_step)


def runnable_target(name, threads=None, extensions=()):
    """The target's own schedules. Where the host lacks its instructions, LLVM splits the vectors."""
    target = find_target(name, threads)
    target = dataclasses.replace(target, extensions=extensions) if name else target
    return (
        dataclasses.replace(target, level=find_target().level) if missing_features(target.level) else target
    )


class Lowered:
    def __init__(self, module, inputs, dynamic_shapes=None):
        self._program = program = capture(adopt(module.eval()), tuple(inputs), {}, dynamic_shapes)
        self._lowered = lower(program)
        self.text = self._lowered.mlir
        self.weights = [as_array(weight.read()) for weight in program.weights]

    def build(self, pipeline="tuned", target=None, disabled=(), threads=None, extensions=()):
        """Leaves the names of the steps that ran in `steps`."""
        self.steps = []

        def observe(name, seconds, subject):
            self.steps.append(name)
            verify_step(name, seconds, subject)

        options = CompileOptions(pipeline, disabled=frozenset(disabled))
        return build(mlir.parse(self.text), options, runnable_target(target, threads, extensions), observe)

    def model(self, executable, threads):
        """Called as a user would, so results come back whole even where they share memory."""
        return CompiledModel(Build(self._program, self._lowered, executable, (), ()), threads)

    def run(self, executable, inputs, threads=2):
        return executable.bind(self.weights, threads)(*(x.numpy() for x in inputs))


def assert_same(actual, expected, label=""):
    """The parity rule for float32, and equality for the rest."""
    assert len(actual) == len(expected)
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        wanted, where = np.asarray(wanted), f"{label} output {number}"
        assert got.shape == wanted.shape, where
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got.view(wanted.dtype), wanted, where)
            continue
        sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
        typical = np.median(sizes) if sizes.size else 0
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4 * typical, err_msg=where)

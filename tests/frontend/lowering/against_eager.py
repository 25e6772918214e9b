"""Compare many small functions with eager, in one compiled module for each table of cases."""

import math
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

import torchkiln
from tests.models import Fn
from torchkiln.backend.options import PIPELINES
from torchkiln.frontend.capture.capture import capture
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.lowering.pipeline import lower

NAN, INF = math.nan, math.inf
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def randn(*shape, dtype=torch.float32):
    """Seeded by the shape."""
    generator = torch.Generator().manual_seed(hash(shape) % 2**31)
    return torch.randn(shape, generator=generator).to(dtype)


def randint(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(high), dtype=dtype)


def lowered(function, *args, dynamic_shapes=None):
    module = function if isinstance(function, nn.Module) else Fn(function)
    return lower(capture(adopt(module), args, {}, dynamic_shapes))


def assert_same(actual, expected):
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    assert len(actual) == len(expected)
    for place, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        tolerance = TOLERANCES.get(wanted.dtype, 0)
        finite = wanted[wanted.isfinite()].double().abs()
        scale = finite.median().item() if finite.numel() else 0
        torch.testing.assert_close(
            found,
            wanted,
            rtol=tolerance,
            atol=tolerance * min(max(scale, 1e-2), 1e2),
            equal_nan=True,
            msg=lambda text, at=(place, found, wanted): "result {}: {} is not {}\n".format(*at) + text,
        )


class Together(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.parts = nn.ModuleDict(
            {name: f if isinstance(f, nn.Module) else Fn(f) for name, (f, *_) in cases.items()}
        )

    def forward(self, inputs):
        return {name: part(*inputs[name]) for name, part in self.parts.items()}


@dataclass
class Outcome:
    actual: dict
    expected: dict

    def check(self, name):
        assert_same(self.actual[name], self.expected[name])


def outcome_of(cases):
    """A fixture that runs `cases`, a table of name: (function or module, *inputs), on each pipeline."""

    @pytest.fixture(scope="module", params=PIPELINES)
    def outcome(request):
        model = Together(cases).eval().requires_grad_(False)
        inputs = {name: [tensor.clone() for tensor in tensors] for name, (_, *tensors) in cases.items()}
        return Outcome(torchkiln.compile(model, (inputs,), pipeline=request.param)(inputs), model(inputs))

    return outcome

"""The check that a tensor holds no NaN or infinity."""

import math
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import Scalar, check
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor
from torchkiln.frontend.lowering.steps.dtypes import widened
from torchkiln.frontend.lowering.steps.operators import without_braces
from torchkiln.frontend.program.narrow import REQUIRE_FINITE


def _require_finite(b: Builder, out: None, x: Tensor, message: str) -> tuple[()]:
    wide = widened(x.dtype)
    largest = b.reduce((), wide, x.shape, lambda _, index: abs(b.load(x, index).to(wide)), Scalar.maximum)

    def checked(_: Index) -> Scalar:
        holds = b.load(largest, []) < math.inf
        check(holds, without_braces(message))
        return holds

    b.tabulate((), torch.bool, checked)
    return ()


RULES: dict[Any, Callable[..., Any]] = {REQUIRE_FINITE: _require_finite}

"""Our own definitions of composite operations, for where PyTorch's cannot be traced as they are."""

from collections.abc import Callable
from typing import Any

import torch

from torchkiln._torch.ops import OpOverload, python_composite
from torchkiln._torch.shapes import assume


def counting_classes() -> dict[OpOverload, Callable[..., Any]]:
    """PyTorch's `one_hot` asks for the number of classes as a Python int, which no trace can give."""
    op = torch.ops.aten.one_hot.default
    stock = python_composite(op)

    def one_hot(x: torch.Tensor, num_classes: Any = -1) -> Any:
        if isinstance(num_classes, int) and num_classes == -1:
            num_classes = (x.max() + 1).item()
            assume(num_classes >= 0)
        return stock(x, num_classes)

    return {op: one_hot}

"""Our own definitions of composite operations, for where PyTorch's cannot be traced as they are."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch._ops import OpOverload

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


@contextlib.contextmanager
def composed_as(kernels: Mapping[OpOverload, Callable[..., Any]]) -> Iterator[None]:
    """Meanwhile, fake tensors run these in place of PyTorch's own definitions. Hold the export lock."""

    def use(chosen: Mapping[OpOverload, Callable[..., Any]]) -> None:
        for op, kernel in chosen.items():
            op.py_kernels[_COMPOSITE] = kernel
            op._dispatch_cache.clear()

    stock = {op: op.py_kernels[_COMPOSITE] for op in kernels}
    try:
        use(kernels)
        yield
    finally:
        use(stock)


def counting_classes() -> dict[OpOverload, Callable[..., Any]]:
    """PyTorch's `one_hot` asks for the number of classes as a Python int, which no trace can give."""
    op = torch.ops.aten.one_hot.default
    stock = op.py_kernels[_COMPOSITE]

    def one_hot(x: torch.Tensor, num_classes: Any = -1) -> Any:
        if isinstance(num_classes, int) and num_classes == -1:
            num_classes = (x.max() + 1).item()
            torch._check(num_classes >= 0)
        return stock(x, num_classes)

    return {op: one_hot}

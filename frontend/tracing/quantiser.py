"""A quantised tensor as a trace holds it: integer levels, and the scale and zero point beside them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchkiln._torch.quantisation import decomposed


@dataclass(frozen=True, eq=False)
class Quantiser:
    """`scale` and `zero` are numbers, or tensors of one element."""

    scale: Any
    zero: Any
    dtype: torch.dtype = torch.uint8

    @property
    def limits(self) -> tuple[int, int]:
        return torch.iinfo(self.dtype).min, torch.iinfo(self.dtype).max

    def __call__(self, x: Tensor) -> "Quantised":
        return Quantised(self._apply(decomposed.quantize_per_tensor, x), self)

    def real(self, levels: Tensor) -> Tensor:
        return self._apply(decomposed.dequantize_per_tensor, levels)

    def _apply(self, op: Any, x: Tensor) -> Tensor:
        parameters = self.scale, self.zero
        if not any(map(torch.is_tensor, parameters)):
            return op.default(x, float(self.scale), int(self.zero), *self.limits, self.dtype)  # type: ignore[no-any-return]
        scale, zero = (each if torch.is_tensor(each) else torch.full((), each) for each in parameters)
        return op.tensor(x, scale, zero, *self.limits, self.dtype)  # type: ignore[no-any-return]


@dataclass(frozen=True, eq=False)
class Quantised:
    levels: Tensor
    quantiser: Quantiser

    def real(self) -> Tensor:
        return self.quantiser.real(self.levels)

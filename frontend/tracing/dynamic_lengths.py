"""Traces `linspace` and `logspace` of a dynamic length, which PyTorch would fix at the example's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

aten = torch.ops.aten


def _linspace(start: Any, end: Any, steps: Any, *, dtype: Any = None, **_: Any) -> torch.Tensor:
    """As in eager, the ends take the result's type first, and each half counts from its own end."""
    result = aten.empty([0], dtype=dtype).dtype  # TorchScript gives the type as a number
    real = torch.float32 if result.is_floating_point and result != torch.float64 else torch.float64
    first, last = (
        (number if torch.is_tensor(number) else torch.scalar_tensor(number, dtype=torch.float64))
        .to(result)
        .to(real)
        for number in (start, end)
    )
    places, gaps = torch.arange(steps), torch.scalar_tensor(steps - 1, dtype=torch.int64)
    step = ((last - first) / gaps.clamp(min=1)).double()  # so that each element is rounded once
    rising, falling = first + step * places.double(), last + step * (places - gaps).double()
    return torch.where((places * 2 < gaps) | (gaps == 0), rising, falling).to(result)


def _logspace(start: Any, end: Any, steps: Any, base: float = 10.0, *, dtype: Any = None, **_: Any) -> Any:
    powers = torch.pow(base, _linspace(start, end, steps, dtype=torch.float64))
    return powers.to(aten.empty([0], dtype=dtype).dtype)


_REPLACEMENTS: dict[Any, Callable[..., torch.Tensor]] = {
    **dict.fromkeys((torch.linspace, aten.linspace), _linspace),
    **dict.fromkeys((torch.logspace, aten.logspace), _logspace),
}


class DynamicLengths(TorchFunctionMode):
    """Active while a model is traced."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        replacement = _REPLACEMENTS.get(getattr(func, "overloadpacket", func))
        if replacement and kwargs.get("out") is None:
            steps = args[2] if len(args) > 2 else kwargs.get("steps")
            if isinstance(steps, torch.SymInt):
                return replacement(*args, **kwargs)
        return func(*args, **kwargs)

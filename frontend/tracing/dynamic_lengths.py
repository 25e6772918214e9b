"""Traces `linspace` and `logspace` of a dynamic length, which PyTorch would fix at the example's."""

from collections.abc import Callable
from typing import Any

import torch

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


def _if_dynamic(replacement: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def chosen(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        steps = args[2] if len(args) > 2 else kwargs.get("steps")
        is_dynamic = isinstance(steps, torch.SymInt) and kwargs.get("out") is None
        return (replacement if is_dynamic else original)(*args, **kwargs)

    return chosen


DYNAMIC_LENGTHS = {
    **dict.fromkeys((torch.linspace, aten.linspace), _if_dynamic(_linspace)),
    **dict.fromkeys((torch.logspace, aten.logspace), _if_dynamic(_logspace)),
}

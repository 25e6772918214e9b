"""What a sweep runs: PyTorch's OpInfo entries, their in-place variants, or its ModuleInfo entries."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.utils import _pytree as pytree


@dataclass(frozen=True)
class Sample:
    """One call. `function` may be a module."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        shown = pytree.tree_map_only(
            torch.Tensor, lambda x: f"tensor{list(x.shape)}", (self.args, self.kwargs)
        )
        return f"{self.function if isinstance(self.function, torch.nn.Module) else ''} {shown}"


@dataclass(frozen=True)
class Entry:
    name: str
    samples: Callable[[], Iterator[Sample]]


def _rebuilt_from_svd(left: torch.Tensor, values: torch.Tensor, right: torch.Tensor) -> Any:
    count = values.shape[-1]
    return values, left[..., :count] * values[..., None, :] @ right[..., :count, :]


def _rebuilt_from_eigh(values: torch.Tensor, vectors: torch.Tensor) -> Any:
    return values, vectors * values[..., None, :] @ vectors.mH


# The signs of these operators' vectors are arbitrary, so each is judged by the matrix that they make up.
_REBUILT: dict[str, Callable[..., Any]] = {
    "linalg.svd": _rebuilt_from_svd,
    "svd": lambda left, values, right: _rebuilt_from_svd(left, values, right.mH),
    "linalg.eigh": _rebuilt_from_eigh,
}


def _judged(info: Any) -> Callable[..., Any]:
    rebuilt = _REBUILT.get(info.full_name)
    return (lambda *args, **kwargs: rebuilt(*info.op(*args, **kwargs))) if rebuilt else info.op


def _operators(dtype: torch.dtype, in_place: bool) -> Iterator[Entry]:
    from torch.testing._internal.common_methods_invocations import op_db  # Each database takes seconds.

    def samples(info: Any) -> Iterator[Sample]:
        for given in info.sample_inputs("cpu", dtype):
            if not (in_place and given.broadcasts_input):
                function = info.inplace_variant if in_place else _judged(info)
                yield Sample(function, (given.input, *given.args), given.kwargs)

    for info in op_db:
        if dtype in info.supported_dtypes("cpu") and (info.inplace_variant or not in_place):
            yield Entry(info.full_name, partial(samples, info))


def _modules(dtype: torch.dtype) -> Iterator[Entry]:
    from torch.testing._internal.common_modules import module_db

    def samples(info: Any) -> Iterator[Sample]:
        for given in info.module_inputs_func(info, "cpu", dtype, requires_grad=False, training=False):
            if call := given.forward_input:
                module = info.module_cls(*given.constructor_input.args, **given.constructor_input.kwargs)
                module.to(dtype).eval()
                if info.is_lazy:  # Its first call makes its weights.
                    module(*call.args, **call.kwargs)
                yield Sample(module.requires_grad_(False), call.args, call.kwargs)

    return (Entry(info.name, partial(samples, info)) for info in module_db if dtype in info.dtypes)


SUITES: dict[str, Callable[[torch.dtype], Iterator[Entry]]] = {
    "operators": partial(_operators, in_place=False),
    "in-place": partial(_operators, in_place=True),
    "modules": _modules,
}


def entries_of(suite: str, dtype: torch.dtype) -> dict[str, Entry]:
    return {entry.name: entry for entry in SUITES[suite](dtype)}

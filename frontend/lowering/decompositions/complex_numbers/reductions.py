"""Reductions of complex values that are not linear, and the solution of complex systems."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.lowering.decompositions.complex_numbers.parts import parts_of
from torchkiln.frontend.lowering.steps.errors import Unsupported

aten = torch.ops.aten


def _running_product(z: Tensor, axis: int, dtype: torch.dtype | None) -> Tensor:
    """Each round multiplies an element by the one twice as far back as in the last."""
    z = z.to(dtype or z.dtype)
    length, distance = z.shape[axis] if z.dim() else 1, 1
    if not isinstance(length, int):
        raise Unsupported("a product of complex values needs an axis of a fixed size")
    while distance < length:
        later = z.narrow(axis, distance, length - distance) * z.narrow(axis, 0, length - distance)
        z, distance = torch.cat([z.narrow(axis, 0, distance), later], axis), distance * 2
    return z


def _product(z: Tensor, axis: int, keep: bool, dtype: torch.dtype | None) -> Tensor:
    if z.dim() == 0:
        return z.to(dtype or z.dtype)
    running = _running_product(z, axis, dtype) if z.shape[axis] != 0 else z.sum(axis, True, dtype=dtype) + 1
    last = running.select(axis, -1)
    return last.unsqueeze(axis % z.dim()) if keep else last


def _variance(z: Tensor, axes: list[int] | None, correction: Any, keepdim: bool) -> Tensor:
    real, imaginary = (torch.var(part, axes, correction=correction, keepdim=keepdim) for part in parts_of(z))
    return real + imaginary


def _norm(z: Tensor, order: Any, axes: list[int] | None, keep: bool, dtype: torch.dtype | None) -> Any:
    return torch.linalg.vector_norm(z.to(dtype or z.dtype).abs(), order, axes, keep)


def _of_truth(op: Any) -> Callable[..., Any]:
    return lambda z, *args, **kwargs: op(z != 0, *args, **kwargs)


def _as_real_matrix(a: Tensor) -> Tensor:
    """The real matrix that acts on stacked real and imaginary parts as `a` does on complex vectors."""
    return torch.cat([torch.cat([a.real, -a.imag], -1), torch.cat([a.imag, a.real], -1)], -2)


def _from_stacked(x: Tensor) -> Tensor:
    rows = x.shape[-2] // 2
    return torch.complex(x[..., :rows, :], x[..., rows:, :])


def _of_real_matrix(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a function that commutes with `_as_real_matrix`."""

    def decomposition(a: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        whole = function(_as_real_matrix(a), *args, **kwargs)
        return _from_stacked(whole[..., : whole.shape[-1] // 2])

    return decomposition


def _solve(a: Tensor, b: Tensor, left: bool) -> Tensor:
    if b.dim() == 1 or b.shape == a.shape[:-1]:
        return _solve_columns(a, b.unsqueeze(-1)).squeeze(-1)
    return _solve_columns(a, b) if left else _solve_columns(a.mT, b.mT).mT


def _solve_columns(a: Tensor, b: Tensor) -> Tensor:
    # With as many axes as the matrix, the right side cannot be taken for a batch of vectors.
    stacked = torch.cat(parts_of(b), -2)[(None,) * max(a.dim() - b.dim(), 0)]
    return _from_stacked(torch.linalg.solve(_as_real_matrix(a), stacked))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.cumprod.default: _running_product,
    aten.prod.dim_int: _product,
    aten.prod.default: lambda z, dtype: _product(z.flatten(), 0, False, dtype),
    aten.var.correction: _variance,
    aten.var_mean.correction: lambda z, axes, correction, keepdim: (
        _variance(z, axes, correction, keepdim),
        z.mean(axes, keepdim),
    ),
    aten.std_mean.correction: lambda z, axes, correction, keepdim: (
        _variance(z, axes, correction, keepdim).sqrt(),
        z.mean(axes, keepdim),
    ),
    aten.linalg_vector_norm: _norm,
    **{op: _of_truth(op) for op in (aten.any, aten.all, aten.nonzero, aten.count_nonzero)},
    **{op: _of_real_matrix(op) for op in (aten.linalg_inv, aten.linalg_matrix_exp)},
    aten.linalg_solve: _solve,
}

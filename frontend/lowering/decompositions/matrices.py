"""Determinants, inverses and solutions, in terms of the factorisations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.lowering.decompositions.precision import in_float64

aten = torch.ops.aten


def _identity_like(x: Tensor) -> Tensor:
    return torch.eye(x.shape[-1], dtype=x.dtype).expand(x.shape)


def _triangular(a: Tensor, b: Tensor, *, upper: bool, unit: bool = False) -> Tensor:
    solution: Tensor = aten.linalg_solve_triangular(a, b, upper=upper, unitriangular=unit)
    return solution


def _pivots_and_sign(x: Tensor) -> tuple[Tensor, Tensor]:
    """The diagonal of U, and the determinant of the permutation."""
    lu, swaps, _ = aten.linalg_lu_factor_ex(x)
    moved = (swaps != torch.arange(1, x.shape[-1] + 1)).sum(-1)
    return lu.diagonal(0, -2, -1), 1 - moved % 2 * 2


@in_float64
def _determinant(x: Tensor) -> tuple[Tensor, None, None]:
    pivots, sign = _pivots_and_sign(x)
    return pivots.prod(-1) * sign, None, None


@in_float64
def _log_determinant(x: Tensor) -> tuple[Tensor, Tensor, None, None]:
    pivots, sign = _pivots_and_sign(x)
    return pivots.sign().prod(-1) * sign, pivots.abs().log().sum(-1), None, None


@in_float64
def _lu_solve(lu: Tensor, swaps: Tensor, b: Tensor, left: bool = True, adjoint: bool = False) -> Tensor:
    if not left:
        return _lu_solve(lu, swaps, b.mT, adjoint=not adjoint).mT  # type: ignore[no-any-return]
    permutation = aten.lu_unpack(lu, swaps, False)[0]
    if adjoint:
        return permutation @ _triangular(lu.mT, _triangular(lu.mT, b, upper=False), upper=True, unit=True)  # type: ignore[no-any-return]
    return _triangular(lu, _triangular(lu, permutation.mT @ b, upper=False, unit=True), upper=True)


@in_float64
def _solve(a: Tensor, b: Tensor, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    lu, swaps, info = aten.linalg_lu_factor_ex(a, check_errors=check_errors)
    if b.dim() == 1 or b.shape == a.shape[:-1]:
        return _lu_solve(lu, swaps, b.unsqueeze(-1), left).squeeze(-1), lu, swaps, info
    return _lu_solve(lu, swaps, b, left), lu, swaps, info


def _inverse(x: Tensor, check_errors: bool) -> tuple[Tensor, Tensor]:
    inverse, *_, info = _solve(x, _identity_like(x), check_errors=check_errors)
    return inverse, info


def _lu(x: Tensor, pivot: bool) -> Any:
    return aten.lu_unpack(*aten.linalg_lu_factor_ex(x, pivot=pivot)[:2])


def _cholesky(x: Tensor, upper: bool) -> Any:
    return aten.linalg_cholesky_ex(x, upper=upper, check_errors=True)[0]


@in_float64
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    lower = factor.mT if upper else factor
    return _triangular(lower.mT, _triangular(lower, b, upper=False), upper=True)


def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool
) -> tuple[Tensor, Tensor]:
    solution = _triangular(a.mT if transpose else a, b, upper=upper != transpose, unit=unit)
    return solution, a.expand(*solution.shape[:-2], -1, -1)


@in_float64
def _qr(x: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    packed, scales = aten.geqrf(x)
    size = x.shape[-2] if mode == "complete" else scales.shape[-1]
    vectors = aten.constant_pad_nd(packed, [0, size - x.shape[-1]])
    q = x.new_empty(0) if mode == "r" else aten.linalg_householder_product(vectors, scales)
    return q, packed[..., :size, :].triu()


def _times_q(vectors: Tensor, scales: Tensor, x: Tensor, left: bool, transpose: bool) -> Any:
    return NotImplemented if left else aten.ormqr(vectors, scales, x.mT, True, not transpose).mT


def _pseudo_inverse(x: Tensor, atol: Tensor | None, rtol: Tensor | None, hermitian: bool) -> Any:
    if atol is not None and rtol is not None:
        return NotImplemented
    atol = x.new_zeros(()) if atol is None else atol
    if rtol is None:
        rtol = (atol <= 0).double() * (torch.finfo(x.dtype).eps * torch.sym_max(*x.shape[-2:]))
    return aten.linalg_pinv.atol_rtol_tensor(x, atol=atol, rtol=rtol, hermitian=hermitian)


def _svd(x: Tensor, full: bool, vectors: bool, driver: str | None) -> Any:
    return NotImplemented if vectors else (None, aten.linalg_svdvals(x), None)


def _eigh(x: Tensor, triangle: str, vectors: bool) -> Any:
    return NotImplemented if vectors else (aten.linalg_eigvalsh(x, triangle), None)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._linalg_det: _determinant,
    aten._linalg_slogdet: _log_determinant,
    aten.linalg_lu_solve: _lu_solve,
    aten._linalg_solve_ex: _solve,
    aten.linalg_inv_ex: _inverse,
    aten.linalg_lu: _lu,
    aten.cholesky_solve: _cholesky_solve,
    aten.cholesky_inverse: lambda factor, upper: _cholesky_solve(_identity_like(factor), factor, upper),
    aten.triangular_solve: _triangular_solve,
    aten.linalg_qr: _qr,
    aten.ormqr: _times_q,
    aten.linalg_pinv.atol_rtol_tensor: _pseudo_inverse,
    aten._linalg_svd: _svd,
    aten._linalg_eigh: _eigh,
}
if hasattr(aten, "cholesky"):  # PyTorch 2.14 removed it.
    DECOMPOSITIONS[aten.cholesky] = _cholesky

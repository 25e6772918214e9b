"""LU, Cholesky, QR and triangular solves: unblocked, in float64, with LAPACK's conventions."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.math import sqrt
from torchkiln.frontend.lowering.builder.routine import Array, Routine
from torchkiln.frontend.lowering.builder.scalars import Scalar, check, where
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor
from torchkiln.frontend.lowering.rules.factories import identity
from torchkiln.frontend.lowering.steps.errors import Unsupported
from torchkiln.frontend.lowering.steps.graph import Size, Value
from torchkiln.frontend.lowering.steps.sizes import smaller

aten = torch.ops.aten

_CYCLES = 10


def matrix_count(x: Value) -> Size:
    """The number of matrices in a batch."""
    return math.prod(x.shape[:-2])


def each_matrix(r: Routine, x: Value) -> AbstractContextManager[Scalar]:
    """A routine's loop over a batch, which threads share."""
    return r.tasks(matrix_count(x), _CYCLES)


def stacked(r: Routine, x: Tensor) -> Array:
    """The matrices as a float64 array with one batch axis."""
    return r.array(r.b.reshape(r.b.cast(x, torch.float64), [matrix_count(x), *x.shape[-2:]]))


def _check_info(b: Builder, out: None, info: Tensor, name: str, is_matrix: bool = False) -> tuple[()]:
    failure = "is singular: its pivot {0} is zero"
    if "cholesky" in name:
        failure = "is not positive definite: its leading minor of order {0} is not"

    def element(index: Index) -> Scalar:
        code = b.load(info, index)
        check(code.eq(0), f"{name}: the matrix {failure}", code)
        return code

    b.tabulate(info.shape, info.dtype, element)
    return ()


def _note_failure(info: Array, batch: Scalar, fails: Scalar, step: Scalar) -> None:
    """Records the first step that fails, counted from 1."""
    info[batch] = where(fails & info[batch].eq(0), (step + 1).to(torch.int32), info[batch])


def _lu(b: Builder, out: Value, x: Tensor, pivot: bool, check_errors: bool) -> list[Tensor]:
    if not pivot:
        raise Unsupported("eager has no LU without pivoting on the CPU")
    r, (rows, columns) = Routine(b), x.shape[-2:]
    steps = smaller(rows, columns)
    matrices = stacked(r, x)
    pivots, info = r.zeros([matrix_count(x), steps], torch.int32), r.zeros([matrix_count(x)], torch.int32)
    with each_matrix(r, x) as batch, r.for_(0, steps) as k:
        a, best = matrices.part(batch), r.variable(k)
        with r.for_(k + 1, rows) as i:
            best.set(where(abs(a[i, k]) > abs(a[best, k]), i, best))
        pivots[batch, k] = best + 1
        with r.for_(0, columns) as j:
            a.swap((k, j), (best, j))
        _note_failure(info, batch, a[k, k].eq(0), k)
        with r.if_(a[k, k].ne(0)), r.for_(k + 1, rows) as i:
            a[i, k] = factor = a[i, k] / a[k, k]
            with r.for_(k + 1, columns) as j:
                a[i, j] -= factor * a[k, j]
    if check_errors:
        _check_info(b, None, info.tensor, "linalg.lu_factor")
    shapes = x.shape, [*x.shape[:-2], steps], x.shape[:-2]
    return [
        b.reshape(part.tensor, shape) for part, shape in zip((matrices, pivots, info), shapes, strict=True)
    ]


def _permutation(b: Builder, lu: Tensor, pivots: Tensor) -> Tensor:
    r, rows = Routine(b), lu.shape[-2]
    swaps = b.reshape(pivots, [matrix_count(lu), pivots.shape[-1]])
    order = r.array(b.tabulate([matrix_count(lu), rows], torch.int64, lambda index: b.scalar(index[1])))
    with r.kernel(matrix_count(lu)) as batch, r.for_(0, pivots.shape[-1]) as k:
        pivot, limit = b.load(swaps, [batch, k]).to(torch.int64), b.scalar(rows)
        valid = (pivot >= 1) & (pivot <= limit)
        check(valid, "pivot {0} is out of range for {1} rows", pivot, limit)
        order.part(batch).swap(k.minimum(limit - 1), where(valid, pivot - 1, 0))
    placed = b.reshape(order.tensor, lu.shape[:-1])
    return b.tabulate(
        [*lu.shape[:-1], rows], lu.dtype, lambda i: b.load(placed, [*i[:-2], i[-1]]).eq(b.scalar(i[-2]))
    )


def _unpack_lu(
    b: Builder, out: Value, lu: Tensor, pivots: Tensor, data: bool, permutation: bool
) -> list[Tensor]:
    *batch, rows, columns = lu.shape
    steps, absent = smaller(rows, columns), b.empty([0], lu.dtype)

    def lower(index: Index) -> Scalar:
        row, column = map(b.scalar, index[-2:])
        return where(row > column, b.load(lu, index), row.eq(column).to(lu.dtype))

    def upper(index: Index) -> Scalar:
        return where(b.scalar(index[-2]) <= b.scalar(index[-1]), b.load(lu, index), 0)

    return [
        _permutation(b, lu, pivots) if permutation else absent,
        b.tabulate([*batch, rows, steps], lu.dtype, lower) if data else absent,
        b.tabulate([*batch, steps, columns], lu.dtype, upper) if data else absent,
    ]


def _cholesky(b: Builder, out: Value, x: Tensor, upper: bool, check_errors: bool) -> list[Tensor]:
    r, size = Routine(b), x.shape[-1]
    matrices, info = stacked(r, x), r.zeros([matrix_count(x)], torch.int32)

    def at(row: Scalar, column: Scalar) -> tuple[Scalar, Scalar]:
        return (column, row) if upper else (row, column)

    with each_matrix(r, x) as batch, r.for_(0, size) as i, r.for_(0, i + 1) as j:
        a = matrices.part(batch)
        rest = a[at(i, j)] - r.sum(0, j, lambda k: a[at(i, k)] * a[at(j, k)])
        _note_failure(info, batch, i.eq(j) & ~(rest > 0), i)
        diagonal, a[at(j, i)] = a[j, j], 0
        a[at(i, j)] = where(i.eq(j), sqrt(rest), rest / diagonal)
    if check_errors:
        _check_info(b, None, info.tensor, "linalg.cholesky")
    return [b.reshape(matrices.tensor, x.shape), b.reshape(info.tensor, x.shape[:-2])]


def _solve_triangular(
    b: Builder, out: Value, matrix: Tensor, given: Tensor, upper: bool, left: bool, unitriangular: bool
) -> Tensor:
    def batched(x: Tensor) -> Array:
        shape = [*out.shape[:-2], *x.shape[-2:]]
        return stacked(r, b.tabulate(shape, x.dtype, lambda index: b.broadcast(x, index, x.dtype)))

    def at(row: Scalar, column: Scalar) -> tuple[Scalar, Scalar]:
        """X @ A = B is the same problem, transposed."""
        return (row, column) if left else (column, row)

    r, size, backwards = Routine(b), matrix.shape[-1], upper == left
    matrices, solutions, width = batched(matrix), batched(given), out.shape[-1 if left else -2]
    with each_matrix(r, out) as batch, r.for_(0, size, backwards=backwards) as i:
        a, x = matrices.part(batch), solutions.part(batch)
        with r.for_(*((i + 1, size) if backwards else (0, i))) as k, r.for_(0, width) as j:
            x[at(i, j)] -= a[at(i, k)] * x[at(k, j)]
        if not unitriangular:
            with r.for_(0, width) as j:
                x[at(i, j)] /= a[i, i]
    return b.reshape(solutions.tensor, out.shape)


def _reflect(r: Routine, vectors: Array, k: Scalar, scale: Scalar, rows: Size, x: Array, j: Scalar) -> None:
    """Apply reflector `k`, whose vector is 1 and then what lies below the diagonal, to column `j`."""
    along = (x[k, j] + r.sum(k + 1, rows, lambda i: vectors[i, k] * x[i, j])) * scale
    x[k, j] -= along
    with r.for_(k + 1, rows) as i:
        x[i, j] -= along * vectors[i, k]


def householder(b: Builder, out: Value, x: Tensor) -> list[Tensor]:
    r, (rows, columns) = Routine(b), x.shape[-2:]
    steps = smaller(rows, columns)
    matrices, scales = stacked(r, x), r.zeros([matrix_count(x), steps], torch.float64)
    with each_matrix(r, x) as batch, r.for_(0, steps) as k:
        a = matrices.part(batch)
        head, below = a[k, k], r.sum(k + 1, rows, lambda i: a[i, k] * a[i, k])
        with r.if_(below.ne(0)):
            a[k, k] = length = -sqrt(head * head + below).with_sign_of(head)
            scales[batch, k] = scale = (length - head) / length
            with r.for_(k + 1, rows) as i:
                a[i, k] /= head - length
            with r.for_(k + 1, columns) as j:
                _reflect(r, a, k, scale, rows, a, j)
    return [b.reshape(matrices.tensor, x.shape), b.reshape(scales.tensor, [*x.shape[:-2], steps])]


def times_q(
    b: Builder, out: Value, vectors: Tensor, scales: Tensor, x: Tensor, left: bool, transpose: bool
) -> Tensor:
    assert left, "its decomposition transposes the problem"
    r, (rows, columns), steps = Routine(b), x.shape[-2:], scales.shape[-1]
    reflectors, products = stacked(r, vectors), stacked(r, x)
    scales = b.reshape(b.cast(scales, torch.float64), [matrix_count(x), steps])
    with (
        each_matrix(r, x) as batch,
        r.for_(0, steps, backwards=not transpose) as k,
        r.for_(0, columns) as j,
    ):
        _reflect(r, reflectors.part(batch), k, b.load(scales, [batch, k]), rows, products.part(batch), j)
    return b.reshape(products.tensor, x.shape)


def _q(b: Builder, out: Value, vectors: Tensor, scales: Tensor) -> Tensor:
    return times_q(b, out, vectors, scales, identity(b, out), left=True, transpose=False)


RULES: dict[Any, Callable[..., Any]] = {
    aten._linalg_check_errors: _check_info,
    aten.linalg_lu_factor_ex: _lu,
    aten.lu_unpack: _unpack_lu,
    aten.linalg_cholesky_ex: _cholesky,
    aten.linalg_solve_triangular: _solve_triangular,
    aten.geqrf: householder,
    aten.ormqr: times_q,
    aten.linalg_householder_product: _q,
}

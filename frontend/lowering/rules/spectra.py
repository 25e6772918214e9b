"""The singular value and symmetric eigenvalue decompositions, by Jacobi's method, and the matrix exponential.

All work in float64. The sign of a vector is arbitrary, and need not be the one that LAPACK gives eager.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.math import sqrt
from torchkiln.frontend.lowering.builder.routine import Array, Routine, Variable
from torchkiln.frontend.lowering.builder.scalars import Scalar, check, where
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor
from torchkiln.frontend.lowering.rules.factories import identity
from torchkiln.frontend.lowering.rules.factorisations import (
    each_matrix,
    householder,
    matrix_count,
    stacked,
    times_q,
)
from torchkiln.frontend.lowering.rules.ranks import sort
from torchkiln.frontend.lowering.steps.graph import Size, Value
from torchkiln.frontend.lowering.steps.sizes import smaller

aten = torch.ops.aten

_MAX_SWEEPS = 60
_NEGLIGIBLE = 1e-15
_TAYLOR_TERMS = 18
_SMALLEST_NORM = 1e-150  # whose square is still a normal number


@contextmanager
def _sweeps(r: Routine, size: Size) -> Iterator[tuple[Scalar, Scalar, Variable]]:
    """Jacobi sweeps: every pair p < q, repeated until a sweep changes nothing."""
    changed, sweeps = r.variable(True, torch.bool), r.variable(0)
    with r.while_(lambda: changed & (sweeps < _MAX_SWEEPS)):
        changed.set(False)
        sweeps.set(sweeps + 1)
        with r.for_(0, size) as p, r.for_(p + 1, size) as q:
            yield p, q, changed


def _rotation(pp: Scalar, qq: Scalar, pq: Scalar) -> Callable[[Scalar, Scalar], tuple[Scalar, Scalar]]:
    """The Jacobi rotation that makes a symmetric 2 x 2 matrix diagonal."""
    cotangent = (qq - pp) / (pq * 2)  # of twice the angle
    tangent = (1 / (abs(cotangent) + sqrt(cotangent * cotangent + 1))).with_sign_of(cotangent)
    cosine = 1 / sqrt(tangent * tangent + 1)
    sine = tangent * cosine
    return lambda x, y: (x * cosine - y * sine, x * sine + y * cosine)


def _orthogonalise(r: Routine, x: Tensor, *companions: Array) -> Tensor:
    """Rotate the columns until they are orthogonal, and the rows of each companion with them."""
    b, (*batch_shape, rows, columns) = r.b, x.shape
    transposes = stacked(r, _transposed(b, x))
    with each_matrix(r, x) as batch, _sweeps(r, columns) as (p, q, changed):
        a = transposes.part(batch)

        def inner(first: Scalar, second: Scalar) -> Scalar:
            return r.sum(0, rows, lambda i: a[first, i] * a[second, i])

        pp, qq, pq = inner(p, p), inner(q, q), inner(p, q)
        with r.if_(abs(pq) > sqrt(pp) * sqrt(qq) * _NEGLIGIBLE):
            changed.set(True)
            rotate = _rotation(pp, qq, pq)
            for whole in (transposes, *companions):
                part = whole.part(batch)
                with r.for_(0, part.shape[1]) as i:
                    part[p, i], part[q, i] = rotate(part[p, i], part[q, i])
    return _transposed(b, b.reshape(transposes.tensor, [*batch_shape, columns, rows]))


def _finite(b: Builder, x: Tensor) -> Tensor:
    def element(index: Index) -> Scalar:
        number = b.load(x, index).to(torch.float64)
        check((number - number).eq(0), "the matrix holds NaN or infinity")
        return number

    return b.tabulate(x.shape, torch.float64, element)


def _transposed(b: Builder, x: Tensor) -> Tensor:
    shape = [*x.shape[:-2], x.shape[-1], x.shape[-2]]
    return b.tabulate(shape, x.dtype, lambda i: b.load(x, [*i[:-2], i[-1], i[-2]]))


def _is_wide(x: Value) -> bool:
    """Whether the matrix is known to be wide. Its transpose then converges sooner."""
    return isinstance(margin := x.shape[-1] - x.shape[-2], int) and margin > 0


def _column_norms(b: Builder, x: Tensor) -> Tensor:
    def square(index: Index, row: Index) -> Scalar:
        number = b.load(x, [*index[:-1], *row, index[-1]])
        return number * number

    squares = b.reduce([*x.shape[:-2], x.shape[-1]], x.dtype, x.shape[-2:-1], square)
    return b.tabulate(squares.shape, x.dtype, lambda index: sqrt(b.load(squares, index)))


def _singular_values(b: Builder, out: Value, x: Tensor, driver: str | None) -> Tensor:
    x = _finite(b, _transposed(b, x) if _is_wide(x) else x)
    norms = _column_norms(b, _orthogonalise(Routine(b), x))
    ordered = sort(b, norms, norms, -1, descending=True)[0]
    return b.tabulate(out.shape, out.dtype, lambda index: b.load(ordered, index))


def _identities(b: Builder, batch: Sequence[Size], rows: Size, columns: Size) -> Tensor:
    return identity(b, Value((*batch, rows, columns), torch.float64))


def _in_order(b: Builder, x: Tensor, order: Tensor, count: Size) -> Tensor:
    """The first `count` of the columns that `order` lists."""
    return b.tabulate(
        [*x.shape[:-1], count], x.dtype, lambda i: b.load(x, [*i[:-1], b.load(order, [*i[:-2], i[-1]])])
    )


def _orthonormal(b: Builder, x: Tensor, norms: Tensor, count: Size) -> Tensor:
    """The directions of orthogonal columns, completed to `count`. QR fills in for any that are zero."""
    *batch, rows, columns = x.shape

    def direction(index: Index) -> Scalar:
        norm = b.load(norms, [*index[:-2], index[-1]])
        return where(norm > _SMALLEST_NORM, b.load(x, index) / norm, 0)

    packed, scales = householder(b, x, b.tabulate(x.shape, x.dtype, direction))
    q = times_q(b, x, packed, scales, _identities(b, batch, rows, count), left=True, transpose=False)
    diagonal = b.tabulate([*batch, columns], x.dtype, lambda i: b.load(packed, [*i, i[-1]]))
    signs = b.pad(diagonal, [0] * diagonal.rank, [*[0] * len(batch), count - columns], 1)
    return b.tabulate(
        q.shape, q.dtype, lambda i: where(b.load(signs, [*i[:-2], i[-1]]) < 0, -b.load(q, i), b.load(q, i))
    )


def _svd(b: Builder, out: Value, x: Tensor, full: bool, _: bool, driver: str | None) -> list[Tensor]:
    """With A V = W, where W has orthogonal columns, their norms are the values and their directions are U."""
    wide, r = _is_wide(x), Routine(b)
    x = _finite(b, _transposed(b, x) if wide else x)
    *batch, rows, columns = x.shape
    count, rotations = smaller(rows, columns), stacked(r, _identities(b, batch, columns, columns))
    scaled = _orthogonalise(r, x, rotations)
    norms = _column_norms(b, scaled)
    ordered, order = sort(b, norms, norms, -1, descending=True)
    values = b.tabulate([*batch, count], x.dtype, lambda index: b.load(ordered, index))
    left = _orthonormal(b, _in_order(b, scaled, order, count), values, rows if full else count)
    basis = _transposed(b, b.reshape(rotations.tensor, [*batch, columns, columns]))
    right = _in_order(b, basis, order, columns if full else count)
    return [right, values, _transposed(b, left)] if wide else [left, values, _transposed(b, right)]


def _symmetric(b: Builder, x: Tensor, triangle: str) -> Tensor:
    def element(index: Index) -> Scalar:
        *batch, row, column = index
        given = b.scalar(row - column if triangle.upper() == "L" else column - row) >= 0
        return where(given, b.load(x, index), b.load(x, [*batch, column, row]))

    return b.tabulate(x.shape, x.dtype, element)


def _diagonalise(r: Routine, x: Tensor, triangle: str, *companions: Array) -> list[Tensor]:
    """The sorted eigenvalues, and their places. The columns of each companion are rotated too."""
    b, size = r.b, x.shape[-1]
    matrices = stacked(r, _finite(b, _symmetric(b, x, triangle)))
    with each_matrix(r, x) as batch, _sweeps(r, size) as (p, q, changed):
        a = matrices.part(batch)
        with r.if_(abs(a[p, q]) > (abs(a[p, p]) + abs(a[q, q])) * _NEGLIGIBLE):
            changed.set(True)
            rotate = _rotation(a[p, p], a[q, q], a[p, q])
            with r.for_(0, size) as i:
                for part in (a, *(whole.part(batch) for whole in companions)):
                    part[i, p], part[i, q] = rotate(part[i, p], part[i, q])
            with r.for_(0, size) as i:
                a[p, i], a[q, i] = rotate(a[p, i], a[q, i])
    diagonalised = b.reshape(matrices.tensor, x.shape)
    values = b.tabulate(x.shape[:-1], torch.float64, lambda index: b.load(diagonalised, [*index, index[-1]]))
    return list(sort(b, values, values, -1, descending=False))


def _eigh(b: Builder, out: Value, x: Tensor, triangle: str, _: bool) -> list[Tensor]:
    r = Routine(b)
    rotations = stacked(r, _identities(b, x.shape[:-2], *x.shape[-2:]))
    values, order = _diagonalise(r, x, triangle, rotations)
    return [values, _in_order(b, b.reshape(rotations.tensor, x.shape), order, x.shape[-1])]


def _pseudo_inverse(
    b: Builder, out: Value, x: Tensor, atol: Tensor | None, rtol: Tensor | None, hermitian: bool
) -> Tensor:
    """With A V = W, where W has orthogonal columns, it is V (W / |W|^2)^T."""
    assert atol is not None and rtol is not None, "its decomposition fills in the defaults"
    wide, r = _is_wide(x), Routine(b)
    x = _finite(b, _symmetric(b, x, "L") if hermitian else _transposed(b, x) if wide else x)
    *batch, rows, columns = x.shape
    square = [*batch, columns, columns]
    rotations = stacked(r, _identities(b, batch, columns, columns))
    scaled = _orthogonalise(r, x, rotations)
    basis, norms = _transposed(b, b.reshape(rotations.tensor, square)), _column_norms(b, scaled)
    largest = b.reduce(batch, x.dtype, [columns], lambda i, k: b.load(norms, i + k), Scalar.maximum)

    def weight(index: Index) -> Scalar:
        absolute, relative = (b.broadcast(each, index[:-1], x.dtype) for each in (atol, rtol))
        norm = b.load(norms, index)
        return where(norm > absolute.maximum(relative * b.load(largest, index[:-1])), 1 / (norm * norm), 0)

    def term(index: Index, k: Index) -> Scalar:
        *at, i, j = index
        return b.load(basis, [*at, i, *k]) * b.load(weights, at + k) * b.load(scaled, [*at, j, *k])

    weights = b.tabulate(norms.shape, x.dtype, weight)
    inverse = b.reduce([*batch, columns, rows], x.dtype, [columns], term)
    return _transposed(b, inverse) if wide else inverse


def _exponential(b: Builder, out: Value, x: Tensor) -> Tensor:
    """Taylor's series of the matrix halved until it is small, then squared as many times."""
    r, size = Routine(b), x.shape[-1]
    matrices, results = stacked(r, x), r.zeros([matrix_count(x), size, size], torch.float64)
    scratch = r.scratch([size, size], torch.float64)

    def multiply(left: Array, right: Array, finish: Callable[[Scalar, Scalar], Scalar]) -> None:
        """Into `right`. `finish` takes an element of the product and of the identity."""
        with r.for_(0, size) as i, r.for_(0, size) as j:
            scratch[i, j] = r.sum(0, size, lambda k: left[i, k] * right[k, j])
        with r.for_(0, size) as i, r.for_(0, size) as j:
            right[i, j] = finish(scratch[i, j], i.eq(j).to(torch.float64))

    with each_matrix(r, x) as batch:
        a, result, norm = matrices.part(batch), results.part(batch), r.variable(1, torch.float64)
        with r.for_(0, size) as row:
            norm.set(norm.maximum(r.sum(0, size, lambda j: abs(a[row, j]))))
        halvings = where(norm < torch.inf, norm, 1).apply("math.log2").apply("math.ceil")
        shrink = (-halvings).apply("math.exp2")
        with r.for_(1, _TAYLOR_TERMS + 2, backwards=True) as n:
            multiply(a, result, lambda product, one: product * shrink / n.to(torch.float64) + one)
        with r.for_(0, halvings):
            multiply(result, result, lambda product, _: product)
    return b.reshape(results.tensor, x.shape)


RULES: dict[Any, Callable[..., Any]] = {
    aten.linalg_svdvals: _singular_values,
    aten.linalg_eigvalsh: lambda b, out, x, triangle: _diagonalise(Routine(b), x, triangle)[0],
    aten.linalg_pinv.atol_rtol_tensor: _pseudo_inverse,
    aten.linalg_matrix_exp: _exponential,
    aten._linalg_svd: _svd,
    aten._linalg_eigh: _eigh,
}

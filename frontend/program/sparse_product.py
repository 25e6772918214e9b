"""Sparse times dense, as private operations: one to trace, and one to compile."""

from typing import Any

import torch
from torch import Tensor

from torchkiln._torch.ops import OpOverload

aten = torch.ops.aten

# The matrix of `size` holds `values` at `rows` and `columns`. If it is `compressed`, `rows` has the offset at
# which each row starts. It multiplies the axis `dim` of `dense`.
_library = torch.library.Library("torchkiln", "FRAGMENT")
_library.define(
    "sparse_product(Tensor rows, Tensor columns, Tensor values, SymInt[] size, bool compressed, Tensor dense,"
    " int dim, Tensor? addend, Scalar beta, Scalar alpha) -> Tensor"
)
SPARSE_PRODUCT: OpOverload = torch.ops.torchkiln.sparse_product.default

# Export can find the shape of this for any sizes, and of PyTorch's own sparse products for fixed ones only.
_library.define("sparse_matmul(Tensor self, Tensor other) -> Tensor")
SPARSE_MATMUL: OpOverload = torch.ops.torchkiln.sparse_matmul.default
_library.impl(SPARSE_MATMUL, torch.matmul, "CompositeExplicitAutograd")


@torch.library.register_fake(SPARSE_MATMUL, lib=_library)  # type: ignore[untyped-decorator]
def _shape(left: Tensor, right: Tensor) -> Tensor:
    dense = [torch.empty(x.shape, dtype=x.dtype) for x in (left, right)]
    if left.dtype != right.dtype:
        raise RuntimeError(f"expected both factors to be {left.dtype}, but one is {right.dtype}")
    return torch.empty((dense[0] @ dense[1]).shape, dtype=left.dtype)


def _product(
    rows: Tensor,
    columns: Tensor,
    values: Tensor,
    size: list[Any],
    compressed: bool,
    dense: Tensor,
    axis: int,
    addend: Tensor | None,
    beta: Any,
    alpha: Any,
) -> Tensor:
    dense = dense.movedim(axis, 0)
    wide = torch.promote_types(dense.dtype, torch.float32) if dense.is_floating_point() else dense.dtype
    table = dense.flatten(1) if dense.dim() > 1 else dense.unsqueeze(1)
    terms = torch.embedding(table.to(wide), columns) * values.to(wide).unsqueeze(1)
    if compressed:
        sums = aten.segment_reduce(terms, "sum", offsets=rows)
    else:
        sums = terms.new_zeros(size[0], terms.shape[1]).index_add(0, rows, terms)
    product = sums.reshape(size[0], *dense.shape[1:]).movedim(0, axis)
    product = product if alpha == 1 else product * alpha
    if addend is not None and beta != 0:
        product = product + (addend if beta == 1 else addend * beta)
    return product.to(dense.dtype)  # type: ignore[no-any-return]


_library.impl(SPARSE_PRODUCT, _product, "CompositeImplicitAutograd")

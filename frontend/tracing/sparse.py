"""Sparse functions that export cannot trace: CSR and CSC constructors, and products with dynamic sizes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.program.sparse_product import SPARSE_MATMUL

aten = torch.ops.aten


def _as_coo(offsets: Any, others: Any, values: Any, size: Any, dtype: Any, *, axis: int) -> Tensor:
    """`offsets` gives the first entry of each place along `axis`."""
    offsets, others, values = map(torch.as_tensor, (offsets, others, values))
    places = torch.searchsorted(offsets.long(), torch.arange(values.shape[0]), right=True) - 1
    positions = [others.long(), places] if axis else [places, others.long()]
    return torch.sparse_coo_tensor(torch.stack(positions), values, size, dtype=dtype)


def _csr(
    _: Any, crow_indices: Any, col_indices: Any, values: Any, size: Any = None, dtype: Any = None, **__: Any
) -> Tensor:
    return _as_coo(crow_indices, col_indices, values, size, dtype, axis=0)


def _csc(
    _: Any, ccol_indices: Any, row_indices: Any, values: Any, size: Any = None, dtype: Any = None, **__: Any
) -> Tensor:
    return _as_coo(ccol_indices, row_indices, values, size, dtype, axis=1)


def _is_sparse(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout != torch.strided and not x.is_nested


def _product(original: Any, *args: Any, **kwargs: Any) -> Any:
    is_plain = len(args) == 2 and not kwargs and sum(map(_is_sparse, args)) == 1
    return SPARSE_MATMUL(*args) if is_plain else original(*args, **kwargs)


def _added_product(original: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) != 3 or "out" in kwargs or _is_sparse(args[0]) or sum(map(_is_sparse, args)) != 1:
        return original(*args, **kwargs)
    product, beta = SPARSE_MATMUL(*args[1:]) * kwargs.get("alpha", 1), kwargs.get("beta", 1)
    return product if beta == 0 else product + args[0] * beta


_PRODUCTS: tuple[Any, ...] = (
    *(torch.mm, torch.spmm, torch.sparse.mm, torch.matmul, torch.mv),
    *(Tensor.mm, Tensor.matmul, Tensor.__matmul__, Tensor.mv),
    *(aten.mm, aten._sparse_mm, aten.matmul, aten.mv),
)
_ADDED_PRODUCTS: tuple[Any, ...] = (
    *(torch.addmm, Tensor.addmm, torch.sparse.addmm, torch.addmv, Tensor.addmv),
    *(aten.addmm, aten._sparse_addmm, aten.addmv),
)

SPARSE: dict[Any, Callable[..., Any]] = dict.fromkeys(_PRODUCTS, _product)
SPARSE.update(dict.fromkeys(_ADDED_PRODUCTS, _added_product))
SPARSE[torch.sparse_csr_tensor] = _csr
SPARSE[torch.sparse_csc_tensor] = _csc

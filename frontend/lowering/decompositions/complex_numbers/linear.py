"""Operations that are linear in their complex operands: views, copies, factories, sums and products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkiln.frontend.lowering.decompositions import shapes
from torchkiln.frontend.lowering.decompositions.complex_numbers.parts import as_complex, parts_of
from torchkiln.frontend.lowering.steps.errors import Unsupported
from torchkiln.frontend.lowering.steps.graph import Step, map_leaves
from torchkiln.frontend.lowering.steps.operators import COPIES, RESHAPES, bind, unbind

aten, prims = torch.ops.aten, torch.ops.prims

# The arguments that hold elements. The others hold positions, masks or sizes.
_ELEMENTS = (
    *("self", "input", "a", "b", "inp", "other", "src", "source", "tensors", "values", "weight"),
    *("value", "fill_value", "s", "start", "end", "grad_in"),
)
_SLICES = (aten.slice, aten.slice_copy, aten.slice_scatter, aten.narrow, aten.narrow_copy)


def _operators(names: str, space: Any = aten) -> list[Any]:
    return [getattr(space, name) for name in names.split()]


def _on_each_part(step: Step, *args: Any, **kwargs: Any) -> Any:
    """Applies the operation to the real parts, and then to the imaginary ones."""
    named, dtype = bind(step.op, args, kwargs), step.results[0].dtype
    if not dtype.is_complex and named.get("dtype") is not None:
        return _in_real_type(step, named)
    if named.get("reduce") not in (None, "add", "sum", "mean") or named.get("alpha", 1) != 1:
        return NotImplemented

    def apply(place: int) -> Any:
        def part(leaf: Any) -> Any:
            found = leaf if leaf is None else parts_of(leaf)[place]
            return found.to(dtype.to_real()) if isinstance(found, Tensor) else found

        bounds = ("start", "end") if step.op.overloadpacket in _SLICES else ()
        given = named | {
            name: map_leaves(part, named[name]) for name in _ELEMENTS if name in named and name not in bounds
        }
        if "dtype" in given:
            given["dtype"] = dtype.to_real()
        positional, keywords = unbind(step.op, given)
        return step.op(*positional, **keywords)

    real, imaginary = apply(0), apply(1)
    if isinstance(real, Tensor):
        return torch.complex(real, imaginary)
    return list(map(torch.complex, real, imaginary))


def _in_real_type(step: Step, named: dict[str, Any]) -> Any:
    """An operation whose `dtype` is real casts its operands first, which drops their imaginary parts."""

    def cast(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.is_complex():
            return leaf.to(named["dtype"])
        return leaf.real if isinstance(leaf, complex) else leaf

    positional, keywords = unbind(step.op, map_leaves(cast, named))
    return step.op(*positional, **keywords)


def _copy(step: Step, x: Tensor, *_: Any, **__: Any) -> Tensor:
    dtype = step.results[0].dtype
    if x.dtype == dtype:
        return x
    if dtype.is_complex:
        return torch.complex(*(part.to(dtype.to_real()) for part in parts_of(x)))
    return x != 0 if dtype == torch.bool else x.real.to(dtype)


def _filled(number: int) -> Callable[..., Tensor]:
    return lambda step, *args, **kwargs: _full(step, number, *args, **kwargs)


def _full(step: Step, number: int, *args: Any, **kwargs: Any) -> Tensor:
    named = bind(step.op, args, kwargs)
    shape = named["size"] if "size" in named else named["self"].shape
    return torch.full(shape, number, dtype=step.results[0].dtype)


def _real_factory(step: Step, *args: Any, **kwargs: Any) -> Any:
    dtype = step.results[0].dtype
    return step.op(*args, **kwargs | {"dtype": dtype.to_real()}).to(dtype)


def _random(step: Step, *args: Any, **kwargs: Any) -> Any:
    """A complex normal variable has a variance of a half in each part."""
    named, dtype = bind(step.op, args, kwargs), step.results[0].dtype
    if named.get("generator") is not None:
        raise Unsupported("it draws from a generator of its own")
    shape = named["size"] if "size" in named else named["self"].shape
    is_normal = step.op.overloadpacket in (aten.randn, aten.randn_like)
    draw, scale = (torch.randn, 0.5**0.5) if is_normal else (torch.rand, 1.0)
    if not dtype.is_complex:
        return draw(shape, dtype=dtype)
    return torch.view_as_complex(draw([*shape, 2], dtype=dtype.to_real()) * scale)


def _product(multiply: Callable[[Tensor, Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
    a, b, c, d = *parts_of(x), *parts_of(y)
    return torch.complex(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _add_product(addend: Tensor, left: Tensor, right: Tensor, beta: Any, alpha: Any) -> Tensor:
    product = left @ right if alpha == 1 else (left @ right) * alpha
    return product if beta == 0 else product + (addend if beta == 1 else addend * beta)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    result = _product(lambda u, v: aten.convolution(u, v, None, *options), x, weight)
    return result if bias is None else result + bias.reshape(-1, *[1] * (weight.dim() - 2))


def _index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    """On pairs, so that a mask gives one size for both parts."""
    return torch.view_as_complex(aten.index(torch.view_as_real(x), indices))


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return _index(x.reshape(-1), [mask.reshape(-1)])


def _reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    if x.dim() == 0:
        return torch.atleast_1d(x).view(dtype).squeeze(0)  # type: ignore[no-any-return]
    numbers = (torch.view_as_real(x).flatten(-2) if x.is_complex() else x).view(dtype.to_real())
    return torch.view_as_complex(numbers.unflatten(-1, (-1, 2))) if dtype.is_complex else numbers


def _strided(memory: Tensor, sizes: list[Any], strides: list[Any], start: Any) -> Tensor:
    """Capture has made `memory` flat."""
    positions = torch.full((), start, dtype=torch.int64)
    for size, stride in zip(sizes, strides, strict=True):
        positions = positions.unsqueeze(-1) + torch.arange(size) * stride
    return memory.index_select(0, positions.flatten()).reshape(sizes)


def _on_pairs(step: Step, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A reshape that keeps the parts together, so that stored pairs need no copy."""
    return torch.view_as_complex(torch.view_as_real(x).reshape(*step.op(x.real, *args, **kwargs).shape, 2))


def _permute(x: Tensor, axes: list[int]) -> Tensor:
    return torch.view_as_complex(torch.view_as_real(x).permute(*(axis % x.dim() for axis in axes), -1))


def _slice(x: Tensor, axis: int, *bounds: Any) -> Tensor:
    return torch.view_as_complex(aten.slice(torch.view_as_real(x), axis % x.dim(), *bounds))


def _like_other(reshape: Callable[[Tensor, Any], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda x, other: reshape(x, other.shape)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(
        (aten.matmul, aten.mm.default, aten.bmm.default, aten.mv, aten.dot),
        lambda x, y: _product(torch.matmul, x, y),
    ),
    aten.vdot: lambda x, y: x.conj_physical() @ y,
    aten.linear: lambda x, weight, bias: x @ weight.t() if bias is None else x @ weight.t() + bias,
    **dict.fromkeys((aten.addmm.default, aten.baddbmm.default, aten.addmv.default), _add_product),
    aten.addbmm.default: lambda addend, x, y, **scales: _add_product(
        addend, x.transpose(0, 1).flatten(1), y.flatten(0, 1), **scales
    ),
    aten.convolution: _convolution,
    **dict.fromkeys((aten.index.Tensor, aten._unsafe_index), _index),
    aten.index_add.default: lambda x, axis, positions, source, alpha: (
        NotImplemented if alpha == 1 else x.index_add(axis, positions, source * alpha)
    ),
    aten.masked_select: _masked_select,
    aten.permute: _permute,
    aten.slice.Tensor: _slice,
    **{op: shapes.DECOMPOSITIONS[op] for op in (aten.transpose.int, aten.t)},
    aten.view.dtype: _reinterpret,
    prims.as_strided: _strided,
    **dict.fromkeys((aten.view_as, aten.reshape_as), _like_other(torch.reshape)),
    aten.expand_as: _like_other(torch.broadcast_to),
    aten.copy.default: lambda x, source, _: as_complex(source, x.dtype).expand(x.shape),
    aten.view_as_real_copy: torch.view_as_real,
    aten.view_as_complex_copy: torch.view_as_complex,
}

_PART_BY_PART = (
    *_SLICES,
    *_operators("permute_copy transpose_copy t_copy expand expand_copy broadcast_to"),
    *_operators("select select_copy select_scatter split split_copy split_with_sizes split_with_sizes_copy"),
    *_operators("unsafe_split unsafe_split_with_sizes unbind unbind_copy cat stack flip roll repeat"),
    *_operators("diagonal diagonal_copy diagonal_scatter diag_embed tril triu unfold unfold_copy"),
    *_operators("constant_pad_nd _pad_circular reflection_pad1d reflection_pad2d reflection_pad3d"),
    *_operators("replication_pad1d replication_pad2d replication_pad3d unfold_backward im2col col2im"),
    *_operators("index_select gather take embedding index_put index_add index_copy index_fill put"),
    *_operators("scatter scatter_add scatter_reduce masked_fill masked_scatter _unsafe_index_put"),
    *_operators("sum mean cumsum trace full full_like new_full scalar_tensor fill linspace"),
    *(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar),
    *_operators("transpose broadcast_in_dim cat rev where sum fill", prims),
)
_ZEROS = _operators("zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided empty_permuted")

# Each of these takes the step, and then its arguments.
FAMILIES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, _on_pairs),
    **dict.fromkeys(_PART_BY_PART, _on_each_part),
    **dict.fromkeys((op for op in COPIES if op is not aten.conj), _copy),
    **dict.fromkeys((*_ZEROS, aten.new_empty_strided), _filled(0)),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), _filled(1)),
    **dict.fromkeys((aten.rand, aten.rand_like, aten.randn, aten.randn_like), _random),
    aten.eye: _real_factory,
}

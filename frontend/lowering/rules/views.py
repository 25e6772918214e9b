"""Operations that move elements without computing."""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.scalars import INTEGER_OF_WIDTH, Scalar, check, where
from torchkiln.frontend.lowering.builder.sizes import require
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor, replaced
from torchkiln.frontend.lowering.steps.errors import Unsupported
from torchkiln.frontend.lowering.steps.graph import Size, Value
from torchkiln.frontend.lowering.steps.operators import COPIES, RESHAPES, without_braces
from torchkiln.frontend.lowering.steps.sizes import larger, slice_start

aten, prims = torch.ops.aten, torch.ops.prims


def _expand(b: Builder, out: Value, x: Tensor, *_: Any, **__: Any) -> Tensor:
    return x if x.shape == out.shape else b.expand(x, out.shape, out.dtype)


def _broadcast_in_dim(b: Builder, out: Value, x: Tensor, _: Any, axes: list[int]) -> Tensor:
    return b.tabulate(
        out.shape, x.dtype, lambda index: b.broadcast(x, [index[axis] for axis in axes], x.dtype)
    )


def _permute(b: Builder, out: Value, x: Tensor, axes: list[int]) -> Tensor:
    axes = [axis % x.rank for axis in axes]
    if axes == sorted(axes):
        return x
    return b.tabulate(
        out.shape, x.dtype, lambda index: b.load(x, [index[axes.index(n)] for n in range(x.rank)])
    )


def _slice(b: Builder, out: Value, x: Tensor, axis: int, start: Size | None, _: Any, step: Size) -> Tensor:
    if out.shape == x.shape:
        return x
    if out.empty:
        return b.empty(out.shape, out.dtype)
    if (
        isinstance(start, int)
        and start < 0
        and isinstance(out.shape[axis], int)
        and not isinstance(x.shape[axis], int)
    ):
        require(b, -start - 1, x.shape[axis], f"index {start} is out of range for size {{1}}")
    start = slice_start(start, x.shape[axis])
    require(b, start + (out.shape[axis] - 1) * step, x.shape[axis], "a slice reaches index {0} of size {1}")
    return b.slice(x, replaced([0] * x.rank, axis, start), out.shape, replaced([1] * x.rank, axis, step))


def _slice_scatter(
    b: Builder, out: Value, x: Tensor, source: Tensor, axis: int, start: Size | None, _: Any, step: Size
) -> Tensor:
    if source.empty:
        return x
    if source.shape == x.shape:
        return source
    first, count = slice_start(start, x.shape[axis]), source.shape[axis]
    require(b, first + (count - 1) * step, x.shape[axis], "a slice reaches index {0} of size {1}")
    if step == 1:
        return b.insert(x, replaced([0] * x.rank, axis, first), source.shape, b.cast(source, x.dtype))
    source = b.never_empty(source, axis)

    def element(index: Index) -> Scalar:
        offset, stride = b.scalar(index[axis] - first), b.scalar(step)
        place = offset / stride
        inside = (offset >= 0) & (place < b.scalar(count)) & (offset % stride).eq(0)
        new = b.load(source, replaced(index, axis, where(inside, place, 0)))
        return where(inside, new.to(x.dtype), b.load(x, index))

    return b.tabulate(out.shape, x.dtype, element)


def _concatenate(b: Builder, out: Value, tensors: list[Tensor], axis: int) -> Tensor:
    if out.empty:
        return b.empty(out.shape, out.dtype)
    axis %= out.rank
    filled = [b.cast(x, out.dtype) for x in tensors if not x.empty]
    parts = [b.retype(x, tuple(replaced(out.shape, axis, x.shape[axis]))) for x in filled]
    return parts[0] if len(parts) == 1 else b.concatenate(parts, axis, out.shape)


def _flip(b: Builder, out: Value, x: Tensor, axes: list[int]) -> Tensor:
    flipped = {axis % max(x.rank, 1) for axis in axes}

    def element(index: Index) -> Scalar:
        return b.load(x, [x.shape[axis] - 1 - i if axis in flipped else i for axis, i in enumerate(index)])

    return b.tabulate(out.shape, x.dtype, element)


def _repeat(b: Builder, out: Value, x: Tensor, counts: list[Size]) -> Tensor:
    x = b.reshape(x, [1] * (len(counts) - x.rank) + list(x.shape))
    pairs = list(itertools.chain(*zip(counts, x.shape, strict=True)))
    return b.reshape(b.tabulate(pairs, x.dtype, lambda index: b.load(x, index[1::2])), out.shape)


def _diagonal(b: Builder, out: Value, x: Tensor, offset: int, first: int, second: int) -> Tensor:
    def element(index: Index) -> Scalar:
        *others, along = index
        placed = {first % x.rank: along + max(-offset, 0), second % x.rank: along + max(offset, 0)}
        return b.load(x, [placed[axis] if axis in placed else others.pop(0) for axis in range(x.rank)])

    return b.tabulate(out.shape, x.dtype, element)


def _unfold(b: Builder, out: Value, x: Tensor, axis: int, _: int, step: int) -> Tensor:
    if x.rank == 0:
        return _expand(b, out, x)
    axis %= x.rank
    return b.tabulate(out.shape, x.dtype, lambda i: b.load(x, replaced(i[:-1], axis, i[axis] * step + i[-1])))


def _strided(b: Builder, out: Value, memory: Tensor, _: Any, strides: list[Size], start: Size) -> Tensor:
    """`as_strided` on `memory`, which capture has made flat."""
    if out.empty:
        return b.empty(out.shape, out.dtype)
    last = start + sum((size - 1) * stride for size, stride in zip(out.shape, strides, strict=True))
    if any(isinstance(margin, int) and margin < 0 for margin in (start, memory.shape[0] - 1 - last)):
        raise Unsupported("it reads memory outside its tensor")
    require(b, -1, start, "a strided view starts at index {1}")
    require(b, last, memory.shape[0], "a strided view reaches index {0} of size {1}")
    return b.tabulate(
        out.shape, out.dtype, lambda index: b.load(memory, [start + sum(map(operator.mul, index, strides))])
    )


def _unknown_memory(b: Builder, out: Value, *_: Any) -> Tensor:
    raise Unsupported("how its operand lies in memory is not known")


def _amounts(x: Tensor, pairs: Sequence[Size]) -> tuple[list[Size], list[Size]]:
    """The padding before and after each axis. PyTorch lists it in pairs, from the last axis back."""
    rest = [0] * (x.rank - len(pairs) // 2)
    return rest + list(pairs[-2::-2]), rest + list(pairs[::-2])


def _constant_pad(b: Builder, out: Value, x: Tensor, pairs: list[Size], number: Any) -> Tensor:
    if out.empty:
        return b.empty(out.shape, out.dtype)
    before, after = _amounts(x, pairs)
    padded = b.pad(x, [larger(size, 0) for size in before], [larger(size, 0) for size in after], number)
    if all(larger(size, 0) == size for size in pairs):
        return padded
    return b.slice(padded, [larger(-size, 0) for size in before], out.shape, [1] * x.rank)


def _edge_pad(fold: Callable[[Scalar, Scalar], Scalar]) -> Callable[..., Tensor]:
    """A padding rule. `fold(position, last)` maps a position outside an axis into it."""

    def rule(b: Builder, out: Value, x: Tensor, pairs: list[Size]) -> Tensor:
        before, after = _amounts(x, pairs)

        def source(axis: int, position: Any) -> Any:
            if before[axis] == after[axis] == 0:
                return position
            last = b.scalar(x.shape[axis] - 1)
            return fold(b.scalar(position - before[axis]), last).minimum(last).maximum(0)

        def columns(width: Size, column: Callable[[Any], Any]) -> Tensor:
            def element(index: Index) -> Scalar:
                return b.load(x, [*(source(*each) for each in enumerate(index[:-1])), column(index[-1])])

            return b.tabulate([*out.shape[:-1], width], x.dtype, element)

        left, length, right = before[-1], x.shape[-1], after[-1]
        if not all(isinstance(amount, int) and amount > 0 for amount in (left, right)):
            return columns(out.shape[-1], lambda position: source(-1, position))
        # The middle of a row is a plain copy.
        parts = [
            columns(left, lambda position: source(-1, position)),
            columns(length, lambda position: position),
            columns(right, lambda position: source(-1, position + left + length)),
        ]
        return b.concatenate(parts, x.rank - 1, out.shape)

    return rule


def _reinterpret(b: Builder, out: Value, x: Tensor, _: Any) -> Tensor:
    """`view(dtype)`. Between widths, the last axis changes size, with the low bytes first."""
    old, new = x.dtype.itemsize, out.dtype.itemsize

    def bits(index: Index) -> Scalar:
        number = b.load(x, index)
        whole = number.bits_as(INTEGER_OF_WIDTH[old]) if number.is_float else number
        return whole.to(torch.int64) & ((1 << 8 * old) - 1)

    def from_bits(whole: Scalar) -> Scalar:
        narrow = whole.to(INTEGER_OF_WIDTH[new])
        return narrow.bits_as(out.dtype) if out.dtype.is_floating_point else narrow

    def joined(index: Index) -> Scalar:
        places = [[*index[:-1], index[-1] * (new // old) + n] for n in range(new // old)]
        parts = [bits(place).apply("arith.shli", 8 * old * n) for n, place in enumerate(places)]
        return from_bits(functools.reduce(operator.or_, parts))

    def split(index: Index) -> Scalar:
        return from_bits(bits(index[:-1]).apply("arith.shrui", b.scalar(index[-1] * 8 * new)))

    if new > old:
        return b.tabulate(out.shape, out.dtype, joined)
    return b.reshape(b.tabulate([*x.shape, old // new], out.dtype, split), out.shape)


def _assert_sizes(b: Builder, out: None, condition: Any, message: str) -> tuple[()]:
    if condition is not True:
        sides = [side for side in getattr(condition, "args", ()) if getattr(side, "is_integer", False)]
        shown = " ({0} against {1})" if len(sides) == 2 else ""
        text = without_braces(f"the model needs {condition}")
        check(b.scalar(condition, torch.bool), text + shown, *map(b.scalar, sides[:2]))
    return ()


def _assert_tensor(b: Builder, out: None, x: Tensor, message: str = "an assertion failed") -> tuple[()]:
    def element(_: Index) -> Scalar:
        holds = b.load(x, [0] * x.rank).to(torch.bool)
        check(holds, without_braces(message))
        return holds

    b.tabulate((), torch.bool, element)
    return ()


_reflect = _edge_pad(lambda position, last: last - abs(last - abs(position)))
_replicate = _edge_pad(lambda position, _: position)

RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(RESHAPES, lambda b, out, x, *_: b.reshape(x, out.shape)),
    **dict.fromkeys(COPIES, lambda b, out, x, *_, **__: x),
    **dict.fromkeys((aten.expand, aten.expand_as, aten.expand_copy, aten.broadcast_to), _expand),
    **dict.fromkeys((aten.permute, aten.permute_copy, prims.transpose), _permute),
    **dict.fromkeys((aten.slice.Tensor, aten.slice_copy.Tensor), _slice),
    **dict.fromkeys((aten.cat.default, prims.cat), _concatenate),
    **dict.fromkeys((aten.flip, prims.rev), _flip),
    **dict.fromkeys((aten.diagonal.default, aten.diagonal_copy), _diagonal),
    **dict.fromkeys((aten.unfold, aten.unfold_copy), _unfold),
    **dict.fromkeys((aten.reflection_pad1d, aten.reflection_pad2d, aten.reflection_pad3d), _reflect),
    **dict.fromkeys((aten.replication_pad1d, aten.replication_pad2d, aten.replication_pad3d), _replicate),
    aten.copy.default: lambda b, out, _, source, *__: _expand(b, out, source),
    prims.broadcast_in_dim: _broadcast_in_dim,
    **dict.fromkeys((aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter), _unknown_memory),
    prims.as_strided: _strided,
    aten.slice_scatter: _slice_scatter,
    aten.repeat: _repeat,
    aten.constant_pad_nd: _constant_pad,
    aten.view.dtype: _reinterpret,
    aten._assert_scalar: _assert_sizes,
    aten._assert_async: _assert_tensor,
}

"""For each primitive operation, the axes of an operand along which it mixes or moves elements.

An axis that an operation removes or resizes needs no mention: `independence` sees that in the shapes. An
operation that is not here is assumed to mix every axis, which prevents batching but is safe.
"""

import re
from collections.abc import Callable, Container
from typing import Any

import torch

from torchkiln._torch.ops import OpOverload, op_name
from torchkiln.frontend.lowering.steps.dtypes import is_mask
from torchkiln.frontend.lowering.steps.graph import Step, leaves

# Given a step's arguments, the name of one that is a tensor, and its rank.
_Mixing = Callable[[dict[str, Any], str, int], Container[int]]


def mixed_axes(step: Step, argument: str, rank: int) -> Container[int]:
    return _mixing(step.op)(step.args, argument, rank)


def _none(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return ()


def _all(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return range(rank)


def _all_but_first(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return range(1, rank)


def _named(*names: str) -> _Mixing:
    """The axes that these arguments name."""
    return lambda args, argument, rank: {axis % rank for axis in leaves([args[name] for name in names])}


def _only_in(name: str, mixing: _Mixing = _none) -> _Mixing:
    """`mixing` for the argument `name`. Any other is a table, which every result element may read."""
    return lambda args, argument, rank: (mixing if argument == name else _all)(args, argument, rank)


def _convolved(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return range(1 if rank == args["weight"].rank else 0, rank)


def _padded(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return {rank - 1 - place // 2 for place, amount in enumerate(args["pad"]) if amount != 0}


def _selected(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return () if argument == "index" else {args["dim"] % rank}


def _gathered(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    """The indexed axis, and any on which the index is shorter than the source."""
    source, positions = args["self"].shape, args["index"].shape
    unpaired = {axis for axis, size in enumerate(source) if size != positions[axis]}
    return unpaired - {args["dim"] % rank} if argument == "index" else unpaired | {args["dim"] % rank}


def _scattered(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    shapes = [args[name].shape for name in ("self", "index", "src") if hasattr(args.get(name), "shape")]
    unpaired = {axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1}
    return unpaired | {args["dim"] % rank}


def _indexed(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    if any(map(is_mask, args["indices"])):
        return range(rank)
    return [axis for axis, index in enumerate(args["indices"]) if index] if argument == "self" else ()


def _put(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return range(rank) if argument == "indices" else _indexed(args, argument, rank)


def _recurred(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return set(range(rank)) - {{"projected": 1, "state": 0}.get(argument)}


_BY_NAME: dict[str, _Mixing] = {
    name: mixing
    for names, mixing in (
        ("sum prod amax amin max min argmax argmin any all matmul mm bmm mv", _none),
        ("permute permute_copy transpose expand expand_as expand_copy broadcast_to broadcast_in_dim", _none),
        ("repeat copy fill zero zeros_like ones_like full_like empty_like", _none),
        ("masked_fill where floor_divide __lshift__ __rshift__", _none),
        ("slice slice_copy slice_scatter cat sort cumsum cumprod logcumsumexp cummax cummin", _named("dim")),
        ("flip rev", _named("dims")),
        ("unfold unfold_copy", _named("dimension")),
        ("diagonal diagonal_copy", _named("dim1", "dim2")),
        ("tril triu", lambda args, argument, rank: (rank - 2, rank - 1)),
        ("reflection_pad1d reflection_pad2d reflection_pad3d", _all_but_first),
        ("replication_pad1d replication_pad2d replication_pad3d", _all_but_first),
        ("grid_sampler grid_sampler_2d grid_sampler_3d upsample_nearest_channels_last", _all_but_first),
        ("constant_pad_nd", _padded),
        ("convolution", _only_in("input", _convolved)),
        ("recur", _recurred),
        ("embedding", _only_in("indices")),
        ("searchsorted bucketize", _only_in("self")),
        ("index_select", _selected),
        ("gather", _gathered),
        ("scatter scatter_add scatter_reduce", _scattered),
        ("index _unsafe_index", _indexed),
        ("index_put _unsafe_index_put", _put),
    )
    for name in names.split()
}
_POOLING_OR_RESIZING = re.compile(r"\w*(max|avg)_pool[123]d(_with_indices)?|_?upsample_\w+[123]d(_aa)?")


def _mixing(op: OpOverload) -> _Mixing:
    name = op_name(op)
    if name in _BY_NAME:
        return _BY_NAME[name]
    if _POOLING_OR_RESIZING.fullmatch(name):
        return _all_but_first
    return _none if _is_elementwise(name) else _all


def _is_elementwise(name: str) -> bool:
    """Whether any overload of the ATen operator is tagged pointwise. The prims often lack the tag."""
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, one).tags for one in packet)

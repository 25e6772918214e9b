"""For each primitive operation, the axes of an operand along which it mixes or moves elements.

An axis that an operation removes or resizes needs no mention: `independence` sees that in the shapes. An
operation that is not here is taken to cross every axis, so a new one costs batching and never an answer.
"""

from collections.abc import Callable, Container
from typing import Any

import torch

from torchkiln._torch.ops import OpOverload, op_name
from torchkiln.frontend.lowering.rules import find, pointwise, pooling, resizing
from torchkiln.frontend.lowering.steps import Step, leaves

# Given a step's arguments, the name of one that is a tensor, and its rank.
_Crossing = Callable[[dict[str, Any], str, int], Container[int]]


def crossed_axes(step: Step, argument: str, rank: int) -> Container[int]:
    return _crossing(step.op)(step.args, argument, rank)


def _none(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return ()


def _all(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return range(rank)


def _all_but_first(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return range(1, rank)


def _named(*names: str) -> _Crossing:
    """The axes that these arguments name."""
    return lambda args, argument, rank: {axis % rank for axis in leaves([args[name] for name in names])}


def _only_in(name: str, crossing: _Crossing = _none) -> _Crossing:
    """Any other argument is a table, which every element of the result may read."""
    return lambda args, argument, rank: (crossing if argument == name else _all)(args, argument, rank)


def _convolved(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return range(1 if rank == args["weight"].rank else 0, rank)


def _padded(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return {rank - 1 - place // 2 for place, amount in enumerate(args["pad"]) if amount != 0}


def _selected(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return () if argument == "index" else {args["dim"] % rank}


def _gathered(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    """Positions may be fewer than what they are taken from, and then pair with it by their place."""
    source, positions = args["self"].shape, args["index"].shape
    unpaired = {axis for axis, size in enumerate(source) if size != positions[axis]}
    return unpaired - {args["dim"] % rank} if argument == "index" else unpaired | {args["dim"] % rank}


def _scattered(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    shapes = [args[name].shape for name in ("self", "index", "src") if hasattr(args.get(name), "shape")]
    unpaired = {axis for axis, sizes in enumerate(zip(*shapes, strict=False)) if len(set(sizes)) > 1}
    return unpaired | {args["dim"] % rank}


def _indexed(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    if any(index and index.dtype in (torch.bool, torch.uint8) for index in args["indices"]):
        return range(rank)
    return [axis for axis, index in enumerate(args["indices"]) if index] if argument == "self" else ()


def _put(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return range(rank) if argument == "indices" else _indexed(args, argument, rank)


def _recurred(args: dict[str, Any], argument: str, rank: int) -> Container[int]:
    return set(range(rank)) - {{"projected": 1, "state": 0}.get(argument)}


_BY_NAME: dict[str, _Crossing] = {
    name: crossing
    for names, crossing in (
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
        ("grid_sampler grid_sampler_2d grid_sampler_3d", _all_but_first),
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


def _crossing(op: OpOverload) -> _Crossing:
    if op_name(op) in _BY_NAME:
        return _BY_NAME[op_name(op)]
    if find(pooling.RULES, op) or find(resizing.RULES, op):
        return _all_but_first
    return _none if find(pointwise.RULES, op) and _is_elementwise(op_name(op)) else _all


def _is_elementwise(name: str) -> bool:
    """PyTorch tags only some overloads, and few of the prims that are named after them."""
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.pointwise in getattr(packet, one).tags for one in packet)

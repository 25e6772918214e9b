"""`as_strided` and `resize` read a tensor's memory, which compiled values do not have.

So each use is rewritten to read a flat copy of that memory, laid out as it was when the model was captured,
and each call checks that its inputs are laid out as the examples were.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torchkiln._torch.shapes import optimization_hint, statically_known_true
from torchkiln.frontend.calling.contract import MemoryLayout
from torchkiln.frontend.program import views
from torchkiln.frontend.program.layouts import layout_sources
from torchkiln.frontend.program.program import Origin, Weight, origin_of
from torchkiln.frontend.program.views import arguments_by_name

aten, prims = torch.ops.aten, torch.ops.prims

_RESIZES = (aten.resize.default, aten.resize_as.default)
_STRIDED = (aten.as_strided.default, aten.as_strided_copy.default, aten.as_strided_scatter.default, *_RESIZES)


def resolve_strides(
    graph: fx.Graph, inputs: Sequence[fx.Node], stored: Mapping[fx.Node, Weight]
) -> tuple[list[MemoryLayout], Origin | None]:
    """Gives the layouts that the rewritten graph needs of its inputs, and one of the uses.

    A use whose memory is not known stays, and is refused when it is lowered.
    """
    readers = [node for node in graph.nodes if node.target in _STRIDED]
    layouts, owners = [], {}
    for node in readers:
        if node.target in _RESIZES and not isinstance(node.meta["val"].numel(), int):
            continue
        owner = _owner(node)
        if owner is None or not _is_dense(owner.meta["val"]):
            continue
        sources, is_absolute = (
            layout_sources([owner]),
            arguments_by_name(node).get("storage_offset") is not None,
        )
        if is_absolute and owner in stored and stored[owner].read().storage_offset():
            continue
        for position, given in enumerate(inputs):
            if given in sources:
                value = given.meta["val"]
                offset = optimization_hint(value.storage_offset()) if given is owner and is_absolute else None
                layouts.append(layout_of(position, given, origin_of(node), offset))
        owners[node] = owner
    # Only now, because a rewritten node is no longer a view.
    for node, owner in owners.items():
        _rewrite(node, owner)
    return layouts, next(map(origin_of, owners), None)


def layout_of(position: int, given: fx.Node, reader: Origin, offset: int | None = None) -> MemoryLayout:
    value = given.meta["val"]
    strides = None if _is_dense(value) else tuple(map(optimization_hint, value.stride()))
    return MemoryLayout(
        input=position, order=tuple(_order(value)), offset=offset, strides=strides, reader=str(reader)
    )


def _owner(node: fx.Node) -> fx.Node | None:
    """The tensor whose memory `node` reads."""
    owner, between = node.all_input_nodes[0], []
    if node.target in _RESIZES:  # They work on a copy.
        return owner
    try:
        while base := views.base_of(owner):
            between.append(owner)
            owner = base
    except views.UnknownAliasing:
        return None
    for view in reversed(between):  # A saved export forgets where each view starts.
        view.meta["val"] = views.fake_result(view)
    return owner if owner.meta["val"].dtype == node.meta["val"].dtype else None


def _order(value: torch.Tensor) -> list[int]:
    return sorted(range(value.dim()), key=lambda axis: -optimization_hint(value.stride()[axis]))


def _is_dense(value: torch.Tensor) -> bool:
    expected = 1
    for axis in reversed(_order(value)):
        if optimization_hint(value.shape[axis]) > 1 and optimization_hint(value.stride(axis)) != expected:
            return False
        expected *= optimization_hint(value.shape[axis])
    return statically_known_true(value.storage_offset() == optimization_hint(value.storage_offset()))


def _rewrite(node: fx.Node, owner: fx.Node) -> None:
    given, x = arguments_by_name(node), node.all_input_nodes[0]

    def add(op: Any, *args: Any, **kwargs: Any) -> Any:
        with node.graph.inserting_before(node):
            added = views.add_like(node.graph, node, op, *args, **kwargs)
        added.meta["val"] = views.fake_result(added)
        return added

    def sizes_of_x(op: Any, known: Sequence[Any]) -> list[Any]:
        return [size if isinstance(size, int) else add(op, x, axis) for axis, size in enumerate(known)]

    def start(offset: Any) -> Any:
        """Within the owner."""
        if offset is None:
            offset = x.meta["val"].storage_offset()
            offset = offset if isinstance(offset, int) else add(aten.sym_storage_offset.default, x)
        first = optimization_hint(owner.meta["val"].storage_offset())
        return offset - first if isinstance(offset, int) else add(operator.sub, offset, first)

    def read(memory: fx.Node, size: list[Any], stride: list[Any], offset: Any) -> fx.Node:
        """With one more axis, since the primitive takes no empty shape. Its rule checks the bounds."""
        first = start(offset)
        window: fx.Node = add(aten.new_empty.default, memory, [1, *size])
        window.target, window.args = prims.as_strided.default, (memory, [1, *size], [0, *stride], first)
        return window

    ordered = add(aten.permute.default, owner, _order(owner.meta["val"]))
    copy = add(aten.clone.default, ordered, memory_format=torch.contiguous_format)
    memory = add(aten.flatten.using_ints, copy)
    if node.target in _RESIZES:  # What it adds is uninitialised.
        result = node.meta["val"]
        memory = add(aten.constant_pad_nd.default, memory, [0, result.numel()])
        given = {"size": result.shape, "stride": result.stride(), "storage_offset": None}
    window = given["size"], given["stride"], given["storage_offset"]
    if node.target is aten.as_strided_scatter.default:
        places = read(add(aten.arange.default, add(aten.sym_numel.default, memory)), *window)
        memory = add(aten.index_put.default, memory, [places], given["src"])
        shape, strides = x.meta["val"].shape, x.meta["val"].stride()
        window = sizes_of_x(aten.sym_size.int, shape), sizes_of_x(aten.sym_stride.int, strides), None
    node.target, node.args, node.kwargs = aten.squeeze.dim, (read(memory, *window), 0), {}

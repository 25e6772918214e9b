"""Makes a graph functional without tracing it again, where that is plainly sound.

An in-place operation can become its out-of-place twin when nothing reads the changed memory afterwards
through another name. That covers `relu_`, `+=` and counters, which is nearly all that models do, in
milliseconds. For the rest, the caller turns to PyTorch's functionalisation, which takes seconds.
"""

import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import fx
from torch._ops import OpOverload

aten = torch.ops.aten

# Composite operations need not declare that they may return their input. These never do.
_FRESH_COMPOSITES = frozenset(
    "_convolution adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d batch_norm conv1d conv2d conv3d "  # noqa: SIM905
    "conv_transpose1d conv_transpose2d conv_transpose3d group_norm instance_norm layer_norm linear log_softmax "
    "matmul max_pool1d max_pool2d max_pool3d pad prelu relu6 rms_norm scaled_dot_product_attention softmax".split()
)
_UNDECLARED_VIEWS = frozenset(("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift"))


def arguments_by_name(node: fx.Node) -> dict[str, Any]:
    assert isinstance(node.target, OpOverload)
    declared = node.target._schema.arguments
    defaults = {
        argument.name: argument.default_value for argument in declared if argument.has_default_value()
    }
    return (
        defaults
        | dict(zip((argument.name for argument in declared), node.args, strict=False))
        | dict(node.kwargs)
    )


def updates_running_statistics(node: fx.Node) -> bool:
    """Batch and instance norm change their buffers in training mode, and their schemas do not say so."""
    if not isinstance(node.target, OpOverload) or "_norm" not in node.target._opname:
        return False
    given = arguments_by_name(node)
    return given.get("running_mean") is not None and bool(
        given.get("training") or given.get("use_input_stats")
    )


def remove_mutations(graph: fx.Graph) -> Mapping[fx.Node, fx.Node] | None:
    """Gives the last value of each changed placeholder, or None (and a spoilt graph) if it cannot be sure."""
    nodes = list(graph.nodes)
    if any(updates_running_statistics(n) and "functional" not in str(n.target) for n in nodes):
        return None
    if not any(_mutates(node) for node in nodes):
        return {}
    if any("as_strided" in str(node.target) for node in nodes):  # A twin may choose other strides.
        return None
    order = {node: index for index, node in enumerate(nodes)}
    sharing: dict[fx.Node, set[fx.Node]] = {}  # The nodes that may share memory with each node.
    holder = {node: node for node in nodes if node.op == "placeholder"}  # Current value -> its placeholder.
    for node in nodes:
        if not _mutates(node):
            group = {node}.union(*(sharing[base] for base in _possible_bases(node)))
            sharing.update(dict.fromkeys(group, group))
            continue
        target = node.args[0] if node.args else None
        if not isinstance(target, fx.Node):
            return None
        others = sharing[target] - {target}
        if any(other in holder or any(order[user] > order[node] for user in other.users) for other in others):
            return None
        for user in [user for user in target.users if order[user] > order[node]]:
            user.replace_input_with(target, node)
        if not _make_out_of_place(node):
            return None
        sharing[node] = {node}
        if target in holder:
            holder[node] = holder.pop(target)
    return {placeholder: value for value, placeholder in holder.items() if value is not placeholder}


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def _possible_bases(node: fx.Node) -> Iterator[fx.Node]:
    op = node.target
    if node.op != "call_function":
        return
    if isinstance(op, OpOverload):
        if any(result.alias_info for result in op._schema.returns) or op._opname in _UNDECLARED_VIEWS:
            yield from node.all_input_nodes[:1]
            return
        composite = torch._C._dispatch_has_kernel(op.name()) and op._can_decompose()
        if not composite or op._opname in _FRESH_COMPOSITES:
            return
    elif op is not operator.getitem and not isinstance(op, torch._ops.HigherOrderOperator):
        return
    yield from (
        base for base in node.all_input_nodes if isinstance(base.meta.get("val"), torch.Tensor | list | tuple)
    )


def _make_out_of_place(node: fx.Node) -> bool:
    assert isinstance(node.target, OpOverload)
    twin, before = _twin(node.target), node.meta.get("val")
    if twin is None or not isinstance(before, torch._subclasses.FakeTensor):
        return False
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
    if node.target is not aten.copy_.default:
        with before.fake_mode:
            if twin(*args, **kwargs).dtype != before.dtype:
                return False
    node.target = twin
    return True


def _twin(op: OpOverload) -> OpOverload | None:
    if op.namespace != "aten" or torch.Tag.inplace_view in op.tags:
        return None
    name = op._opname
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(aten, name, None)
    for overload in packet.overloads() if packet else ():
        twin: OpOverload = getattr(packet, overload)
        if not twin._schema.is_mutable and _parameters(twin) == _parameters(op):
            return twin
    return None


def _parameters(op: OpOverload) -> list[tuple[Any, ...]]:
    return [(a.name, str(a.type), a.kwarg_only, a.default_value) for a in op._schema.arguments]

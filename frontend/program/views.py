"""Which nodes are views of which, and how a write to a view reaches its base."""

import operator
from typing import Any

import torch
from torch import fx

from torchkiln._torch import pytree
from torchkiln._torch.ops import OpOverload, is_composite, op_name, schema_of
from torchkiln._torch.shapes import GuardOnDataDependentSymNode, detect_fake_mode
from torchkiln._torch.tensors import is_alias_of

aten = torch.ops.aten

# Composite operations need not declare that they may return their input. These common ones never do.
_NEVER_VIEWS = {
    "_convolution",
    "conv2d",
    "linear",
    "matmul",
    "batch_norm",
    "layer_norm",
    "softmax",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
    "item",
}
IDENTITIES = {"alias", "contiguous", "detach", "dropout", "feature_dropout", "to", "type_as"}
_RESHAPES = {"flatten", "reshape", "reshape_as", "squeeze", "unflatten", "unsqueeze", "view", "view_as"}
_OWN_INVERSES = {"t", "transpose", "swapaxes", "numpy_T", "mT", "mH", "matrix_H", "adjoint"}


class UnknownAliasing(Exception):
    pass


def arguments_by_name(node: fx.Node) -> dict[str, Any]:
    assert isinstance(node.target, OpOverload)
    declared = schema_of(node.target).arguments
    defaults = {
        argument.name: argument.default_value for argument in declared if argument.has_default_value()
    }
    return (
        defaults
        | dict(zip((argument.name for argument in declared), node.args, strict=False))
        | dict(node.kwargs)
    )


def name_of(node: fx.Node) -> str:
    """The name of its ATen operator, or nothing."""
    return op_name(node.target) if isinstance(node.target, OpOverload) else ""


def written_operands(node: fx.Node) -> list[fx.Node]:
    if not isinstance(node.target, OpOverload) or not mutates(node):
        return []
    given, declared = arguments_by_name(node), schema_of(node.target).arguments
    written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
    return [operand for operand in pytree.tree_leaves(written) if isinstance(operand, fx.Node)]


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return bool(is_alias_of(first, second))


def fake_result(node: fx.Node) -> Any:
    """Runs the node on fake tensors with the strides that the model had when it was traced."""
    op: Any = node.target
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta["val"])
    mode: Any = detect_fake_mode([args, node.meta["val"]])
    with mode:
        return op(*args, **kwargs)


def base_of(node: fx.Node) -> fx.Node | None:
    """The node whose memory this one's result shares. It is always the first argument."""
    op, operands = node.target, [n for n in node.all_input_nodes if torch.is_tensor(n.meta.get("val"))]
    if op is operator.getitem:
        return node.all_input_nodes[0] if base_of(node.all_input_nodes[0]) else None
    if (
        not isinstance(op, OpOverload)
        or schema_of(op).is_mutable
        or op_name(op) in _NEVER_VIEWS
        or "upsample" in op_name(op)  # Running it would also fix every size of its input.
        or not operands
    ):
        return None
    if not is_composite(op) and "unsafe" not in op_name(op):
        return operands[0] if op.is_view else None
    # `reshape`, `to` and the like give a view or a copy, as the strides and types allow.
    try:
        results = [result for result in pytree.tree_leaves(fake_result(node)) if torch.is_tensor(result)]
    except (RuntimeError, AssertionError) as error:
        if not op.is_view and isinstance(error, GuardOnDataDependentSymNode):
            return None  # What reads a size from data makes a new tensor.
        raise UnknownAliasing from error
    shared = [n for n in operands if any(share_memory(n.meta["val"], r) for r in results)]
    if shared and shared[0] is not node.args[0]:
        raise UnknownAliasing
    return shared[0] if shared else None


def add_like(graph: fx.Graph, like: fx.Node, op: Any, /, *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(op, args, kwargs)
    node.meta = dict(like.meta)
    return node


def written_back(graph: fx.Graph, view: fx.Node, base: fx.Node, value: fx.Node) -> fx.Node | None:
    """`base`, with `value` in place of the elements that `view` shows. None if there is no rule."""
    name = name_of(view)
    rest: Any = view.args[1:]

    def add(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = add_like(graph, value, op, *args, **kwargs)
        node.meta["val"] = base.meta["val"]
        return node

    if name in IDENTITIES or (name in ("real", "conj") and not base.meta["val"].is_complex()):
        return value
    if name in ("conj", "_conj"):
        return add(aten.conj_physical.default, value)
    if name in ("view_as_real", "view_as_complex"):
        copy = add_like(graph, view, aten.clone.default, value, memory_format=torch.contiguous_format)
        return add(
            aten.view_as_complex.default if name == "view_as_real" else aten.view_as_real.default, copy
        )
    if name in ("real", "imag"):
        other = add_like(graph, view, aten.imag.default if name == "real" else aten.real.default, base)
        return add(aten.complex.default, *((value, other) if name == "real" else (other, value)))
    if name in _RESHAPES and view.target is not aten.view.dtype:
        return add(aten.reshape_as.default, value, base)
    if name in _OWN_INVERSES:
        return add(view.target, value, *rest, **view.kwargs)
    if name == "permute":
        order = [axis % len(rest[0]) for axis in rest[0]]
        return add(aten.permute.default, value, [order.index(axis) for axis in range(len(order))])
    if name in ("slice", "select") and not view.kwargs:
        return add(getattr(aten, f"{name}_scatter").default, base, value, *rest)
    return None

"""The arguments of Dynamo's graph: weights, inputs and numbers, all in one list."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import fx

from torchkiln._dynamo.values import expression, is_written, storages, value_of

_STEP = re.compile(r"\._(?:modules|parameters|buffers)\['([^']*)'\]")


@dataclass(frozen=True)
class Operand:
    """`index` is its place in a call. A `size` is the axis `size_of` of another operand.

    A `weight` belongs to a module, and is worth packing. A `setting` is a number that is likely to stay.
    Dynamo passes a `float` as a 0-d tensor.
    """

    index: int
    node: fx.Node
    kind: Literal["tensor", "size", "int", "float"]
    is_weight: bool = False
    is_parameter: bool = False
    is_setting: bool = False
    dynamic_axes: tuple[int, ...] = ()
    size_of: tuple[int, int] = (0, 0)
    path: str = ""  # of a weight, as `named_parameters` gives it


def read_operands(graph: fx.Graph, examples: Sequence[Any]) -> list[Operand]:
    """Those that the graph uses."""
    placeholders = graph.find_nodes(op="placeholder")
    written = {memory for node in placeholders if is_written(node) for memory in storages(node)}
    used = [(index, node) for index, node in enumerate(placeholders) if node.users]
    axes = {
        expression(size): (index, axis)
        for index, node in reversed(used)
        if isinstance(value_of(node), torch.Tensor)
        for axis, size in enumerate(value_of(node).shape)
        if not expression(size).is_number
    }

    def operand(index: int, node: fx.Node) -> Operand:
        value, argument = value_of(node), node.meta["grapharg"]
        in_module = argument.source is not None and argument.source.guard_source.is_unspecialized_nn_module()
        if isinstance(value, torch.SymInt):
            if expression(value) in axes:
                return Operand(index, node, "size", size_of=axes[expression(value)])
            return Operand(index, node, "int", is_setting=in_module or expression(value).is_number)
        if argument.pass_arg_as_tensor and value.dtype == torch.float64 and _only_read_as_number(node):
            is_fixed = value.item_memo is not None and value.item_memo.node.expr.is_number
            return Operand(index, node, "float", is_setting=in_module or is_fixed)
        if not isinstance(value, torch.Tensor):
            return Operand(index, node, "tensor")  # The first call refuses it, by name.
        dynamic = tuple(axis for axis, size in enumerate(value.shape) if not expression(size).is_number)
        is_parameter = isinstance(examples[index], torch.nn.Parameter)
        stays = is_parameter or "_dynamo_static_input_type" in node.meta.get("tensor_dict", {})
        is_weight = stays and not dynamic and not storages(node) & written
        path = ".".join(_STEP.findall(argument.source.name)) if is_weight and argument.source else ""
        return Operand(index, node, "tensor", is_weight, is_parameter, dynamic_axes=dynamic, path=path)

    return [operand(index, node) for index, node in used]


def _only_read_as_number(node: fx.Node) -> bool:
    return all((user.op, user.target) == ("call_method", "item") for user in node.users)

"""What Dynamo recorded about each node's value."""

from typing import Any

import sympy
import torch
from torch import fx

from torchkiln._torch import pytree
from torchkiln._torch.tensors import is_functorch_wrapped, storage_id, write_count


def value_of(node: Any) -> Any:
    """A fake tensor, a symbolic number, a collection of them, or None."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def expression(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def storages(node: fx.Node) -> set[int]:
    """A sparse tensor has none, nor has one inside `vmap`."""
    return {
        storage_id(value)
        for value in pytree.tree_leaves(value_of(node))
        if isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not is_functorch_wrapped(value)
    }


def base_of(node: fx.Node) -> fx.Node:
    """The node that made the memory which `node` views: itself, an earlier one or a placeholder."""
    memory = storages(node)
    while True:
        earlier = next((other for other in node.all_input_nodes if storages(other) & memory), None)
        if earlier is None:
            return node
        if not isinstance(value_of(earlier), torch.Tensor) and not any(
            storages(other) & memory for other in earlier.all_input_nodes
        ):
            return node  # One of several results of an operation.
        node = earlier


def is_written(node: fx.Node) -> bool:
    """Whether the graph writes to the node's memory. Batch norm does so without leaving this trace."""
    value = value_of(node)
    return isinstance(value, torch.Tensor) and write_count(value) > 0

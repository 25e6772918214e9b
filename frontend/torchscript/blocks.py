"""What can be told of a TorchScript branch or loop without running it."""

from collections.abc import Iterator
from typing import Any


def _inner_blocks(node: Any) -> Iterator[Any]:
    for block in node.blocks():
        yield block
        for inner in block.nodes():
            yield from _inner_blocks(inner)


def _inner_nodes(node: Any) -> Iterator[Any]:
    return (inner for block in _inner_blocks(node) for inner in block.nodes())


def outer_values(node: Any) -> list[int]:
    """The ids of the values from outside that its blocks use."""
    used, defined = [], set()
    for block in _inner_blocks(node):
        for part in (block.paramNode(), *block.nodes(), block.returnNode()):
            used += [value.unique() for value in part.inputs()]
            defined.update(value.unique() for value in part.outputs())
    return [key for key in dict.fromkeys(used) if key not in defined]


def sets_attributes(node: Any) -> bool:
    return any(inner.kind() == "prim::SetAttr" for inner in _inner_nodes(node))


def only_numbers(node: Any) -> bool:
    """Whether it computes with sizes alone, and raises nothing."""
    return all(
        inner.kind() not in ("prim::RaiseException", "prim::SetAttr", "prim::Loop", "aten::_assert_async")
        and not any("Tensor" in str(value.type()) for value in inner.outputs())
        for inner in _inner_nodes(node)
    )


def always_raises(block: Any) -> bool:
    return any(node.kind() == "prim::RaiseException" for node in block.nodes())

"""Static analyses of a sequence of TorchScript nodes."""

from collections.abc import Iterator, Sequence
from typing import Any


def _with_inner(nodes: Sequence[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        for block in node.blocks():
            yield from _with_inner([block.paramNode(), *block.nodes(), block.returnNode()])


def outer_values(nodes: Sequence[Any]) -> list[int]:
    """The ids of the values that the nodes use and do not define."""
    used: list[int] = []
    defined: set[int] = set()
    for node in _with_inner(nodes):
        used += [value.unique() for value in node.inputs()]
        defined.update(value.unique() for value in node.outputs())
    return [key for key in dict.fromkeys(used) if key not in defined]


def sets_attributes(nodes: Sequence[Any]) -> bool:
    return any(node.kind() == "prim::SetAttr" for node in _with_inner(nodes))


def only_sizes(nodes: Sequence[Any]) -> bool:
    """Whether the nodes compute no tensor and raise nothing."""
    return all(
        node.kind() not in ("prim::RaiseException", "prim::SetAttr", "prim::Loop", "aten::_assert_async")
        and not any("Tensor" in str(value.type()) for value in node.outputs())
        for node in _with_inner(nodes)
    )


def always_raises(block: Any) -> bool:
    return any(node.kind() == "prim::RaiseException" for node in block.nodes())

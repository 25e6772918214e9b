"""What a TorchScript variable may hold besides tensors, numbers and Python's containers."""

from dataclasses import dataclass, field
from typing import Any

import torch


class UnsupportedScript(Exception):
    """A node cannot be compiled. The text, if any, continues a sentence whose subject is the node."""


class ModelException(RuntimeError):
    """The model's own `raise` or `assert`."""


@dataclass(frozen=True)
class Uninitialised:
    """A variable on a path that has already left by `return` or `raise`."""


@dataclass(frozen=True, eq=False)
class RuntimeOptional:
    """An Optional that is `value` or None, as `present` decides at run time."""

    present: Any
    value: Any


@dataclass(frozen=True, eq=False)
class StackedItems:
    """A run of list items, whose count is known only at run time, held in one tensor.

    They are the rows of `joined`, or numbers if `kind` is their type. Items that differ in length on one
    `axis` are joined along that one instead, and `lengths` has each one's.
    """

    joined: torch.Tensor
    kind: type = torch.Tensor
    axis: int | None = None
    lengths: torch.Tensor | None = None

    @property
    def count(self) -> Any:
        return (self.joined if self.lengths is None else self.lengths).shape[0]


@dataclass(eq=False)
class ScriptInstance:
    """An object of a scripted class."""

    attributes: dict[str, Any] = field(default_factory=dict)


NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def kind_of(value: Any) -> type | None:
    """`bool`, `int` or `float` for a number, symbolic or not."""
    kinds = {bool: torch.SymBool, int: torch.SymInt, float: torch.SymFloat}
    return next((kind for kind, symbolic in kinds.items() if isinstance(value, kind | symbolic)), None)

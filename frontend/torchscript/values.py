"""What a TorchScript variable may hold besides tensors, numbers and Python's containers."""

from dataclasses import dataclass, field
from typing import Any

import torch


class UnsupportedScript(Exception):
    """The text, if any, continues a sentence whose subject is the operation."""


class Raised(RuntimeError):
    """The model's own `raise` or `assert`."""


@dataclass(frozen=True)
class Unset:
    """No path that reads this variable gets here: the code before it has left by `return` or `raise`."""


@dataclass(frozen=True, eq=False)
class Maybe:
    """`value` or None, as the data decides."""

    present: Any
    value: Any


@dataclass(frozen=True, eq=False)
class Rows:
    """As an item of a list, it stands for a number of items that is known only at run time.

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

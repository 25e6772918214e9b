"""What an MLIR value stands for while a function is read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch_mlir import ir

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.expr import Expr, load
from torchkiln.backend.loop_ir.index import Index


class NotANest(Exception):
    """This operation needs plain loops."""


class Unplannable(Exception):
    """The whole program needs plain loops. The message names what could not be planned, for the user."""


@dataclass(frozen=True)
class View:
    """A tensor, given as a function from indices to the expression for that element."""

    dtype: str
    shape: tuple[Index, ...]
    at: Callable[[Sequence[Index]], Expr]

    @classmethod
    def of(cls, buffer: Buffer) -> "View":
        return cls(buffer.dtype, buffer.shape, lambda indices: load(buffer, *indices))


def dtype_of(kind: ir.Type) -> str:
    name = str(kind.element_type if isinstance(kind, ir.RankedTensorType) else kind)
    if name == "index":
        return "i64"
    if name not in BY_MLIR:
        raise Unplannable(f"the type {kind}")
    return name

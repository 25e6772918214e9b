"""Keeps a division by the size of an empty tensor from ending the process.

Its quotient is worked out before the loop that would use it, and that loop then runs no iteration.
"""

from torch_mlir import ir
from torch_mlir.dialects import arith

from torchkiln.backend import mlir

_DIVISIONS = {f"arith.{name}" for name in ("ceildivsi", "divsi", "divui", "floordivsi", "remsi", "remui")}


def guard_divisions_by_sizes(function: ir.OpView) -> None:
    for op in list(mlir.descendants(function)):
        if op.operation.name in _DIVISIONS and _is_dynamic_size(divisor := op.operands[1]):
            with op.context, op.location, ir.InsertionPoint(op):
                op.operands[1] = arith.maxui(divisor, arith.constant(divisor.type, 1))


def _is_dynamic_size(value: ir.Value) -> bool:
    name = getattr(value.owner, "name", "")  # A block's argument has no operation.
    return name == "arith.index_cast" or (isinstance(value.type, ir.IndexType) and name != "arith.constant")

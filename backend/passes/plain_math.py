"""Readies math operations for the C library, which has no rsqrt and nothing in half precision."""

from torch_mlir import ir
from torch_mlir.dialects import arith, math

from torchkiln.backend import mlir


def expand_math(module: ir.Module) -> None:
    """Expand rsqrt and half-precision math. Upstream's passes for this reject others, such as copysign."""
    for op in list(mlir.descendants(module.operation)):
        name = op.operation.name
        if name.startswith("math.") and (name == "math.rsqrt" or _is_half(op.result)):
            with module.context, op.location, ir.InsertionPoint(op):
                op.result.replace_all_uses_with(_expanded(op))
            op.erase()


def _is_half(value: ir.Value) -> bool:
    return isinstance(value.type, ir.F16Type | ir.BF16Type)


def _expanded(op: ir.OpView) -> ir.Value:
    kind = ir.F32Type.get() if _is_half(op.result) else op.result.type
    operands = [arith.extf(kind, value) if _is_half(value) else value for value in op.operands]
    if op.operation.name == "math.rsqrt" and isinstance(kind, ir.FloatType):
        result = arith.divf(arith.constant(kind, 1.0), math.sqrt(operands[0]))
    else:
        result = ir.Operation.create(op.operation.name, [kind], operands).result
    return arith.truncf(op.result.type, result) if _is_half(op.result) else result

"""One scalar operation, on scalars or on vectors."""

from collections.abc import Sequence

from torchkiln.backend.codegen import bfloat16, dots
from torchkiln.backend.codegen.elementary import EXPANSIONS, at_least, at_most, expand
from torchkiln.backend.codegen.writer import SSAValue, Writer
from torchkiln.backend.loop_ir.expr import is_float
from torchkiln.backend.loop_ir.scalar_ops import CASTS, CONCATENATE, DOTS, MULTIPLY_ADD, NIBBLE_LESS, SPREAD

# The maximum or minimum with a second operand that is known not to be NaN.
BOUNDS = {"arith.maximumf": "at_least", "arith.minimumf": "at_most"}


def compute(writer: Writer, op: str, dtype: str, operands: Sequence[SSAValue]) -> SSAValue:
    lanes = max(operand.lanes for operand in operands)
    if op == "arith.select":
        condition, chosen, other = operands
        return writer.select(condition, writer.broadcast(chosen, lanes), writer.broadcast(other, lanes))
    values = [writer.broadcast(operand, lanes) for operand in operands]
    if op in CASTS:
        return _cast(writer, op, values[0], dtype)
    if op == CONCATENATE:
        return dots.concatenate(writer, values)
    if op == NIBBLE_LESS:
        return dots.nibble_less(writer, *values)
    if op == SPREAD:
        return dots.spread(writer, *values)
    if op in DOTS:
        left, right, addend = (*values, writer.constant(0, dtype, lanes))[:3]
        return dots.dot(writer, op, left, right, addend)
    if op.startswith("arith.cmp"):
        return writer.compare(op.split()[1], *values)
    if op == MULTIPLY_ADD and not is_float(dtype):
        return writer.op("arith.addi", values[2], writer.op("arith.muli", *values[:2]))
    if op == MULTIPLY_ADD:
        return writer.multiply_add(*values)
    if op in BOUNDS.values():
        return (at_least if op == "at_least" else at_most)(writer, *values)
    if op in BOUNDS:
        # LLVM's own maximum also orders the two zeros, at twice the cost.
        right = values[1]
        return writer.select(
            writer.compare("uno", right, right), right, compute(writer, BOUNDS[op], dtype, values)
        )
    if op in EXPANSIONS:
        return _function(writer, op, values)
    return writer.op(op, *values)


def _cast(writer: Writer, op: str, value: SSAValue, dtype: str) -> SSAValue:
    if (value.dtype, dtype) == ("f32", "bf16"):
        return bfloat16.from_float32(writer, value)
    if (value.dtype, dtype) == ("bf16", "f32"):
        return bfloat16.to_float32(writer, value)
    return writer.cast(op, value, dtype)


def _function(writer: Writer, op: str, values: Sequence[SSAValue]) -> SSAValue:
    if (dtype := values[0].dtype) in ("f16", "bf16"):
        wide = [_cast(writer, "arith.extf", value, "f32") for value in values]
        return _cast(writer, "arith.truncf", expand(writer, op, wide), dtype)
    return expand(writer, op, values)

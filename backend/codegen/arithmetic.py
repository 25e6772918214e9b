"""One scalar operation, on scalars or on vectors."""

from collections.abc import Sequence

from torchkiln.backend.codegen import bfloat16, dots, via_float64
from torchkiln.backend.codegen.elementary import EXPANSIONS, at_least, at_most
from torchkiln.backend.codegen.writer import SSAValue, Writer
from torchkiln.backend.loop_ir.expr import is_float
from torchkiln.backend.loop_ir.scalar_ops import CASTS, CONCATENATE, DOTS, LIBM, MULTIPLY_ADD

# The maximum or minimum with a second operand that is known not to be NaN.
BOUNDS = {"arith.maximumf": "at_least", "arith.minimumf": "at_most"}
_QUARTER_TURNS = {"math.sin": 0, "math.cos": 1}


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
    if op in LIBM or op == "math.rsqrt":
        return _function(writer, op, values)
    return writer.op(op, *values)


def _cast(writer: Writer, op: str, value: SSAValue, dtype: str) -> SSAValue:
    if (value.dtype, dtype) == ("f32", "bf16"):
        return bfloat16.from_float32(writer, value)
    if (value.dtype, dtype) == ("bf16", "f32"):
        return bfloat16.to_float32(writer, value)
    return writer.cast(op, value, dtype)


def _function(writer: Writer, op: str, values: Sequence[SSAValue]) -> SSAValue:
    dtype, lanes = values[0].dtype, values[0].lanes
    if dtype in ("f16", "bf16"):
        wide = [writer.cast("arith.extf", value, "f32") for value in values]
        return writer.cast("arith.truncf", _function(writer, op, wide), dtype)
    if op == "math.rsqrt":
        return writer.op("arith.divf", writer.constant(1, dtype, lanes), writer.op("math.sqrt", values[0]))
    if dtype == "f32" and op in EXPANSIONS:
        return EXPANSIONS[op](writer, values[0])
    if dtype == "f32" and op == "math.powf":
        return via_float64.power(writer, *values)
    if dtype == "f32" and op in _QUARTER_TURNS:
        limit = writer.constant(via_float64.LARGEST_ANGLE, dtype, lanes)
        is_large = writer.compare("ogt", writer.op("math.absf", values[0]), limit)
        near = via_float64.sine(writer, values[0], _QUARTER_TURNS[op])
        # Lane by lane, so that a value does not depend on its neighbours, which the schedule picks.
        return writer.either(
            writer.any(is_large), lambda: writer.select(is_large, _from_libm(writer, op, values), near), near
        )
    return _from_libm(writer, op, values)


def _from_libm(writer: Writer, op: str, values: Sequence[SSAValue]) -> SSAValue:
    dtype, lanes = values[0].dtype, values[0].lanes
    name = ("pow" if op == "math.powf" else op.removeprefix("math.")) + ("f" if dtype == "f32" else "")
    results = [
        writer.call(name, [writer.lane(value, n) for value in values], dtype) for n in range(max(lanes, 1))
    ]
    return writer.gather(results, lanes) if lanes else results[0]

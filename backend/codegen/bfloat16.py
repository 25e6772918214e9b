"""Conversions between float32 and bfloat16, in integer arithmetic.

LLVM would round by a call for each lane, or by an instruction that flushes subnormal numbers to zero.
"""

from torchkiln.backend.codegen.writer import SSAValue, Writer

_QUIET_BIT = 1 << 22


def to_float32(writer: Writer, value: SSAValue) -> SSAValue:
    bits = writer.cast("arith.extui", writer.cast("arith.bitcast", value, "i16"), "i32")
    shifted = writer.op("arith.shli", bits, writer.constant(16, "i32", value.lanes))
    return writer.cast("arith.bitcast", shifted, "f32")


def from_float32(writer: Writer, value: SSAValue) -> SSAValue:
    """Rounds to the nearest, and ties to even."""
    whole, bits = writer.constants("i32", value.lanes), writer.cast("arith.bitcast", value, "i32")
    is_odd = writer.op("arith.andi", writer.op("arith.shrui", bits, whole(16)), whole(1))
    biased = writer.op("arith.addi", bits, writer.op("arith.addi", is_odd, whole(0x7FFF)))
    # With a constant for NaN, LLVM would select among bfloat16s, which it does lane by lane.
    quiet = writer.op("arith.ori", bits, whole(_QUIET_BIT))
    high = writer.op(
        "arith.shrui", writer.select(writer.compare("uno", value, value), quiet, biased), whole(16)
    )
    return writer.cast("arith.bitcast", writer.cast("arith.trunci", high, "i16"), "bf16")

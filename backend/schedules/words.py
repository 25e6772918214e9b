"""Regroups a contraction's sum for a dot instruction, which multiplies a word of elements at each step."""

from dataclasses import replace

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.buffer import Role
from torchkiln.backend.loop_ir.constants import is_constant
from torchkiln.backend.loop_ir.contraction import Contraction, contraction_of
from torchkiln.backend.loop_ir.expr import (
    Expr,
    Load,
    Rewriter,
    apply,
    compare,
    constant,
    index_value,
    is_float,
    is_op,
)
from torchkiln.backend.loop_ir.index import Index, Var, minimum
from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.loop_ir.scalar_ops import CONCATENATE, SPREAD, VPDPBUSD, WORD_AT
from torchkiln.backend.loop_ir.schedule import Instruction

_WORD_BYTES = 4


def elements_per_word(dtype: str) -> int:
    return _WORD_BYTES // BY_MLIR[dtype].size


def in_words(nest: Nest, instruction: Instruction) -> Nest | None:
    """The nest with a dot as its product, if the broadcast operand is contiguous along a reduction loop.

    That operand's words are read where they lie. The other's are put together, usually by packing.
    """
    contraction = contraction_of(nest)
    inputs = contraction.inputs_for(instruction) if contraction else None
    assert contraction is not None and inputs is not None
    scalar, vector = sorted(inputs, key=lambda operand: nest.loops[-1] in operand.free)
    if not isinstance(scalar, Load) or scalar.children:
        return None
    along = next((var for var in reversed(nest.reduced) if scalar.indices[0].stride(var) == 1), None)
    count = elements_per_word(scalar.dtype)
    # A last, partial word reads past the end, for which only the workspace has room.
    if along is None or (along.extent % count != 0 and scalar.buffer.role is not Role.TEMPORARY):
        return None
    # Signed bytes that are multiplied as halves are still stored as bytes.
    is_spread = is_op(vector, "arith.extsi") and vector.args[0].dtype == "i8"
    vector = vector.args[0] if is_spread else vector
    word = Var(along.extent.ceil_div(count))
    first, is_whole = word.index * count, along.extent % count == 0

    def if_inside(offset: int, inside: Expr, outside: Expr) -> Expr:
        exists = compare("slt", index_value(first + offset), index_value(along.extent))
        return apply("arith.select", exists, inside, outside)

    def element(offset: int) -> Expr:
        if is_whole or not offset:
            return _at(vector, along, first + offset)
        clamped = _at(vector, along, minimum(first + offset, along.extent - 1))
        return if_inside(offset, clamped, constant(vector.dtype, 0))

    broadcast = apply(WORD_AT, _at(scalar, along, first), dtype="i32")
    if is_float(scalar.dtype) and not is_whole:
        # What lies past the end could be NaN, which a zero would not cancel.
        broadcast = apply("arith.andi", broadcast, if_inside(1, constant("i32", -1), constant("i32", 0xFFFF)))
    loaded = apply(CONCATENATE, *map(element, range(count)), dtype="i16" if is_spread else "i32")
    loaded = apply(SPREAD, loaded, dtype="i32") if is_spread else loaded
    factors = (broadcast, loaded) if scalar is inputs[0] else (loaded, broadcast)
    return replace(
        nest,
        reduced=(*(var for var in nest.reduced if var is not along), word),
        reductions=Contraction(factors, contraction.initial, instruction.op).reductions,
    )


def with_byte_in_each_word(nest: Nest, instruction: Instruction) -> Nest:
    """Multiply single bytes by vpdpbusd, as a depthwise convolution must: that is still one instruction."""
    contraction = contraction_of(nest)
    inputs = contraction.inputs_for(instruction) if contraction and instruction.op == VPDPBUSD else None
    if contraction is None or inputs is None or not any(map(is_constant, inputs)):
        return nest
    unsigned, signed = (apply("arith.extui", operand, dtype="i32") for operand in inputs)
    return replace(nest, reductions=Contraction((unsigned, signed), contraction.initial, VPDPBUSD).reductions)


def _at(expr: Expr, var: Var, position: Index) -> Expr:
    return Rewriter({var: position})(expr)

"""Words, and the dot instructions that multiply them."""

from collections.abc import Callable, Sequence

from torchkiln.backend.codegen.writer import SSAValue, Writer, listed
from torchkiln.backend.loop_ir.scalar_ops import PMADDWD, VDPBF16PS, VPDPBUSD

_FEWEST_LANES = 4
_BITS = {"i8": 8, "i16": 16, "bf16": 16, "i32": 32}


def concatenate(writer: Writer, parts: Sequence[SSAValue]) -> SSAValue:
    bits, lanes = _BITS[parts[0].dtype], parts[0].lanes
    word = writer.constant(0, "i32", lanes)
    for number, part in enumerate(parts):
        wide = writer.cast("arith.extui", writer.cast("arith.bitcast", part, f"i{bits}"), "i32")
        shifted = writer.op("arith.shli", wide, writer.constant(number * bits, "i32", lanes))
        word = writer.op("arith.ori", word, shifted)
    return word


def dot(writer: Writer, op: str, left: SSAValue, right: SSAValue, addend: SSAValue) -> SSAValue:
    """`addend` plus the dot product in each lane."""
    lanes = addend.lanes
    if lanes >= _FEWEST_LANES:
        return _LOWERINGS[op](writer, left, right, addend)
    filled = [
        writer.gather([writer.lane(value, n) for n in range(max(lanes, 1))], _FEWEST_LANES)
        for value in (left, right, addend)
    ]
    result = dot(writer, op, *filled)
    return writer.shuffle(result, result, range(lanes)) if lanes else writer.lane(result, 0)


def _as_elements(writer: Writer, words: SSAValue, dtype: str) -> SSAValue:
    lanes = words.lanes * _BITS["i32"] // _BITS[dtype]
    return writer.pure(f"llvm.bitcast {words} : {words.type} to vector<{lanes}x{dtype}>", dtype, lanes)


def _intrinsic(name: str, dtype: str) -> Callable[[Writer, SSAValue, SSAValue, SSAValue], SSAValue]:
    def call(writer: Writer, left: SSAValue, right: SSAValue, addend: SSAValue) -> SSAValue:
        names, types = listed([addend, *(_as_elements(writer, words, dtype) for words in (left, right))])
        callee = f"llvm.x86.{name}.{addend.lanes * 32}"
        text = f'llvm.call_intrinsic "{callee}"({names}) : ({types}) -> {addend.type}'
        return writer.pure(text, addend.dtype, addend.lanes)

    return call


def _by_halves(writer: Writer, unsigned: SSAValue, signed: SSAValue, addend: SSAValue) -> SSAValue:
    """Plain arithmetic, which LLVM turns into pmaddwd. An intrinsic could not be rebuilt for a stand-in."""
    left, right = (_as_elements(writer, words, "i16") for words in (unsigned, signed))
    eight, low_byte = (writer.constant(number, "i16", left.lanes) for number in (8, 0xFF))
    evens = (
        writer.op("arith.andi", left, low_byte),
        writer.op("arith.shrsi", writer.op("arith.shli", right, eight), eight),
    )
    odds = writer.op("arith.shrui", left, eight), writer.op("arith.shrsi", right, eight)
    for pair in (evens, odds):
        products = writer.op("arith.muli", *(writer.cast("arith.extsi", half, "i32") for half in pair))
        sides = [writer.shuffle(products, products, range(first, products.lanes, 2)) for first in (0, 1)]
        addend = writer.op("arith.addi", addend, writer.op("arith.addi", *sides))
    return addend


_LOWERINGS = {
    VPDPBUSD: _intrinsic("avx512.vpdpbusd", "i8"),
    VDPBF16PS: _intrinsic("avx512bf16.dpbf16ps", "bf16"),
    PMADDWD: _by_halves,
}

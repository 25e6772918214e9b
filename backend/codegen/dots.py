"""Words, and the dot instructions that multiply them."""

from collections.abc import Callable, Sequence

from torchkiln.backend.codegen.writer import SSAValue, Writer, listed
from torchkiln.backend.loop_ir.scalar_ops import PMADDWD, VDPBF16PS, VPDPBUSD

_FEWEST_LANES = 4
_NIBBLE_VALUES = 16
_BITS = {"i8": 8, "i16": 16, "bf16": 16, "i32": 32}


def concatenate(writer: Writer, parts: Sequence[SSAValue]) -> SSAValue:
    bits, lanes = _BITS[parts[0].dtype], parts[0].lanes
    dtype = f"i{bits * len(parts)}"
    word = writer.constant(0, dtype, lanes)
    for number, part in enumerate(parts):
        wide = writer.cast("arith.extui", writer.cast("arith.bitcast", part, f"i{bits}"), dtype)
        shifted = writer.op("arith.shli", wide, writer.constant(number * bits, dtype, lanes))
        word = writer.op("arith.ori", word, shifted)
    return word


def spread(writer: Writer, pairs: SSAValue) -> SSAValue:
    halves = writer.cast(
        "arith.extsi", _as_elements(writer, writer.broadcast(pairs, pairs.lanes or 1), "i8"), "i16"
    )
    words = _as_elements(writer, halves, "i32")
    return words if pairs.lanes else writer.lane(words, 0)


def nibble_less(writer: Writer, word: SSAValue, zero: SSAValue) -> SSAValue:
    if word.lanes != _NIBBLE_VALUES:
        nibble = writer.op("arith.andi", word, writer.constant(_NIBBLE_VALUES - 1, "i32", word.lanes))
        return writer.op("arith.subf", writer.cast("arith.sitofp", nibble, "f32"), zero)
    steps = f"arith.constant dense<{list(map(float, range(_NIBBLE_VALUES)))}> : {zero.type}"
    names, types = listed([writer.op("arith.subf", writer.pure(steps, "f32", zero.lanes), zero), word])
    text = f'llvm.call_intrinsic "llvm.x86.avx512.permvar.sf.512"({names}) : ({types}) -> {zero.type}'
    return writer.pure(text, "f32", zero.lanes)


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
    lanes = words.lanes * _BITS[words.dtype] // _BITS[dtype]
    return writer.pure(f"llvm.bitcast {words} : {words.type} to vector<{lanes}x{dtype}>", dtype, lanes)


def _intrinsic(name: str, dtype: str) -> Callable[[Writer, SSAValue, SSAValue, SSAValue], SSAValue]:
    def call(writer: Writer, left: SSAValue, right: SSAValue, addend: SSAValue) -> SSAValue:
        names, types = listed([addend, *(_as_elements(writer, words, dtype) for words in (left, right))])
        callee = f"llvm.x86.{name}.{addend.lanes * 32}"
        text = f'llvm.call_intrinsic "{callee}"({names}) : ({types}) -> {addend.type}'
        return writer.pure(text, addend.dtype, addend.lanes)

    return call


def _pmaddwd(writer: Writer, left: SSAValue, right: SSAValue, addend: SSAValue) -> SSAValue:
    """Plain arithmetic that LLVM recognises. A stand-in could not be built from the intrinsic."""
    halves = (
        writer.cast("arith.extsi", _as_elements(writer, words, "i16"), "i32") for words in (left, right)
    )
    products = writer.op("arith.muli", *halves)
    sides = [writer.shuffle(products, products, range(first, products.lanes, 2)) for first in (0, 1)]
    return writer.op("arith.addi", addend, writer.op("arith.addi", *sides))


_LOWERINGS = {
    VPDPBUSD: _intrinsic("avx512.vpdpbusd", "i8"),
    VDPBF16PS: _intrinsic("avx512bf16.dpbf16ps", "bf16"),
    PMADDWD: _pmaddwd,
}

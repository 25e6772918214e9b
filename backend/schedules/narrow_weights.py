"""Shapes a contraction whose weights are packed narrow, and widened in registers."""

from dataclasses import replace

from torchkiln.backend.loop_ir.constants import is_constant
from torchkiln.backend.loop_ir.contraction import contraction_of
from torchkiln.backend.loop_ir.expr import (
    Constant,
    Expr,
    Rewriter,
    apply,
    constant,
    index_value,
    is_float,
    is_op,
    loads,
    walk,
)
from torchkiln.backend.loop_ir.index import Index, Var
from torchkiln.backend.loop_ir.loops import split, split_divisions
from torchkiln.backend.loop_ir.narrow import (
    NIBBLE_BITS,
    NIBBLES_PER_WORD,
    is_nibble,
    stored_bits,
    stored_parts,
)
from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.loop_ir.scalar_ops import NIBBLE_LESS
from torchkiln.backend.loop_ir.schedule import Instruction
from torchkiln.backend.runtime.cpu import missing_features
from torchkiln.backend.target import Target


def _weight(nest: Nest) -> Expr:
    contraction = contraction_of(nest)
    assert contraction is not None
    return contraction.data_and_weight[1]


def in_groups(nest: Nest, instruction: Instruction) -> tuple[Nest, Instruction]:
    """Give a loop to each group that shares a scale, and to the nibbles of a word.

    The instruction comes back with the registers that widening takes.
    """
    if nest.is_constant or not is_constant(_weight(nest)):
        return nest, instruction
    grouped = split_divisions(nest, lambda each: [read.indices[0] for read in loads([_weight(each)])])
    if len(grouped.loops) == len(nest.loops):
        nest = min(nest, grouped, key=lambda each: stored_bits(stored_parts(_weight(each))))
    parts = stored_parts(_weight(nest))
    for last in nest.reduced[-1:]:
        words = last.extent.exact_div(Index.of(NIBBLES_PER_WORD))
        if words and words != 1 and any(is_nibble(part) and last in part.free for part in parts):
            nest = split(nest, last, words, Index.of(NIBBLES_PER_WORD))
    # A word of nibbles is kept while it is used up. A scale, or else a mask, may go to the stack.
    is_held = len(parts) > 1 or any(map(is_nibble, parts))
    return nest, replace(
        instruction,
        vector_registers=instruction.vector_registers + is_held,
        scratch_registers=instruction.scratch_registers + is_held,
    )


def nibble_loop(nest: Nest, part: Expr) -> Var | None:
    """The loop whose steps of `part` fill one word."""
    last = nest.reduced[-1] if nest.reduced else None
    return last if is_nibble(part) and last in part.free and last.extent == NIBBLES_PER_WORD else None


def word_of_nibbles(part: Expr, loop: Var) -> Expr:
    word = constant("i32", 0)
    for number in range(NIBBLES_PER_WORD):
        nibble = _resized(Rewriter({loop: Index.of(number)})(part), "i32")
        word = apply("arith.ori", word, apply("arith.shli", nibble, constant("i32", number * NIBBLE_BITS)))
    return word


def element_of_word(word: Expr, position: Index, bits: int, dtype: str) -> Expr:
    shifted = apply("arith.shrui", _resized(word, "i32"), _resized(index_value(position * bits), "i32"))
    element = apply("arith.andi", shifted, constant("i32", (1 << bits) - 1))
    if is_float(dtype):
        return apply("arith.bitcast", _resized(element, f"i{bits}"), dtype=dtype)
    return _resized(element, dtype)


def nibble_conversions(weight: Expr, part: Expr, word: Expr, loop: Var, target: Target) -> dict[Expr, Expr]:
    """Convert a nibble straight from its word, since a round trip through bytes would cost shuffles."""
    nibble = element_of_word(word, loop.index, NIBBLE_BITS, "i32")
    # The lookup is an intrinsic, which a stand-in could not be built from.
    may_look_up = target.supports(["avx512f"]) and not missing_features(target.level)
    forms = {}
    for expr in walk([weight]):
        converted, zero = expr.args if is_op(expr, "arith.subf") else (expr, constant("f32", 0))
        if not (is_op(converted, "arith.uitofp", "arith.sitofp") and converted.args == (part,)):
            continue
        if may_look_up and expr.dtype == "f32" and isinstance(zero, Constant):
            forms[expr] = apply(NIBBLE_LESS, nibble.args[0], zero)
        elif expr is converted:
            forms[expr] = apply("arith.sitofp", nibble, dtype=expr.dtype)
    return forms


def _resized(value: Expr, dtype: str) -> Expr:
    if value.dtype == dtype:
        return value
    is_wider = int(dtype[1:]) > int(value.dtype[1:])
    return apply("arith.extui" if is_wider else "arith.trunci", value, dtype=dtype)

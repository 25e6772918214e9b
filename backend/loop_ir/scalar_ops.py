"""The scalar operations that loop nests may hold."""

import math
from collections.abc import Sequence

from torchkiln.backend.loop_ir.expr import is_float


def _named(dialect: str, names: str) -> frozenset[str]:
    return frozenset(f"{dialect}.{name}" for name in names.split())


MULTIPLY_ADD = "multiply_add"  # our own: fused where the target can
# Our own, on words: 32-bit integers that hold four bytes or two halves, with the first in the low bits.
WORD_AT = "word.at"  # of a load: the word that starts at its place
CONCATENATE = "word.concatenate"
SPREAD = "word.spread"  # of two signed bytes: the word that has each widened to a half
NIBBLE_LESS = "word.nibble_less"  # the low four bits as a float32, less a constant: one table lookup
# The sum of the products of two words' elements. Bytes are unsigned on the left and signed on the right.
VPDPBUSD, PMADDWD, VDPBF16PS = "dot.vpdpbusd", "dot.pmaddwd", "dot.vdpbf16ps"
DOTS = {VPDPBUSD: "i32", PMADDWD: "i32", VDPBF16PS: "f32"}
# The types of each one's operands, and then of its result.
_WORD_OPS = {
    WORD_AT: [[dtype, "i32"] for dtype in ("i8", "i16", "bf16")],
    CONCATENATE: [["i8"] * 4 + ["i32"], ["i8", "i8", "i16"], ["i16", "i16", "i32"], ["bf16", "bf16", "i32"]],
    SPREAD: [["i16", "i32"]],
    NIBBLE_LESS: [["i32", "f32", "f32"]],
    **{op: [["i32", "i32", result]] for op, result in DOTS.items()},
}
# For each cast: whether its operand is a float, and whether its result is.
_CAST_KINDS = {
    **dict.fromkeys(_named("arith", "extf truncf"), (True, True)),
    **dict.fromkeys(_named("arith", "extsi extui trunci"), (False, False)),
    **dict.fromkeys(_named("arith", "sitofp uitofp"), (False, True)),
    **dict.fromkeys(_named("arith", "fptosi fptoui"), (True, False)),
}
CASTS = frozenset({*_CAST_KINDS, "arith.bitcast"})
INTEGER_DIVISIONS = _named("arith", "divsi divui remsi remui floordivsi ceildivsi ceildivui")
# Reductions by these may be split over lanes, given the value that changes nothing.
ASSOCIATIVE = _named("arith", "addf mulf maximumf minimumf addi muli andi ori xori maxsi minsi maxui minui")
# Eager adds in a tree, so its error hardly grows with the length. A running float32 sum's does.
LONGEST_NARROW_SUM = 4096
ARITHMETIC = (
    INTEGER_DIVISIONS
    | ASSOCIATIVE
    | _named("arith", "subf divf remf negf maxnumf minnumf subi shli shrsi shrui select")
    | _named("math", "absf absi ceil floor trunc round roundeven sqrt rsqrt copysign fma ctlz cttz ctpop")
)
# Elementary functions, each of which codegen expands into many instructions.
LIBM = _named(
    "math",
    "exp exp2 expm1 log log2 log10 log1p powf cbrt erf erfc "
    "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh",
)
_TERNARY = {MULTIPLY_ADD, "math.fma"}
_BINARY_MATH = _named("math", "powf atan2 copysign")
_INTEGER_MATH = _named("math", "absi ctlz cttz ctpop")


def neutral(op: str, dtype: str) -> float:
    """The identity element of an associative operation."""
    sign = 1 << int(dtype.lstrip("bfi")) - 1
    values = {"addf": -0.0, "mulf": 1, "muli": 1, "maximumf": -math.inf, "minimumf": math.inf}
    return (values | {"andi": -1, "minui": -1, "maxsi": -sign, "minsi": sign - 1}).get(
        op.removeprefix("arith."), 0
    )


def is_well_typed(op: str, operands: Sequence[str], result: str) -> bool:
    """Whether `op` is known, and makes a value of type `result` from operands of these types."""
    name, operands = op.partition(" ")[0], list(operands)
    if name in CASTS:
        if len(operands) != 1:
            return False
        return name == "arith.bitcast" or _CAST_KINDS[name] == (is_float(operands[0]), is_float(result))
    if name in _WORD_OPS:
        return [*operands, result] in _WORD_OPS[name]
    if name == "arith.select":
        return operands == ["i1", result, result]
    if name in ("arith.cmpf", "arith.cmpi"):
        is_pair = len(operands) == 2 and operands[0] == operands[1]
        return is_pair and result == "i1" and is_float(operands[0]) == name.endswith("f")
    if name not in ARITHMETIC and name not in LIBM and name != MULTIPLY_ADD:
        return False
    is_arith = name.startswith("arith.")
    on_floats = name.endswith("f") if is_arith else name not in _INTEGER_MATH
    is_binary = name != "arith.negf" if is_arith else name in _BINARY_MATH
    return operands == [result] * (3 if name in _TERNARY else 1 + is_binary) and is_float(result) == on_floats

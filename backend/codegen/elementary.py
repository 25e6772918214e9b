"""Elementary functions of vectors, by their names in MLIR."""

from collections.abc import Callable, Sequence

from torchkiln.backend.codegen.functions import error_function, exponentials, logarithms, powers, trigonometry
from torchkiln.backend.codegen.functions.terms import Term
from torchkiln.backend.codegen.writer import SSAValue, Writer

EXPANSIONS: dict[str, Callable[..., Term]] = {
    "arith.remf": powers.remainder,
    "math.acos": trigonometry.acos,
    "math.acosh": logarithms.acosh,
    "math.asin": trigonometry.asin,
    "math.asinh": logarithms.asinh,
    "math.atan": trigonometry.atan,
    "math.atan2": trigonometry.atan2,
    "math.atanh": logarithms.atanh,
    "math.cbrt": powers.cube_root,
    "math.cos": trigonometry.cos,
    "math.cosh": exponentials.cosh,
    "math.erf": error_function.erf,
    "math.erfc": error_function.erfc,
    "math.exp": exponentials.exp,
    "math.exp2": exponentials.exp2,
    "math.expm1": exponentials.expm1,
    "math.log": logarithms.log,
    "math.log10": logarithms.log10,
    "math.log1p": logarithms.log1p,
    "math.log2": logarithms.log2,
    "math.powf": powers.power,
    "math.rsqrt": lambda x: 1 / x.sqrt(),
    "math.sin": trigonometry.sin,
    "math.sinh": exponentials.sinh,
    "math.tan": trigonometry.tan,
    "math.tanh": exponentials.tanh,
}


def expand(writer: Writer, op: str, operands: Sequence[SSAValue]) -> SSAValue:
    """The operands are float32 or float64."""
    return EXPANSIONS[op](*(Term(writer, operand) for operand in operands)).value


def at_most(writer: Writer, x: SSAValue, limit: SSAValue) -> SSAValue:
    """The minimum of `x` and a limit that is not NaN."""
    return Term(writer, x).at_most(Term(writer, limit)).value


def at_least(writer: Writer, x: SSAValue, limit: SSAValue) -> SSAValue:
    return Term(writer, x).at_least(Term(writer, limit)).value


def decay(writer: Writer, x: SSAValue) -> SSAValue:
    """exp(x) for a float32 that is not positive, in half the operations. Subnormal results may be zero."""
    # The biased exponent of 2**n is zero at the clamp.
    return exponentials.exp_of_normal(Term(writer, x).at_least(-88.0)).value

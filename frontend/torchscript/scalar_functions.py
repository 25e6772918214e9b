"""Arithmetic on run-time numbers that symbols cannot do, done on 0-d tensors instead."""

from collections.abc import Sequence
from typing import Any

import torch

from torchkiln.frontend.program.symbols import from_data, symbols_in
from torchkiln.frontend.torchscript.values import NUMBER_TYPES, kind_of

# sympy takes `not a < b` for `a >= b`, which NaN does not allow, and its division is for integers.
_NOT_ON_FLOATS = ("eq", "ne", "lt", "le", "gt", "ge", "floordiv", "remainder", "pow", "min", "max")
_FUNCTIONS = {
    **{name: name for name in _NOT_ON_FLOATS},
    **{
        name: name
        for name in ("exp", "expm1", "log", "log1p", "log10", "erf", "erfc", "lgamma", "round", "fmod")
    },
    **{name: name for name in ("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh")},
    **{name: name for name in ("isnan", "isinf", "isfinite", "copysign", "gcd")},
    "floordiv": "floor_divide",
    "min": "minimum",
    "max": "maximum",
    "fabs": "abs",
    "__xor__": "bitwise_xor",
    "__lshift__": "bitwise_left_shift",
    "__rshift__": "bitwise_right_shift",
}


def needs_tensors(name: str, inputs: Sequence[Any], *, known: bool) -> bool:
    """Whether the operation must run on 0-d tensors. `known`: Python has it for symbolic numbers."""
    if name not in _FUNCTIONS or not all(map(kind_of, inputs)) or not symbols_in(list(inputs)):
        return False
    has_float = name == "pow" or float in map(kind_of, inputs)
    return not known or (has_float and any(map(from_data, symbols_in(list(inputs)))))


def through_tensors(name: str, inputs: Sequence[Any], result: str) -> Any:
    kinds = {*map(kind_of, inputs), float if result == "float" else bool}
    dtype = next(NUMBER_TYPES[kind] for kind in (float, int, bool) if kind in kinds)
    tensors = [torch.scalar_tensor(number, dtype=dtype) for number in inputs]
    return getattr(torch, _FUNCTIONS[name])(*tensors).item()

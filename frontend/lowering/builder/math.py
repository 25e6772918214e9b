"""Elementary functions of Scalars."""

import math
from collections.abc import Sequence

from torchkiln.frontend.lowering.builder.scalars import Operand, Scalar, where


def exp(x: Scalar) -> Scalar:
    return x.apply("math.exp")


def log(x: Scalar) -> Scalar:
    return x.apply("math.log")


def sqrt(x: Scalar) -> Scalar:
    return x.apply("math.sqrt")


def sin(x: Scalar) -> Scalar:
    return x.apply("math.sin")


def cos(x: Scalar) -> Scalar:
    return x.apply("math.cos")


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (exp(-x) + 1)


def tanh(x: Scalar) -> Scalar:
    return x.apply("math.tanh")


def is_whole(x: Scalar) -> Scalar:
    return x.eq(x.apply("math.floor"))


def is_infinite(x: Scalar) -> Scalar:
    return abs(x).eq(math.inf) if x.is_float else x.ne(x)


def polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Evaluates by Horner's rule. The constant coefficient comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def cases(*choices: tuple[Scalar, Operand], otherwise: Scalar) -> Scalar:
    """The value beside the first condition that holds."""
    for condition, value in reversed(choices):
        otherwise = where(condition, value, otherwise)
    return otherwise

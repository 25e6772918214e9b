"""Turns the 0-d tensors in which `torch.jit.trace` wraps sizes and Python numbers back into numbers.

Left as tensors, a size would seem to depend on data, and `x * 0.5` would seem to have a weight.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "remainder": operator.mod,
    "floor_divide": operator.floordiv,
    "div": lambda a, b, mode: a // b if mode == "floor" else _truncated_quotient(a, b),
    "detach": lambda a: a,
    "clone": lambda a, *_: a,
}
_TAKE_SCALARS = frozenset(("add", "sub", "mul", "div"))


@dataclass
class WrappedNumber:
    """A number that TorchScript holds as a 0-d tensor."""

    value: Any
    dtype: torch.dtype
    is_constant: bool = False

    @staticmethod
    def of(constant: torch.Tensor) -> "WrappedNumber":
        return WrappedNumber(constant.item(), constant.dtype, is_constant=True)

    @staticmethod
    def wrapping(value: Any) -> "WrappedNumber":
        is_bool, is_float = isinstance(value, bool | torch.SymBool), isinstance(value, float | torch.SymFloat)
        return WrappedNumber(value, torch.bool if is_bool else torch.float64 if is_float else torch.int64)


def with_scalar_operand(name: str, inputs: list[Any]) -> list[Any]:
    """Makes the second operand of arithmetic a plain number, where the result's type stays TorchScript's."""
    if name.removesuffix("_") not in _TAKE_SCALARS or not isinstance(number := inputs[1], WrappedNumber):
        return inputs
    other = inputs[0]
    # TorchScript's executor makes this change itself for a constant, even where the type then differs.
    replaced = number.is_constant and name in _TAKE_SCALARS and not isinstance(inputs[-1], str)
    same_type = (
        isinstance(other, torch.Tensor)
        and number.dtype != torch.bool
        and (other.is_floating_point() or not number.dtype.is_floating_point)
        and (other.dim() > 0 or other.dtype == number.dtype)
    )
    return [other, number.value, *inputs[2:]] if replaced or same_type else inputs


def is_number(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor) and value.dim() == 0 and value.dtype in (torch.int64, torch.float64)
    )


def as_tensor(value: Any) -> Any:
    if isinstance(value, WrappedNumber):
        return torch.scalar_tensor(value.value, dtype=value.dtype)
    return [as_tensor(item) for item in value] if isinstance(value, list) else value


def integer_arithmetic(name: str, inputs: Sequence[Any]) -> WrappedNumber | None:
    """The result of an operation on integers alone, or None if it is not one."""
    rule = _ARITHMETIC.get(name.removesuffix("_"))
    values = [item.value if isinstance(item, WrappedNumber) else item for item in inputs]
    if rule is None or not any(isinstance(item, WrappedNumber) for item in inputs):
        return None
    if name.startswith("div") and values[2:] in ([], [None]):
        return None
    if not all(
        isinstance(value, int | torch.SymInt | str | None) and type(value) is not bool for value in values
    ):
        return None
    if name.endswith("_") and isinstance(target := inputs[0], WrappedNumber):
        target.value = rule(*values)
        return target
    return WrappedNumber(rule(*values), torch.int64)


def _truncated_quotient(a: Any, b: Any) -> Any:
    return a // b if (a >= 0) == (b > 0) else -(-a // b)

"""The entries of an inputs file, before they are matched with a model's arguments."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln._dtypes import BY_NAME, dtype_name
from torchkiln._errors import Code, TorchKilnError

DTYPES: dict[str, torch.dtype] = {name: getattr(torch, name) for name in BY_NAME}


def invalid_inputs(message: str, hint: str = "", code: Code = Code.INVALID_INPUTS) -> TorchKilnError:
    return TorchKilnError(message, code=code, hint=hint)


@dataclass(frozen=True)
class InputEntry:
    """One input: a tensor, `Numbers`, or another Python value that the file held."""

    name: str | None
    value: Any


@dataclass(frozen=True)
class SuppliedInputs:
    """The entries of one call. `ordered` is false for a format that does not keep their order."""

    entries: tuple[InputEntry, ...]
    ordered: bool = True


@dataclass(frozen=True)
class Numbers:
    """Numbers from JSON, flat and row-major, that have no dtype yet."""

    shape: tuple[int, ...]
    values: list[bool | int | float]

    @property
    def natural_dtype(self) -> torch.dtype:
        kinds = set(map(type, self.values))
        if kinds == {bool}:
            return torch.bool
        return torch.int64 if kinds and float not in kinds else torch.float32

    def to(self, dtype: torch.dtype, what: str) -> torch.Tensor:
        """As a tensor. Rounding to a float type is allowed, and any other change of value is an error."""
        if dtype.is_complex:
            raise invalid_inputs(f"{what} is complex, which JSON cannot hold.", "Send .npy or torch.save.")
        if dtype.is_floating_point:
            try:
                wide = torch.tensor(self.values, dtype=torch.float64)
            except OverflowError:
                raise invalid_inputs(f"{what} holds an integer too large for {dtype_name(dtype)}.") from None
            return round_floats(wide, dtype, what).reshape(self.shape)
        low, high = integer_range(dtype)
        for value in self.values:
            if not low <= value <= high or value != math.floor(value):
                raise invalid_inputs(
                    f"{what} must be {dtype_name(dtype)} (whole numbers from {low} to {high}), "
                    f"but holds {value}.",
                    code=Code.WRONG_DTYPE,
                )
        return torch.tensor([int(value) for value in self.values], dtype=dtype).reshape(self.shape)


def integer_range(dtype: torch.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def round_floats(tensor: torch.Tensor, dtype: torch.dtype, what: str) -> torch.Tensor:
    rounded = tensor.to(dtype)
    overflowed = rounded.isinf() & tensor.isfinite()
    if overflowed.any():
        raise invalid_inputs(
            f"{what} holds {tensor[overflowed][0].item():g}, which is too large for {dtype_name(dtype)}.",
            code=Code.WRONG_DTYPE,
        )
    return rounded


def check_shape(what: str, shape: tuple[int, ...]) -> None:
    """Refuse a shape that PyTorch cannot hold, even that of an empty tensor."""
    if len(shape) > 64 or min(shape, default=0) < 0 or math.prod(size or 1 for size in shape) >= 2**60:
        raise invalid_inputs(f"{what} has the shape {list(shape)!s:.200}, which no tensor can have.")

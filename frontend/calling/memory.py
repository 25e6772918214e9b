"""Checks how a call's inputs lie in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchkiln._errors import Code, TorchKilnError, bad_input
from torchkiln.frontend.calling.contract import Contract

# Deciding whether two strided arrays share an element is NP-hard, so NumPy is given a budget.
_OVERLAP_WORK = 10_000


def check_memory(
    contract: Contract, arrays: Sequence[NDArray[Any]], values: Sequence[Any], layout_code: Code
) -> None:
    """`arrays` are views of the memory of `values`, which are arrays or tensors.

    Compiled models and artifacts have each their own public code for a wrong layout.
    """
    inputs = contract.inputs
    for changed in contract.changed_inputs:
        written = arrays[changed]
        if may_overlap_itself(written.shape, [abs(step) // written.itemsize for step in written.strides]):
            raise bad_input(
                f"The model changes '{inputs[changed].name}' in place, and its elements overlap in memory.",
                "Pass a contiguous copy of it.",
            )
        for other, array in enumerate(arrays):
            if other != changed and _may_overlap(written, array):
                raise bad_input(
                    f"The model changes '{inputs[changed].name}' in place, "
                    f"and '{inputs[other].name}' shares its memory.",
                    "Pass a copy of one of them.",
                )
    for layout in contract.layouts:
        array, value = arrays[layout.input], values[layout.input]
        offset = value.storage_offset() if hasattr(value, "storage_offset") else layout.offset
        strides = tuple(stride // array.itemsize for stride in array.strides)
        fits = (
            strides == layout.strides if layout.strides else array.transpose(layout.order).flags.c_contiguous
        )
        if layout.offset not in (None, offset) or not fits:
            raise TorchKilnError(
                f"{layout.reader} depends on how '{inputs[layout.input].name}' lies in memory, and was not "
                f"compiled for strides {list(strides)} at offset {offset or 0}.",
                code=layout_code,
                stage="inputs",
                hint="Pass it laid out as the example was. Contiguous tensors are simplest.",
            )


def may_overlap_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    span = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size > 1 and stride < span:
            return 0 not in shape
        span += stride * (size - 1)
    return False


def _may_overlap(first: NDArray[Any], second: NDArray[Any]) -> bool:
    return np.may_share_memory(first, second, max_work=_OVERLAP_WORK)  # type: ignore[arg-type]

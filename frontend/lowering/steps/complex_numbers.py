"""The complex dtypes, and the five operators that pass between complex tensors and real ones."""

import torch

from torchkiln.frontend.lowering.steps.dtypes import DTYPES
from torchkiln.frontend.lowering.steps.graph import Step, Value, leaves

aten = torch.ops.aten

COMPLEX_DTYPES = (torch.complex64, torch.complex128)
# Every other operation on complex values is decomposed into these and real operations.
CONVERSIONS = (
    *(aten.complex.default, aten.view_as_complex.default),
    *(aten.real.default, aten.imag.default, aten.view_as_real.default),
)


def is_supported(dtype: torch.dtype) -> bool:
    return dtype in DTYPES or dtype in COMPLEX_DTYPES


def involves_complex(step: Step) -> bool:
    """Whether any argument or result is a complex tensor or number."""
    return any(
        isinstance(leaf, complex) or (isinstance(leaf, Value) and leaf.dtype.is_complex)
        for leaf in leaves([*step.args.values(), step.results])
    )


def is_conversion(step: Step) -> bool:
    return step.op in CONVERSIONS and involves_complex(step)

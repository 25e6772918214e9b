"""Decompositions of operations on complex values into operations on their real and imaginary parts.

What is not here goes to PyTorch's own decomposition, or is refused. No direct rule takes a complex value.
"""

import functools
from collections.abc import Callable
from typing import Any

from torchkiln.frontend.lowering.decompositions import fourier
from torchkiln.frontend.lowering.decompositions.complex_numbers import elementwise, linear, reductions
from torchkiln.frontend.lowering.steps.graph import Step
from torchkiln.frontend.lowering.steps.operators import find

_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **elementwise.DECOMPOSITIONS,
    **fourier.DECOMPOSITIONS,
    **linear.DECOMPOSITIONS,
    **reductions.DECOMPOSITIONS,
}


def decompositions_of(step: Step) -> list[Callable[..., Any]]:
    """Those to try in turn, for a step that involves complex values."""
    found = [own] if (own := find(_DECOMPOSITIONS, step.op)) else []
    families = (linear.FAMILIES, elementwise.FAMILIES)
    return found + [functools.partial(each, step) for table in families if (each := find(table, step.op))]

"""Symbolic sizes, and the fake tensors that carry them."""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch._guards import detect_fake_mode
from torch._prims_common import is_contiguous_or_false
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import (
    SYMPY_INTERP,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    ValueRangesSLoc,
    optimization_hint,
    statically_known_true,
)
from torch.utils._sympy import functions
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils._sympy.value_ranges import ValueRanges
from torch.utils._traceback import CapturedTraceback

__all__ = [
    "SYMPY_INTERP",
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "GuardOnDataDependentSymNode",
    "PythonPrinter",
    "ShapeEnv",
    "SymT",
    "ValueRanges",
    "detect_fake_mode",
    "functions",
    "int_oo",
    "is_contiguous_or_false",
    "optimization_hint",
    "statically_known_true",
    "symbol_is_type",
]

LOGGER_NAME = "torch.fx.experimental.symbolic_shapes"
# Tells the tracer that a condition holds, and has it checked at run time.
assume: Callable[[Any], None] = torch._check


def declare_symbol(sizes: ShapeEnv, symbol: sympy.Symbol, bounds: ValueRanges[Any]) -> None:
    """Makes known a symbol that another ShapeEnv created."""
    sizes.var_to_range[symbol], sizes.var_to_sources[symbol] = bounds, []
    sizes.var_to_stack[symbol] = CapturedTraceback.extract()
    sizes.var_to_range_sloc[symbol] = ValueRangesSLoc(sizes._get_sloc(), sizes._get_sloc())


def mark_as_size(sizes: ShapeEnv, symbol: sympy.Symbol) -> None:
    sizes._constrain_range_for_size(symbol)

"""Recognises sliding windows."""

from torchkiln.backend.loop_ir.expr import Load
from torchkiln.backend.loop_ir.index import Var
from torchkiln.backend.loop_ir.program import Nest

_FURTHEST = 11


def slides(read: Load, row: Var, step: Var) -> bool:
    """Whether the next row reads what this one reads a few steps later."""
    along, across = read.indices[0].stride(row), read.indices[0].stride(step)
    steps = along.exact_div(across) if along and across else None
    return steps is not None and 0 < (steps.static or 0) < min(step.extent.static or 0, _FURTHEST)


def is_window(nest: Nest) -> bool:
    """Whether a nest is a depthwise convolution or pooling that overlaps along its last loop but one."""
    if nest.panel or nest.condition or len(nest.loops) < 2 or len(nest.reductions) != 1:
        return False
    return any(slides(read, nest.loops[-2], step) for read in nest.loads for step in nest.reduced)

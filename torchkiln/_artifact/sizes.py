"""Checks a call's shapes against an artifact's description."""

import math
import re
from collections.abc import Sequence
from types import SimpleNamespace

from torchkiln._artifact.description import Description, SmallSizes, Tensor
from torchkiln._errors import bad_input

Shape = tuple[int, ...]
_HINT = "Give inputs of a size that the model was compiled for, or compile it again for this one."
# What PyTorch's guards may call.
_FUNCTIONS = {
    "__builtins__": {each.__name__: each for each in (abs, bool, float, int, max, min, round)},
    "inf": math.inf,
    "math": math,
    "torch": SimpleNamespace(sym_float=float, sym_int=int, sym_max=max, sym_min=min, _sym_sqrt=math.sqrt),
    "cast_symbool_to_symint_guardless": int,
}


def size_name(index: int, axis: int) -> str:
    return f"size_{index}_{axis}"


def holds(rule: str, shapes: Sequence[Shape]) -> bool:
    """A rule is trusted as far as the native code beside it."""
    sizes = {size_name(i, axis): size for i, shape in enumerate(shapes) for axis, size in enumerate(shape)}
    try:
        return bool(eval(rule, _FUNCTIONS | sizes))
    except ZeroDivisionError:
        return False


def small_sizes(inputs: Sequence[Tensor], shapes: Sequence[Shape]) -> SmallSizes:
    return tuple(
        (index, axis, size)
        for index, (spec, shape) in enumerate(zip(inputs, shapes, strict=True))
        for axis, size in enumerate(shape)
        if spec.shape[axis] is None and size < 2
    )


def shape_text(spec: Tensor) -> str:
    return f"[{', '.join('*' if size is None else str(size) for size in spec.shape)}]"


def check_sizes(description: Description, shapes: Sequence[Shape]) -> None:
    inputs = description.inputs
    for spec, shape in zip(inputs, shapes, strict=True):
        if len(shape) != len(spec.shape) or any(
            a not in (None, b) for a, b in zip(spec.shape, shape, strict=True)
        ):
            raise bad_input(
                f"Expected '{spec.name}' to have shape {shape_text(spec)}, got {list(shape)}.",
                "To let a size vary, name its axis in dynamic_shapes when you export or compile.",
            )
    for rule in description.rules:
        if not holds(rule, shapes):
            words = re.sub(r"size_(\d+)_(\d+)", lambda at: f"{inputs[int(at[1])].name}.size({at[2]})", rule)
            named = [
                f"'{s.name}' of shape {list(n)}"
                for s, n in zip(inputs, shapes, strict=True)
                if None in s.shape
            ]
            raise bad_input(f"Expected sizes for which {words}, got {' and '.join(named)}.", _HINT)
    small = small_sizes(inputs, shapes)
    if small and description.small_sizes is not None and small not in description.small_sizes:
        when = " and ".join(f"axis {axis} of '{inputs[index].name}' is {size}" for index, axis, size in small)
        raise bad_input(
            f"The code was not shown to agree with the model when {when}.",
            "Compile the model separately for this size, without dynamic_shapes.",
        )

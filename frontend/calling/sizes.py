"""Checks a call's dtypes and sizes."""

import functools
import math
import re
from collections.abc import Sequence
from types import CodeType, SimpleNamespace
from typing import Any

from torchkiln._errors import TorchKilnError, bad_input
from torchkiln.frontend.calling.contract import ArrayType, Contract, Shape, SmallSizes

REMEMBERED_SHAPES = 4096
_REMEMBERED_RULES = 8192
_HINT = "Give inputs of a size that the model was compiled for, or compile it again for this one."
_SIZE = re.compile(r"size_(\d+)_(\d+)")
_RULE_ON_ONE_AXIS = re.compile(rf"{_SIZE.pattern} (?:(<=|>=) (\d+)|== ([^<>=!]+))")
# What PyTorch's guards may call.
_FUNCTIONS = {
    "__builtins__": {each.__name__: each for each in (abs, bool, float, int, max, min, round)},
    "inf": math.inf,
    "math": math,
    "torch": SimpleNamespace(sym_float=float, sym_int=int, sym_max=max, sym_min=min, _sym_sqrt=math.sqrt),
    "cast_symbool_to_symint_guardless": int,
}


def check_dtype(spec: ArrayType, dtype: str) -> None:
    if dtype != spec.dtype:
        target = "ml_dtypes.bfloat16 or torch.bfloat16" if spec.dtype == "bfloat16" else spec.dtype
        raise bad_input(
            f"Expected '{spec.name}' to be {spec.dtype}, got {dtype}.", f"Convert it to {target}."
        )


def check_sizes(contract: Contract, shapes: Sequence[Shape]) -> None:
    inputs = contract.inputs
    for spec, shape in zip(inputs, shapes, strict=True):
        if len(shape) != len(spec.shape) or any(
            wanted not in (None, size) for wanted, size in zip(spec.shape, shape, strict=True)
        ):
            raise bad_input(
                f"Expected '{spec.name}' to have shape {spec.shape_text}, got {list(shape)}.",
                "To let a size vary, name its axis in dynamic_shapes when you export or compile.",
            )
    scope = _scope(shapes) if contract.rules else {}
    for rule in contract.rules:
        if not _evaluate(rule, scope):
            raise _broken(rule, inputs, shapes)
    small = small_sizes(inputs, shapes)
    if small and contract.small_sizes is not None and small not in contract.small_sizes:
        raise untested_small_sizes(inputs, small)


def size_name(index: int, axis: int) -> str:
    return f"size_{index}_{axis}"


def evaluate_rule(rule: str, shapes: Sequence[Shape]) -> Any:
    """False if it divides by zero. A rule is trusted as far as the native code beside it."""
    return _evaluate(rule, _scope(shapes))


def _scope(shapes: Sequence[Shape]) -> dict[str, Any]:
    sizes = {size_name(i, axis): size for i, shape in enumerate(shapes) for axis, size in enumerate(shape)}
    return _FUNCTIONS | sizes


def _evaluate(rule: str, scope: dict[str, Any]) -> Any:
    try:
        return eval(_compiled(rule), scope)
    except ZeroDivisionError:
        return False


@functools.lru_cache(_REMEMBERED_RULES)
def _compiled(rule: str) -> CodeType:
    """A decoder has rules for each layer, and meets a new shape at each token."""
    return compile(rule.strip(), "<rule>", "eval")


def small_sizes(inputs: Sequence[ArrayType], shapes: Sequence[Shape]) -> SmallSizes:
    return tuple(
        (index, axis, size)
        for index, (spec, shape) in enumerate(zip(inputs, shapes, strict=True))
        for axis, size in enumerate(shape)
        if spec.shape[axis] is None and size < 2
    )


def untested_small_sizes(inputs: Sequence[ArrayType], small: SmallSizes) -> TorchKilnError:
    when = " and ".join(f"axis {axis} of '{inputs[index].name}' is {size}" for index, axis, size in small)
    return bad_input(
        f"The code was not shown to agree with the model when {when}.",
        "Compile the model separately for this size, without dynamic_shapes.",
    )


def _broken(rule: str, inputs: Sequence[ArrayType], shapes: Sequence[Shape]) -> TorchKilnError:
    def in_words(text: str) -> str:
        return _SIZE.sub(lambda size: f"{inputs[int(size[1])].name}.size({size[2]})", text)

    if (simple := _RULE_ON_ONE_AXIS.fullmatch(rule)) and simple[0].count(
        f"size_{simple[1]}_{simple[2]}"
    ) == 1:
        index, axis, (relation, bound, other) = int(simple[1]), int(simple[2]), simple.groups()[2:]
        wanted = (
            f"{evaluate_rule(other, shapes)}, to agree with {in_words(other)}"
            if other
            else f"at {'most' if relation == '<=' else 'least'} {bound}"
        )
        return bad_input(
            f"Expected axis {axis} of '{inputs[index].name}' to be {wanted}, got {shapes[index][axis]}.",
            _HINT,
        )
    came = (f"'{s.name}' of shape {list(n)}" for s, n in zip(inputs, shapes, strict=True) if None in s.shape)
    return bad_input(f"Expected sizes for which {in_words(rule)}, got {' and '.join(came)}.", _HINT)

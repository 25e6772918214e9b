"""Match the entries of an inputs file with the model's arguments."""

import re
from collections.abc import Sequence
from typing import Any

from torchkiln._dtypes import dtype_name
from torchkiln._errors import Code, TorchKilnError
from torchkiln._inputs.entries import InputEntry, SuppliedInputs, invalid_inputs
from torchkiln.frontend.loading.model import Argument, Model

_POSITION = re.compile(r"(?:arr_|input_|args_)?(\d{1,9})")

Pair = tuple[Argument, Any]


def describe(argument: Argument) -> str:
    """An argument as text, such as `x: float32[?, 8]`."""
    dtype = dtype_name(argument.dtype) if argument.dtype else ""
    sizes = ", ".join("?" if size is None else str(size) for size in argument.shape or ())
    kind = dtype + ("" if argument.shape is None else f"[{sizes}]")
    return argument.name + (f": {kind}" if kind else "") + ("" if argument.required else " (optional)")


def describe_all(model: Model) -> str:
    return ", ".join([*map(describe, model.arguments), *["*args"] * model.variadic]) or "no inputs"


def arguments_for(model: Model, count: int) -> list[Argument]:
    """The model's arguments, with as many of its `*args` as `count` values would fill."""
    arguments = list(model.arguments)
    if model.variadic:
        taken = {argument.name for argument in arguments}
        extra = (f"args_{i}" for i in range(count) if f"args_{i}" not in taken)
        arguments += [Argument(name, "any", required=False) for name in extra]
    return arguments


def match(model: Model, supplied: SuppliedInputs, notes: list[str]) -> list[Pair]:
    """Pair arguments with values, by name where names match and else by position."""
    arguments = arguments_for(model, len(supplied.entries))
    by_name: dict[str, Any] = {}
    numbered: list[tuple[int, InputEntry]] = []
    unknown: list[InputEntry] = []
    for index, entry in enumerate(supplied.entries):
        if entry.name is None:
            numbered.append((index, entry))
        elif argument := _named(entry.name, arguments):
            _bind(by_name, argument, entry)
        elif position := _POSITION.fullmatch(entry.name):
            numbered.append((int(position[1]), entry))
        else:
            unknown.append(entry)

    # Beside a name that matches, one that does not is a mistake, not a position.
    if unknown and (by_name or numbered or (len(unknown) > 1 and not supplied.ordered)):
        raise invalid_inputs(
            f"The model has no input named {_names(unknown)}. It takes {describe_all(model)}.",
            "Use the model's names, or arr_0, arr_1 and so on for their order.",
            Code.WRONG_INPUT_NAME,
        )
    in_order = unknown or [entry for _, entry in sorted(numbered, key=lambda pair: pair[0])]
    free = [argument for argument in arguments if argument.name not in by_name]
    for argument, entry in zip(free, in_order, strict=False):
        _bind(by_name, argument, entry)
    missing = [argument.name for argument in arguments if argument.required and argument.name not in by_name]
    if missing or len(in_order) > len(free):
        raise _wrong_count(model, supplied.entries, missing)
    if unknown:
        pairs = ", ".join(
            f"{entry.name} as {argument.name}" for argument, entry in zip(free, unknown, strict=False)
        )
        notes.append(f"No input's name is one of the model's, so they were taken in order: {pairs}.")
    return [(argument, by_name[argument.name]) for argument in arguments if argument.name in by_name]


def _named(name: str, arguments: Sequence[Argument]) -> Argument | None:
    """The argument of this name. The key `left` of a dict argument `batch` also finds `batch_left`."""
    found = [argument for argument in arguments if argument.name == name]
    if not found and not name.isdigit():
        found = [argument for argument in arguments if argument.name.endswith(f"_{name}")]
    return found[0] if len(found) == 1 else None


def _bind(by_name: dict[str, Any], argument: Argument, entry: InputEntry) -> None:
    if argument.name in by_name:
        raise invalid_inputs(f"The input {argument.name!r} is given twice.", code=Code.WRONG_INPUT_NAME)
    by_name[argument.name] = entry.value


def _names(entries: Sequence[InputEntry]) -> str:
    names = [repr(entry.name) for entry in entries if entry.name is not None]
    return ", ".join(names[:8]) + (" and more" if len(names) > 8 else "")


def _wrong_count(model: Model, entries: Sequence[InputEntry], missing: list[str]) -> TorchKilnError:
    count = len(model.arguments)
    names = f" ({_names(entries)})" if _names(entries) else ""
    lacking = f", without {', '.join(missing)}" if missing else ""
    return invalid_inputs(
        f"The model takes {count} input{'s' * (count != 1)} ({describe_all(model)}), "
        f"but {len(entries)} came{names}{lacking}.",
        "Give one entry for each input. "
        "In JSON the outer list holds the inputs, so one matrix is [[[1, 2], [3, 4]]].",
        Code.WRONG_INPUT_COUNT,
    )

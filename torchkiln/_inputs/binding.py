"""Build a call from supplied inputs, converting each value to the type that its argument expects."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchkiln._dtypes import dtype_name
from torchkiln._errors import Code, TorchKilnError
from torchkiln._inputs.entries import Numbers, SuppliedInputs, invalid_inputs, round_floats
from torchkiln._inputs.files import read_inputs
from torchkiln._inputs.generated import from_specs
from torchkiln._inputs.matching import describe, describe_all, match
from torchkiln._inputs.snapshots import eager_results
from torchkiln._schemas.options import Limits, RunOptions
from torchkiln.frontend.loading.model import Argument, Model
from torchkiln.frontend.program.structure import Call

MAX_GUESSES = 32
_SCALARS = {"int": torch.int64, "float": torch.float64, "bool": torch.bool}


@dataclass(frozen=True)
class _Conversion:
    """One possible conversion of a supplied value, and what to tell the user if it is chosen."""

    value: Any
    note: str = ""


def choose_call(
    model: Model, path: Path | None, options: RunOptions, limits: Limits
) -> tuple[Call, list[str]]:
    """The call to run, with notes: from the inputs file, else the model's examples, else `input_specs`."""
    unused = ["input_specs was not used, since {} come first."] if options.input_specs is not None else []
    if path is not None:
        call, notes = bind(model, read_inputs(path, limits))
        return call, notes + [note.format("the inputs that were sent") for note in unused]
    if model.examples is not None:
        return model.examples, [note.format("the examples saved in the model") for note in unused]
    if options.input_specs is not None:
        return bind(model, from_specs(model, options.input_specs, options.seed, limits))
    if model.variadic or any(argument.required for argument in model.arguments):
        raise invalid_inputs(
            f"The model takes {describe_all(model)}, but no inputs came and it has no examples saved in it.",
            'Send an inputs file, or options such as {"input_specs": [{"shape": [1, 3, 224, 224]}]}.',
            Code.MISSING_INPUTS,
        )
    return model.assemble({}), []


def bind(model: Model, supplied: SuppliedInputs) -> tuple[Call, list[str]]:
    values = [entry.value for entry in supplied.entries]
    if model.format == "export" and _is_whole_call(supplied):
        if supplied.entries[0].name is None:
            return Call(tuple(values)), []
        return Call(kwargs={str(entry.name): entry.value for entry in supplied.entries}), []

    notes: list[str] = []
    pairs = match(model, supplied, notes)
    weights = _weights_dtype(model)
    choices = [_conversions(argument, value, weights) for argument, value in pairs]

    def assemble(conversions: Sequence[_Conversion]) -> Call:
        return model.assemble(
            {pair[0].name: each.value for pair, each in zip(pairs, conversions, strict=True)}
        )

    # TorchScript and FX declare no dtypes, so only running the model tells ids from whole-numbered floats.
    guesses = list(itertools.islice(itertools.product(*choices), MAX_GUESSES))
    chosen = guesses[0]
    if len(guesses) > 1:
        chosen = next((guess for guess in guesses if _runs(model, assemble(guess))), chosen)
    return assemble(chosen), notes + [each.note for each in chosen if each.note]


def _is_whole_call(supplied: SuppliedInputs) -> bool:
    """Whether the file holds a call with containers or constants, which an export does not list."""
    values = [entry.value for entry in supplied.entries]
    return not any(isinstance(value, Numbers) for value in values) and not all(map(torch.is_tensor, values))


def _weights_dtype(model: Model) -> torch.dtype | None:
    return next((weight.dtype for weight in model.source.parameters() if weight.is_floating_point()), None)


def _runs(model: Model, call: Call) -> bool:
    try:
        eager_results(model, call)
    except TorchKilnError:
        return False
    return True


def _conversions(argument: Argument, value: Any, weights: torch.dtype | None) -> list[_Conversion]:
    """The possible conversions of a value, the likeliest first."""
    what = f"Input {argument.name!r}"
    if not isinstance(value, Numbers | torch.Tensor):
        if argument.kind == "tensor" and (argument.required or value is not None):
            raise invalid_inputs(f"{what} must be a tensor ({describe(argument)}), but {value!r:.60} came.")
        return [_Conversion(value)]
    _check_shape(argument, tuple(value.shape))
    if argument.kind in _SCALARS:
        numbers = value if isinstance(value, Numbers) else Numbers((), value.reshape(-1).tolist())
        if len(numbers.values) != 1:
            raise invalid_inputs(f"{what} must be one {argument.kind}, but {list(value.shape)} values came.")
        return [_Conversion(numbers.to(_SCALARS[argument.kind], what).item())]
    if isinstance(value, Numbers):
        return _convert_numbers(what, argument, value, weights or torch.float32)
    return _convert_tensor(what, argument, value, weights)


def _convert_numbers(
    what: str, argument: Argument, numbers: Numbers, floats: torch.dtype
) -> list[_Conversion]:
    if argument.dtype:
        return [_Conversion(numbers.to(argument.dtype, what))]
    natural = numbers.natural_dtype
    first = floats if natural.is_floating_point else natural
    conversions, refusal = [], None
    for dtype in dict.fromkeys([first] if first == torch.bool else [first, floats, torch.int64, torch.bool]):
        try:
            conversions.append(_Conversion(numbers.to(dtype, what)))
        except TorchKilnError as error:
            refusal = refusal or error
    if refusal and not conversions:
        raise refusal
    if argument.kind == "any" and not numbers.shape:
        plain = [_Conversion(numbers.values[0])]
        return conversions + plain if argument.required else plain + conversions
    return conversions


def _convert_tensor(
    what: str, argument: Argument, tensor: torch.Tensor, weights: torch.dtype | None
) -> list[_Conversion]:
    def cast(dtype: torch.dtype) -> _Conversion:
        if dtype == tensor.dtype:
            return _Conversion(tensor)
        value = round_floats(tensor, dtype, what) if dtype.is_floating_point else tensor.to(dtype)
        return _Conversion(value, f"{what} was cast from {dtype_name(tensor.dtype)} to {dtype_name(dtype)}.")

    expected = argument.dtype
    if expected is None:
        if tensor.dtype != torch.float64 or weights == torch.float64:
            return [_Conversion(tensor)]
        return [cast(weights), _Conversion(tensor)] if weights else [_Conversion(tensor)]
    # NumPy makes float64 unless told otherwise, and on Windows made int32.
    numpy_default = (tensor.dtype == torch.float64 and expected.is_floating_point) or (
        tensor.dtype == torch.int32 and expected == torch.int64
    )
    if tensor.dtype != expected and not numpy_default:
        raise invalid_inputs(
            f"{what} must be {dtype_name(expected)}, but {dtype_name(tensor.dtype)} came.",
            f"The model takes {describe(argument)}.",
            Code.WRONG_DTYPE,
        )
    return [cast(expected)]


def _check_shape(argument: Argument, shape: tuple[int, ...]) -> None:
    expected = argument.shape
    if expected is None or (
        len(expected) == len(shape)
        and all(want in (None, got) for want, got in zip(expected, shape, strict=True))
    ):
        return
    hint = "Export the model with dynamic_shapes for the sizes that should vary."
    if len(shape) < len(expected):
        hint = "Is the batch axis missing? In JSON the outer list holds the inputs, and is no axis."
    raise invalid_inputs(
        f"The model takes {describe(argument)}, but an input of shape {list(shape)} came.",
        hint,
        Code.WRONG_SHAPE,
    )

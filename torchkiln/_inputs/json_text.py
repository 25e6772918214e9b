"""Read inputs from JSON."""

import itertools
import json
import math
import re
from collections import Counter
from typing import Any

import numpy as np

from torchkiln._dtypes import BY_DATATYPE
from torchkiln._errors import TorchKilnError
from torchkiln._inputs.entries import (
    DTYPES,
    InputEntry,
    Numbers,
    SuppliedInputs,
    check_shape,
    invalid_inputs,
)
from torchkiln._schemas.options import Limits

_FORM = 'Send a list with one entry for each input, or an object by name: {"x": [[1, 2], [3, 4]]}.'
_NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_TENSOR_KEYS = {"name", "dtype", "shape", "data"}
_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?', re.DOTALL)


def read_json(text: str, limits: Limits) -> SuppliedInputs:
    limits.check_json_depth("The inputs' JSON", _depth(text))
    try:
        document = json.loads(text, object_pairs_hook=_refuse_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise invalid_inputs(f"The inputs are not valid JSON: {error}.", _FORM) from None
    if isinstance(document, dict) and _is_inference_request(document):
        document = [_from_inference_input(entry) for entry in document["inputs"]]
    if isinstance(document, dict) and "data" in document and isinstance(document.get("dtype"), str):
        document = [document]
    if isinstance(document, dict):
        return SuppliedInputs(
            tuple(_entry(name, f"Input {name!r}", value, limits) for name, value in document.items())
        )
    return SuppliedInputs(
        tuple(_entry(None, f"Input {i}", value, limits) for i, value in enumerate(document))
    )


def _is_inference_request(document: dict[str, Any]) -> bool:
    """Whether this is the body of a request to /v2/models/NAME/infer."""
    inputs = document.get("inputs")
    return isinstance(inputs, list) and any(isinstance(each, dict) and "datatype" in each for each in inputs)


def _from_inference_input(entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict) or not {"datatype", "data"} <= entry.keys():
        raise invalid_inputs(
            f'An inference input needs a "datatype" and its "data", but one is {entry!r:.100}.',
            "Data in binary form or in shared memory cannot be read from a file.",
        )
    dtype = next((each.name for name, each in BY_DATATYPE.items() if name == entry["datatype"]), None)
    if dtype is None:
        raise invalid_inputs(
            f"An input has the datatype {entry['datatype']!r:.60}; expected {', '.join(BY_DATATYPE)}."
        )
    return {key: entry[key] for key in entry.keys() & _TENSOR_KEYS} | {"dtype": dtype}


def _depth(text: str) -> int:
    """The nesting depth, found without parsing, since the parser recurses."""
    characters = np.frombuffer(_STRING.sub("", text).encode(), np.uint8)
    brackets = characters[np.isin(characters, list(b"[]{}"))]
    return int(np.where(np.isin(brackets, list(b"[{")), 1, -1).cumsum().max(initial=0))


def _refuse_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise invalid_inputs(
                f"The inputs' JSON gives the key {key!r} {count} times.", "Keep one of them."
            )
    return dict(pairs)


def _entry(name: str | None, what: str, value: Any, limits: Limits) -> InputEntry:
    if value is None:
        return InputEntry(name, None)
    if not isinstance(value, dict):
        return InputEntry(name, _numbers(what, value, limits))
    if "data" not in value or value.keys() - _TENSOR_KEYS:
        raise invalid_inputs(
            f'{what} must be nested lists or an object with "dtype", "shape" and "data", '
            f"but has the keys {list(value)!s:.200}.",
            _FORM,
        )
    if name is None and isinstance(value.get("name"), str):
        name = value["name"]
    numbers = _numbers(what, value["data"], limits)
    if "shape" in value:
        numbers = _reshaped(what, numbers, value["shape"])
    if "dtype" not in value:
        return InputEntry(name, numbers)
    dtype = DTYPES.get(str(value["dtype"]).removeprefix("torch."))
    if dtype is None:
        raise invalid_inputs(
            f"{what} has the dtype {value['dtype']!r:.60}; the known ones are {', '.join(DTYPES)}."
        )
    return InputEntry(name, numbers.to(dtype, what))


def _reshaped(what: str, numbers: Numbers, shape: Any) -> Numbers:
    if isinstance(shape, list):
        shape = [int(size) if isinstance(size, float) and size.is_integer() else size for size in shape]
    if not isinstance(shape, list) or any(type(size) is not int for size in shape):
        raise invalid_inputs(f"{what} must have a list of whole numbers as its shape, but has {shape!r:.60}.")
    check_shape(what, tuple(shape))
    if math.prod(shape) != len(numbers.values):
        raise invalid_inputs(
            f"{what} has the shape {shape}, which takes {math.prod(shape):,} values, "
            f"but its data has {len(numbers.values):,}."
        )
    if len(numbers.shape) > 1 and numbers.values and list(numbers.shape) != shape:
        raise invalid_inputs(
            f"{what} has the shape {shape}, but its data is nested as {list(numbers.shape)}."
        )
    return Numbers(tuple(shape), numbers.values)


def _numbers(what: str, nested: Any, limits: Limits) -> Numbers:
    shape: list[int] = []
    level = [nested]
    while list in (kinds := set(map(type, level))):
        if len(kinds) > 1 or len(set(map(len, level))) > 1:
            raise _ragged(what, level, len(shape))
        shape.append(len(level[0]))
        level = list(itertools.chain.from_iterable(level))
    check_shape(what, tuple(shape))
    limits.check_tensor(what, 4 * len(level))
    if not kinds <= {bool, int, float}:
        level = [_number(what, value) for value in level]
    return Numbers(tuple(shape), level)


def _number(what: str, value: Any) -> bool | int | float:
    if isinstance(value, int | float):
        return value
    if isinstance(value, str) and value in _NON_FINITE:
        return _NON_FINITE[value]
    raise invalid_inputs(
        f"{what} holds {json.dumps(value):.60}, where a number was expected.",
        'Write numbers without quotes. The only strings are "NaN", "Infinity" and "-Infinity".',
    )


def _ragged(what: str, level: list[Any], axis: int) -> TorchKilnError:
    found = dict.fromkeys(
        f"a list of {len(item)}" if isinstance(item, list) else "a single value" for item in level
    )
    first, second, *_ = found
    return invalid_inputs(f"{what} is ragged: along axis {axis} it has both {first} and {second}.", _FORM)

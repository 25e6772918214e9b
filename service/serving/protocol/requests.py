"""Parses an inference request, and validates it against the model's inputs and outputs."""

import codecs
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, StrictBool, StrictInt, ValidationError

from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.served import ANY_SIZE, TensorSpec
from torchkiln.service.core.schemas import ModelInterface
from torchkiln.service.serving.protocol import numbers
from torchkiln.service.serving.protocol.large_json import MAX_REST_BYTES, PIECE_BYTES, cut_arrays
from torchkiln.service.serving.tensors import RawTensor, admits, byte_size, expectation, listed

_MAX_ELEMENTS = 2**48  # even where another size is 0
# Parameters of extensions that we lack. To ignore one would give another answer than was asked for.
_REFUSED = {
    "shared_memory_region": "shared memory",
    "classification": "classification",
    "sequence_id": "sequences",
}

_Size = Annotated[StrictInt, Field(ge=0, lt=2**63)]


class Parameters(BaseModel):
    """Any other is ignored."""

    binary_data_size: _Size | None = Field(default=None, description="An input's bytes, after the JSON.")
    binary_data: StrictBool | None = Field(default=None, description="Give this output as bytes.")
    binary_data_output: StrictBool = Field(default=False, description="Give every output as bytes.")
    shared_memory_region: Any = Field(default=None, description="Refused.")
    classification: Any = Field(default=None, description="Refused.")
    sequence_id: Any = Field(default=None, description="Refused.")


class RequestInput(BaseModel):
    name: str
    shape: tuple[_Size, ...] = Field(max_length=64)
    datatype: str
    parameters: Parameters | None = None
    data: Any = Field(default=None, description="Row-major: flat, or nested as `shape`.")


class RequestOutput(BaseModel):
    name: str
    parameters: Parameters | None = None


class InferenceRequest(BaseModel):
    id: str | None = None
    parameters: Parameters | None = None
    inputs: list[RequestInput] = Field(fail_fast=True)
    outputs: list[RequestOutput] | None = Field(default=None, fail_fast=True, description="Default: all.")


@dataclass(frozen=True, slots=True)
class ParsedRequest:
    """A valid request. `inputs` are in the model's order; `outputs` are (index, is binary) pairs."""

    id: str | None
    inputs: list[RawTensor]
    outputs: list[tuple[int, bool]]
    spans: list[slice] | None  # of the inputs in the body, if all are binary


def read_request(body: bytes, json_bytes: int | None, interface: ModelInterface) -> ParsedRequest:
    """Parses an HTTP body. `json_bytes` is the header Inference-Header-Content-Length."""
    with as_bad_input(interface):
        if json_bytes == 0:
            every = [(number, True) for number in range(len(interface.outputs))]
            return ParsedRequest(None, [_raw_input(memoryview(body), interface.inputs)], every, [slice(None)])
        if json_bytes is not None and json_bytes > len(body):
            raise ValueError(
                f"Inference-Header-Content-Length is {json_bytes:,}, but the body has {len(body):,} bytes"
            )
        text = body[:json_bytes]
        return checked_request(_parse(text, json_bytes), memoryview(body), len(text), interface)


def checked_request(
    request: InferenceRequest, body: memoryview, start: int, interface: ModelInterface
) -> ParsedRequest:
    """Raises `ValueError` unless the request fits the model. Binary tensors begin at `start` in `body`."""
    parts: list[InferenceRequest | RequestInput | RequestOutput] = [request, *request.inputs]
    for part in (*parts, *(request.outputs or ())):
        for name, extension in _REFUSED.items() if part.parameters else ():
            if getattr(part.parameters, name):
                raise ValueError(
                    f"The parameter {name} came, but this server has no extension for {extension}"
                )
    inputs, spans = _inputs(request.inputs, body, start, interface.inputs)
    return ParsedRequest(request.id, inputs, _outputs(request, interface.outputs), spans)


@contextmanager
def as_bad_input(interface: ModelInterface) -> Iterator[None]:
    """Turns a `ValueError` into the error for a request that does not fit, with what the model expects."""
    try:
        yield
    except ValueError as error:
        raise TorchKilnError(
            f"{_finding(error)}. {expectation(interface.inputs)}",
            code=Code.BAD_INPUT,
            hint="GET /v2/models/{name} gives the model's inputs and outputs.",
            status=400,
        ) from None


def _finding(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors(include_input=False)[0]
    return f"The request's {'.'.join(map(str, problem['loc'])) or 'body'} cannot be used: {problem['msg']}"


def _parse(text: bytes, json_bytes: int | None) -> InferenceRequest:
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = text.decode("utf-16", errors="replace").encode()
    try:
        text, arrays = cut_arrays(text) if len(text) > PIECE_BYTES else (text, {})
        request = InferenceRequest.model_validate_json(text.removeprefix(codecs.BOM_UTF8))
    except ValueError as error:
        unmarked = json_bytes is None and b"binary_data_size" in text[:MAX_REST_BYTES]
        advice = " (binary tensors need the header Inference-Header-Content-Length)" * unmarked
        raise ValueError(_finding(error) + advice) from None
    for each in request.inputs if arrays else ():
        if isinstance(each.data, str):
            each.data = arrays.get(each.data, each.data)
    return request


def _inputs(
    given: list[RequestInput], body: memoryview, start: int, specs: Sequence[TensorSpec]
) -> tuple[list[RawTensor], list[slice] | None]:
    by_name = {spec.name: spec for spec in specs}
    tensors: dict[str, RawTensor] = {}
    spans: dict[str, slice] = {}
    for each in given:
        if each.name not in by_name:
            raise ValueError(f"The model has no input named {each.name[:100]!r}")
        if each.name in tensors:
            raise ValueError(f"The input {each.name!r} came twice")
        size = each.parameters.binary_data_size if each.parameters else None
        try:
            tensors[each.name] = _tensor(each, by_name[each.name], size, body[start:])
        except ValueError as finding:
            raise ValueError(f"The input {each.name!r} {finding}") from None
        if size is not None:
            spans[each.name] = slice(start, start + size)
            start += size
    if missing := [repr(name) for name in by_name if name not in tensors]:
        raise ValueError(f"The request lacks {', '.join(missing)}")
    if extra := len(body) - start:
        raise ValueError(f"The body has {extra:,} bytes more than its inputs' binary_data_size add up to")
    all_binary = len(spans) == len(specs)
    return [tensors[name] for name in by_name], [spans[name] for name in by_name] if all_binary else None


def _tensor(given: RequestInput, spec: TensorSpec, size: int | None, binary: memoryview) -> RawTensor:
    shape = given.shape
    if given.datatype != spec.datatype:
        raise ValueError(f"has the datatype {given.datatype[:20]!r}, not {spec.datatype}")
    if not admits(spec, shape) or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise ValueError(f"has the shape {list(shape)}")
    if (size is None) == (given.data is None):
        raise ValueError("needs either `data` or the parameter `binary_data_size`, and not both")
    if size is None:
        return RawTensor(shape, numbers.to_bytes(given.data, spec.datatype, shape))
    if size != (needed := byte_size(spec, shape)):
        raise ValueError(
            f"has a binary_data_size of {size}, but {spec.datatype} {list(shape)} is {needed} bytes"
        )
    if size > len(binary):
        raise ValueError(f"needs {size} bytes, but only {len(binary)} are left in the body")
    return RawTensor(shape, binary[:size])


def _raw_input(data: memoryview, specs: Sequence[TensorSpec]) -> RawTensor:
    """A body with no JSON is the only input's bytes, whose count gives the one size that may vary."""
    if len(specs) != 1 or specs[0].shape.count(ANY_SIZE) > 1:
        raise ValueError("A body with no JSON suits only a model with one input and at most one dynamic size")
    spec = specs[0]
    free = len(data) // (abs(byte_size(spec, spec.shape)) or 1)
    shape = tuple(free if size == ANY_SIZE else size for size in spec.shape)
    if byte_size(spec, shape) != len(data):
        raise ValueError(f"The body's {len(data)} bytes do not make up the input {spec.name!r}")
    return RawTensor(shape, data)


def _outputs(request: InferenceRequest, specs: Sequence[TensorSpec]) -> list[tuple[int, bool]]:
    all_binary = request.parameters is not None and request.parameters.binary_data_output
    if not request.outputs:
        return [(number, all_binary) for number in range(len(specs))]
    numbered = {spec.name: number for number, spec in enumerate(specs)}
    wanted: dict[int, bool] = {}
    for each in request.outputs:
        if each.name not in numbered:
            raise ValueError(f"The model has no output named {each.name[:100]!r}: it gives {listed(specs)}")
        if numbered[each.name] in wanted:
            raise ValueError(f"The output {each.name!r} was asked for twice")
        binary = each.parameters.binary_data if each.parameters else None
        wanted[numbered[each.name]] = all_binary if binary is None else binary
    return list(wanted.items())


def refuse_load_parameters(names: Collection[str]) -> None:
    if names:
        raise TorchKilnError(
            f"A model is loaded as it was put, but the parameter {min(names)[:60]!r} came.",
            code=Code.INVALID_REQUEST,
            hint="To change a model or its options, PUT /v1/models/{name}, which checks its parity.",
            status=400,
        )

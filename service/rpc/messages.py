"""Converts gRPC inference messages to and from the forms that HTTP requests take."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tritonclient.grpc import service_pb2

from torchkiln.service.core.schemas import ModelInterface
from torchkiln.service.serving.deployment import Deployment
from torchkiln.service.serving.protocol.numbers import CHUNK_VALUES, LazyValues, check_count
from torchkiln.service.serving.protocol.requests import (
    InferenceRequest,
    ParsedRequest,
    as_bad_input,
    checked_request,
)
from torchkiln.service.serving.tensors import RawTensor, Shape

_MAX_PARTS = 10_000  # inputs, outputs or sizes; no model has more


@dataclass(frozen=True)
class _Contents(LazyValues):
    values: Sequence[Any]

    def chunks(self, shape: Shape) -> Iterator[list[Any]]:
        check_count(len(self.values), shape)
        for start in range(0, len(self.values), CHUNK_VALUES):
            yield list(self.values[start : start + CHUNK_VALUES])


def read_request(message: Any, interface: ModelInterface) -> ParsedRequest:
    with as_bad_input(interface):
        raw = list(_bounded(message.raw_input_contents))
        if raw and len(raw) != len(message.inputs):
            raise ValueError(
                f"The request has {len(message.inputs)} inputs, but {len(raw)} raw_input_contents"
            )
        request = InferenceRequest.model_validate(
            {
                "parameters": _parameters(message),
                "inputs": [
                    _input(each, raw[at] if raw else None) for at, each in enumerate(_bounded(message.inputs))
                ],
                "outputs": [
                    {"name": each.name, "parameters": _parameters(each)} for each in _bounded(message.outputs)
                ],
            }
        )
        return checked_request(request, memoryview(b"".join(raw)), 0, interface)


def write_reply(
    model: Deployment, request_id: str, request: ParsedRequest, outputs: Sequence[RawTensor]
) -> Any:
    """Outputs are always raw, as Triton's are."""
    record = model.record
    reply = service_pb2.ModelInferResponse(
        model_name=record.name, model_version=str(record.version), id=request_id
    )
    for number, _ in request.outputs:
        spec, tensor = model.interface.outputs[number], outputs[number]
        reply.outputs.add(name=spec.name, datatype=spec.datatype, shape=tensor.shape)
        reply.raw_output_contents.append(bytes(tensor.data))
    return reply


def _input(tensor: Any, raw: bytes | None) -> dict[str, Any]:
    filled = [values for _, values in tensor.contents.ListFields()]
    if len(filled) + (raw is not None) > 1:
        raise ValueError(f"The input {tensor.name[:100]!r} has its values in more than one field")
    return {
        "name": tensor.name,
        "datatype": tensor.datatype,
        "shape": list(_bounded(tensor.shape)),
        "parameters": _parameters(tensor) | {"binary_data_size": None if raw is None else len(raw)},
        "data": _Contents(filled[0] if filled else []) if raw is None else None,
    }


def _parameters(part: Any) -> dict[str, Any]:
    given = {name: part.parameters[name].ListFields() for name in _bounded(part.parameters)}
    return {name: fields[0][1] for name, fields in given.items() if fields}


def _bounded(repeated: Any) -> Any:
    if len(repeated) > _MAX_PARTS:
        raise ValueError(f"The request has a list of {len(repeated):,} items besides its inputs' values")
    return repeated

"""Writes the reply to an inference request."""

import math
from collections.abc import Sequence

from pydantic_core import to_json

from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.served import TensorSpec
from torchkiln.service.serving.protocol import numbers
from torchkiln.service.serving.protocol.requests import ParsedRequest
from torchkiln.service.serving.tensors import RawTensor

JSON_BYTES = b"inference-header-content-length"

_MAX_JSON_ELEMENTS = 2**24  # each takes up to 25 bytes


def content_headers(json_bytes: int | None) -> list[tuple[bytes, bytes]]:
    if json_bytes is None:
        return [(b"content-type", b"application/json")]
    return [(b"content-type", b"application/octet-stream"), (JSON_BYTES, b"%d" % json_bytes)]


def write_reply(
    name: str, version: int, request: ParsedRequest, specs: Sequence[TensorSpec], outputs: Sequence[RawTensor]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow that."""
    reply = {"model_name": name, "model_version": str(version)}
    pieces = [to_json(reply if request.id is None else {"id": request.id} | reply)[:-1], b',"outputs":[']
    binary = []
    for position, (number, is_binary) in enumerate(request.outputs):
        spec, tensor = specs[number], outputs[number]
        described = to_json({"name": spec.name, "datatype": spec.datatype, "shape": tensor.shape})
        pieces.append(b"," * bool(position) + described[:-1])
        if is_binary:
            pieces.append(b',"parameters":{"binary_data_size":%d}}' % len(tensor.data))
            binary.append(tensor.data)
        else:
            _check_size(spec, tensor)
            pieces += [b',"data":', *numbers.to_json_list(tensor.data, spec.datatype), b"}"]
    pieces.append(b"]}")
    return b"".join([*pieces, *binary]), sum(map(len, pieces)) if binary else None


def _check_size(spec: TensorSpec, tensor: RawTensor) -> None:
    if math.prod(tensor.shape) > _MAX_JSON_ELEMENTS:
        raise TorchKilnError(
            f"{spec.name} is {list(tensor.shape)}, but JSON may have {_MAX_JSON_ELEMENTS:,} elements.",
            code=Code.LIMIT_EXCEEDED,
            stage="run",
            hint='Ask for it as binary, with the request\'s "parameters": {"binary_data_output": true}.',
        )

"""Writes the reply to an inference request."""

import math
from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.served import TensorSpec
from torchkiln.service.serving.protocol import numbers
from torchkiln.service.serving.protocol.requests import ParsedRequest
from torchkiln.service.serving.tensors import RawTensor

JSON_BYTES = b"inference-header-content-length"

_MAX_JSON_ELEMENTS = 2**24  # each is a Python object on its way


def content_headers(json_bytes: int | None) -> list[tuple[bytes, bytes]]:
    if json_bytes is None:
        return [(b"content-type", b"application/json")]
    return [(b"content-type", b"application/octet-stream"), (JSON_BYTES, b"%d" % json_bytes)]


def write_reply(
    name: str, version: int, request: ParsedRequest, specs: Sequence[TensorSpec], outputs: Sequence[RawTensor]
) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if binary tensors follow that."""
    described, binary = [], []
    for number, is_binary in request.outputs:
        spec, tensor = specs[number], outputs[number]
        output: dict[str, Any] = {"name": spec.name, "datatype": spec.datatype, "shape": tensor.shape}
        if is_binary:
            output["parameters"] = {"binary_data_size": len(tensor.data)}
            binary.append(tensor.data)
        else:
            _check_size(spec, tensor)
            output["data"] = numbers.to_list(tensor.data, spec.datatype)
        described.append(output)
    reply = {"model_name": name, "model_version": str(version), "outputs": described}
    text = to_json(reply if request.id is None else {"id": request.id} | reply, inf_nan_mode="strings")
    return (b"".join([text, *binary]), len(text)) if binary else (text, None)


def _check_size(spec: TensorSpec, tensor: RawTensor) -> None:
    if math.prod(tensor.shape) > _MAX_JSON_ELEMENTS:
        raise TorchKilnError(
            f"{spec.name} is {list(tensor.shape)}, but JSON may have {_MAX_JSON_ELEMENTS:,} elements.",
            code=Code.LIMIT_EXCEEDED,
            stage="run",
            hint='Ask for it as binary, with the request\'s "parameters": {"binary_data_output": true}.',
        )

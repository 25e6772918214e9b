"""One call of a served model, by the Open Inference Protocol with binary tensors."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from torchkiln._client.connection import Connection
from torchkiln._client.parts import as_array
from torchkiln._client.replies import Reply
from torchkiln._dtypes import BY_DATATYPE, BY_NAME
from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.served import TensorSpec

_JSON_BYTES = "Inference-Header-Content-Length"


class _Answer(Reply):
    outputs: list[TensorSpec]


def infer(connection: Connection, path: str, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
    if not isinstance(inputs, Mapping):
        raise TorchKilnError(
            f"Expected the inputs by name, got a {type(inputs).__name__}.",
            code=Code.INVALID_INPUTS,
            hint='Pass a dict, as in {"x": array}. list_models() gives the names.',
        )
    described, contents = [], []
    for name, value in inputs.items():
        datatype, array = _encoded(name, value)
        size = {"binary_data_size": array.nbytes}
        described.append({"name": name, "datatype": datatype, "shape": array.shape, "parameters": size})
        contents.append(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    text = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
    response = connection.request(
        "POST", path, content=b"".join([text, *contents]), headers={_JSON_BYTES: str(len(text))}
    )
    outputs = {}
    try:
        start = int(response.headers.get(_JSON_BYTES, len(response.content)))
        for spec in connection.parse(_Answer, response, start).outputs:
            stored = np.ndarray(spec.shape, BY_DATATYPE[spec.datatype].numpy, response.content, start)
            start += stored.nbytes
            outputs[spec.name] = _widened(stored) if spec.datatype == "BF16" else stored.copy()
    except (TypeError, ValueError):
        raise connection.foreign(response) from None
    return outputs


def _encoded(name: str, value: Any) -> tuple[str, NDArray[Any]]:
    if str(getattr(value, "dtype", "")).endswith("bfloat16"):  # PyTorch's, or that of ml_dtypes.
        wide = as_array(name, value.float() if hasattr(value, "float") else value.astype(np.float32))
        return "BF16", np.asarray(wide.view(np.uint32) >> 16, np.uint16)
    array = as_array(name, value)
    known = BY_NAME.get(array.dtype.name)  # of any other, the server says what the model expects
    return known.datatype if known else array.dtype.name.upper(), array


def _widened(bits: NDArray[Any]) -> NDArray[Any]:
    """NumPy lacks bfloat16, and float32 holds each of its values."""
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)

"""Large JSON is read piece by piece, to the same result as when it is parsed whole."""

import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchkiln._errors import TorchKilnError
from torchkiln._schemas.served import TensorSpec
from torchkiln.service.core.schemas import ModelInterface
from torchkiln.service.serving.protocol import large_json, numbers
from torchkiln.service.serving.protocol.requests import read_request

PADDING = b" " * (large_json.PIECE_BYTES + 1)


def read(shape, data, before=b"", after=b""):
    spec = TensorSpec(name="x", datatype="FP32", shape=(-1,) * len(shape))
    interface = ModelInterface(inputs=[spec], outputs=[], stateful=False, max_rows=0)
    tensor = b'{"data" : %s, "name": "x", "datatype": "FP32", "shape": %s}' % (
        data,
        json.dumps(shape).encode(),
    )
    body = b'{%s"id": "\\"data\\": [", "inputs": [%s]}%s' % (before, tensor, after)
    return read_request(body, None, interface).inputs[0].data


def outcome(*request, **parts):
    try:
        return read(*request, **parts)
    except TorchKilnError as error:
        return error.status


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.lists(st.integers(0, 3), max_size=3), st.booleans(), st.sampled_from([None, 1]), st.data())
def test_pieces_give_what_the_whole_gives(shape, flat, indent, data):
    array = np.arange(np.prod(shape)).reshape(shape) / 4
    text = json.dumps((array.ravel() if flat else array).tolist(), indent=indent).encode()
    if damaged := data.draw(st.booleans()):
        at = data.draw(st.integers(0, len(text)))
        new = data.draw(st.sampled_from([b"", b"[", b"]", b",", b"7", b"[]", b'"NaN"', b"null", b"],["]))
        text = text[:at] + new + text[at + data.draw(st.integers(0, 3)) :]
    whole = outcome(shape, text)
    assert damaged or whole == array.astype(np.float32).tobytes()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_json, "PIECE_BYTES", data.draw(st.integers(1, 12)))
        assert outcome(shape, text, after=PADDING) == whole


@pytest.mark.parametrize(
    ("shape", "row", "before", "finding"),
    [
        ([1, 4], b"1", False, "has 2,000,000 values"),
        ([1, 4], b"[1]", False, "neither flat nor nested"),
        ([1, 4], b"1", True, "over 2 MB of JSON besides"),
        ([2_000_000], b"1", False, None),
    ],
)
def test_memory_is_in_proportion_to_the_body(shape, row, before, finding):
    data = b"[%s]" % b",".join([row] * 2_000_000)
    request = (shape, b"[1, 2, 3, 4]", b'"other": %s,' % data) if before else (shape, data)
    tracemalloc.start()
    try:
        if finding:
            with pytest.raises(TorchKilnError, match=finding):
                read(*request)
        else:
            assert np.frombuffer(read(*request), np.float32).sum() == 2_000_000
        assert tracemalloc.get_traced_memory()[1] < 6 * len(data)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("count", [0, 1, numbers.CHUNK_VALUES, 2 * numbers.CHUNK_VALUES + 1])
def test_a_reply_is_written_in_pieces(count):
    values = np.arange(count, dtype=np.int32)
    assert json.loads(b"".join(numbers.to_json_list(values.tobytes(), "INT32"))) == values.tolist()

import gzip
import io
import json
import pickle
import zipfile
from argparse import Namespace

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from torchkiln import TorchKilnError
from torchkiln._inputs.entries import DTYPES, Numbers
from torchkiln._inputs.files import read_inputs
from torchkiln._parity.values import inline_output
from torchkiln._schemas.options import Limits

quick = settings(derandomize=True, max_examples=40, deadline=None, database=None)
SHAPES = arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3)
ARRAYS = arrays.arrays(st.sampled_from([name for name in DTYPES if name != "bfloat16"]), SHAPES)


def written(save, *args, **kwargs):
    stream = io.BytesIO()
    save(stream, *args, **kwargs)
    return stream.getvalue()


def torch_saved(value, **kwargs):
    return written(lambda stream: torch.save(value, stream, **kwargs))


def as_json(array):
    return json.dumps([inline_output("x", torch.from_numpy(array)).model_dump()])


WRITERS = {
    "npy": lambda array: written(np.save, array),
    "npy, Fortran order": lambda array: written(np.save, array.copy(order="F")),
    "npy, big-endian": lambda array: written(np.save, array.astype(array.dtype.newbyteorder(">"))),
    "npz": lambda array: written(np.savez, array),
    "npz, compressed": lambda array: written(np.savez_compressed, x=array),
    "safetensors": lambda array: safetensors.torch.save({"x": torch.from_numpy(array)}),
    "tensor": lambda array: torch_saved(torch.from_numpy(array)),
    "dict": lambda array: torch_saved({"x": torch.from_numpy(array)}),
    "legacy tuple": lambda array: torch_saved(
        (torch.from_numpy(array),), _use_new_zipfile_serialization=False
    ),
    "JSON": lambda array: as_json(array).encode(),
    "JSON with a mark": lambda array: as_json(array).encode("utf-8-sig"),
    "JSON in UTF-16": lambda array: ("\ufeff\r\n" + as_json(array)).encode("utf-16-be"),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("inputs") / "misnamed.safetensors"

    def read(content, **limits):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_inputs(path, Limits(**limits)).entries

    return read


@pytest.mark.parametrize("form", WRITERS)
@quick
@given(array=ARRAYS)
def test_every_format_gives_back_what_was_saved(read, form, array):
    (entry,) = read(WRITERS[form](array))
    torch.testing.assert_close(entry.value, torch.from_numpy(array), rtol=0, atol=0, equal_nan=True)


@quick
@given(array=ARRAYS.filter(np.size))
def test_nested_lists_give_back_what_was_saved(read, array):
    (entry,) = read(json.dumps({"x": array.tolist()}))
    expected = torch.from_numpy(array)
    torch.testing.assert_close(entry.value.to(expected.dtype, "x"), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("form", WRITERS)
@quick
@given(place=st.floats(0, 0.999), byte=st.integers(0, 255))
def test_damage_is_read_or_refused_and_truncation_is_refused(read, form, place, byte):
    content = WRITERS[form](np.arange(6, dtype=np.float32).reshape(2, 3))
    cut = int(place * len(content))
    with pytest.raises(TorchKilnError):
        read(content[:cut])
    try:
        read(content[:cut] + bytes([byte]) + content[cut + 1 :], max_tensor_mb=1, max_unpacked_mb=1)
    except TorchKilnError as error:
        assert error.status in (413, 422)


DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["NaN", "int8", "float16", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["dtype", "shape", "data", "name"]), inner)
    ),
    max_leaves=8,
)


@settings(quick, max_examples=300)
@given(document=st.lists(DOCUMENTS, max_size=2))
def test_any_json_is_read_or_refused_in_our_own_words(read, document):
    try:
        entries = read(json.dumps(document))
    except TorchKilnError as error:
        assert error.__cause__ is None
    else:
        assert len(entries) == len(document)
        assert all(isinstance(entry.value, Numbers | torch.Tensor | None) for entry in entries)


def zipped(name, content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr(name, content)
    return stream.getvalue()


HUGE_HEADER = written(
    np.lib.format.write_array_header_1_0, {"descr": "<f4", "fortran_order": False, "shape": (2**40,)}
)
REFUSALS = {
    "is empty": b"",
    "no known format.*hello": "hello\n",
    "is CSV": "1,2,3\n",
    "is CSV, which": "größe;wert\r\n1,5;2\r\n".encode("utf-8-sig"),
    "is CSV, which gives": "1.5\n2e-3\n",
    "a PNG image": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
    "a JPEG image": b"\xff\xd8\xff\xe0\0\x10JFIF",
    "a gzip file": gzip.compress(b"[[1]]"),
    "datatype 'BYTES'": '{"inputs": [{"name": "x", "datatype": "BYTES", "shape": [1], "data": ["a"]}]}',
    "needs a .datatype. and its .data.": '{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1]}]}',
    "not valid JSON.*line 2": "[1,\n2,]",
    "ragged: along axis 1 it has both a list of 2 and a list of 1": "[[[1, 2], [3]]]",
    'holds "1,5", where a number': '[["1,5"]]',
    "holds null": "[[1, null]]",
    "key 'x' 2 times": '{"x": 1, "x": 2}',
    "takes 6 values, but its data has 2": '[{"shape": [2, 3], "data": [1, 2]}]',
    "nested as .1, 2.": '[{"shape": [2, 1], "data": [[1, 2]]}]',
    "uint8.*holds 256": '[{"dtype": "uint8", "data": [256]}]',
    "int64.*holds 1.5": '[{"dtype": "int64", "data": [1.5]}]',
    "too large for float16": '[{"dtype": "float16", "data": [1e9]}]',
    "must be UTF-8": '{"é": 1}'.encode("latin-1"),
    "dtype object": written(np.savez, np.array([{}])),
    "dtype complex64": torch_saved(torch.zeros(1, dtype=torch.complex64)),
    "dense tensor": torch_saved(torch.eye(2).to_sparse()),
    "holds a argparse.Namespace": torch_saved(Namespace()),
    "pickle": pickle.dumps([1.0]),
    "zip of other things, such as 'notes.txt'": zipped("notes.txt", "hello"),
    "holds a model": zipped("model/archive_format", "pt2"),
    "truncated: float32.1099511627776.": HUGE_HEADER,
}


@pytest.mark.parametrize("said", REFUSALS)
def test_a_refusal_names_its_cause(read, said):
    with pytest.raises(TorchKilnError, match=said):
        read(REFUSALS[said])


@pytest.mark.parametrize(
    ("limit", "content"),
    [
        ("max_unpacked_mb", lambda: written(np.savez_compressed, np.zeros(2**20))),
        ("max_tensor_mb", lambda: HUGE_HEADER),
        ("max_tensor_mb", lambda: torch_saved(torch.zeros(1).expand(2**40))),
        ("max_tensor_mb", lambda: safetensors.torch.save({"x": torch.zeros(2**20)})),
        ("max_json_depth", lambda: "[" * 100_000),
    ],
)
def test_a_limit_is_named_with_its_setting(read, limit, content):
    with pytest.raises(TorchKilnError, match=f"limit of 2 set by TORCHKILN_{limit.upper()}") as caught:
        read(content(), **{limit: 2})
    assert caught.value.status == 413


def test_whole_numbers_may_be_written_with_a_point(read):
    (entry,) = read('[{"dtype": "int64", "shape": [2.0], "data": [1.0, 2e3]}]')
    assert entry.value.tolist() == [1, 2000]


def test_an_inference_request_is_an_inputs_file(read):
    ids = {"name": "ids", "datatype": "INT32", "shape": [2, 1], "data": [3, 4], "parameters": {}}
    x = {"name": "x", "datatype": "FP16", "shape": [1, 2], "data": [[0.5, 2]]}
    entries = read(json.dumps({"id": "7", "inputs": [ids, x], "outputs": [{"name": "output_0"}]}))
    assert [(entry.name, entry.value.dtype, entry.value.tolist()) for entry in entries] == [
        ("ids", torch.int32, [[3], [4]]),
        ("x", torch.float16, [[0.5, 2]]),
    ]


def test_brackets_in_a_name_are_not_depth(read):
    assert read(r'{"a\"[[[[": [1]}', max_json_depth=2)[0].name == 'a"[[[['

"""The Open Inference Protocol, through the unmodified Triton client and as raw HTTP."""

import gzip
import http.client
import json
import socket

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.service.server import refusal
from tests.service.serving.clients import as_array, connect, described, exported, serve, triton_input

ROWS = {0: torch.export.Dim("rows", max=8)}
DTYPES = {
    "BOOL": torch.bool,
    "UINT8": torch.uint8,
    "INT8": torch.int8,
    "INT16": torch.int16,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "FP16": torch.float16,
    "BF16": torch.bfloat16,
    "FP32": torch.float32,
    "FP64": torch.float64,
}
EXPECTS = "The model expects 'x' (FP32 [-1, 3]), 'ids' (INT64 [-1])"


class Pair(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(5, 3)

    def forward(self, x, ids):
        return x + self.table(ids), ids * 2


class Flips(torch.nn.Module):
    def forward(self, *args):
        return *(each.flip(0) for each in args), None, args[0].shape[0]


@pytest.fixture(scope="module")
def pair(server):
    model = Pair()
    serve(server, "pair", exported(model, torch.randn(2, 3), torch.tensor([0, 4]), dynamic=ROWS))
    yield model
    server.client.delete("/v1/models/pair")


@pytest.fixture(scope="module")
def flips(server):
    tensors = [torch.tensor([0, 1.5, 3, 100]).to(dtype) for dtype in DTYPES.values()]
    serve(server, "flips", exported(Flips(), *tensors))
    yield tensors
    server.client.delete("/v1/models/flips")


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


def x_input(**changes):
    return {"name": "x", "datatype": "FP32", "shape": [1, 3], "data": [1, 2, 3]} | changes


def ids_input(**changes):
    return {"name": "ids", "datatype": "INT64", "shape": [1], "data": [2]} | changes


def post(server, body, model="pair", **headers):
    content = body if isinstance(body, bytes) else json.dumps(body)
    headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return server.client.post(f"/v2/models/{model}/infer", content=content, headers=headers)


def test_health_and_metadata(client, pair):
    assert client.is_server_live()
    assert client.is_server_ready()
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert [client.is_model_ready("pair", version) for version in ("", "1", "2")] == [True, True, False]
    assert not client.is_model_ready("absent")
    metadata = client.get_model_metadata("pair", "1")
    assert metadata["versions"] == ["1"]
    assert metadata["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1, 3]},
        {"name": "ids", "datatype": "INT64", "shape": [-1]},
    ]
    assert [output["name"] for output in metadata["outputs"]] == ["output_0", "output_1"]
    config = client.get_model_config("pair")
    assert config["max_batch_size"] == 8
    assert config["input"][0] == {"name": "x", "data_type": "TYPE_FP32", "dims": [3]}


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [(True, True), (False, False), (False, True)])
def test_inference_in_every_encoding(client, pair, binary, compression):
    x, ids = torch.randn(3, 3), torch.tensor([4, 0, 2])
    result = client.infer(
        "pair",
        [triton_input("ids", ids, binary[0]), triton_input("x", x, binary[1])],
        model_version="1",
        outputs=[triton.InferRequestedOutput(f"output_{1 - at}", binary[at]) for at in (0, 1)],
        request_id='a "quoted" id',
        request_compression_algorithm=compression,
        response_compression_algorithm=compression,
    )
    reply = result.get_response()
    assert (reply["id"], reply["model_name"], reply["model_version"]) == ('a "quoted" id', "pair", "1")
    assert [(each["name"], "data" not in each) for each in reply["outputs"]] == [
        ("output_1", binary[0]),
        ("output_0", binary[1]),
    ]
    for number, expected in enumerate(pair(x, ids)):
        np.testing.assert_array_equal(result.as_numpy(f"output_{number}"), as_array(expected))


@pytest.mark.parametrize("binary", [True, False])
def test_every_datatype(client, flips, binary):
    inputs = [
        triton_input(f"args_{number}", tensor, binary or tensor.dtype == torch.bfloat16)
        for number, tensor in enumerate(flips)
    ]
    outputs = [triton.InferRequestedOutput(f"output_{number}", False) for number in range(len(flips) + 1)]
    result = client.infer("flips", inputs, outputs=None if binary else outputs)
    assert [each["datatype"] for each in result.get_response()["outputs"]] == [*DTYPES, "INT64"]
    for number, tensor in enumerate(flips):
        assert result.as_numpy(f"output_{number}").tobytes() == as_array(tensor.flip(0)).tobytes()
    assert result.as_numpy(f"output_{len(flips)}").tolist() == 4


def test_nested_data_and_numbers_that_json_lacks(server, pair):
    text = json.dumps({"inputs": [x_input(data=[[float("nan"), "-Infinity", 1]]), ids_input(data=[2.0])]})
    for body in (text.encode(), text.encode("utf-8-sig"), text.encode("utf-16")):
        outputs = post(server, body).json()["outputs"]
        assert outputs[0]["data"] == ["NaN", "-Infinity", (1 + pair.table.weight[2, 2]).item()]


def test_no_rows(client, pair):
    inputs = [triton_input("x", torch.zeros(0, 3)), triton_input("ids", torch.zeros(0, dtype=torch.int64))]
    assert client.infer("pair", inputs).as_numpy("output_0").shape == (0, 3)


@pytest.mark.parametrize(
    ("body", "finding"),
    [
        ({"inputs": [x_input(name="X"), ids_input()]}, "no input named 'X'"),
        ({"inputs": [x_input()]}, "lacks 'ids'"),
        ({"inputs": [x_input(), x_input(), ids_input()]}, "'x' came twice"),
        ({"inputs": [x_input(datatype="FP64"), ids_input()]}, "datatype 'FP64', not FP32"),
        ({"inputs": [x_input(shape=[3]), ids_input()]}, "has the shape [3]"),
        ({"inputs": [x_input(shape=[-1, 3]), ids_input()]}, "inputs.0.shape.0"),
        ({"inputs": [x_input(data=[1, 2]), ids_input()]}, "has 2 values"),
        ({"inputs": [x_input(data=[[1], [2], [3]]), ids_input()]}, "neither flat nor nested"),
        ({"inputs": [x_input(data=[1, None, 3]), ids_input()]}, "value None"),
        ({"inputs": [x_input(data=[1, 1e39, 3]), ids_input()]}, "which FP32 cannot hold"),
        ({"inputs": [x_input(data=None), ids_input()]}, "needs either"),
        ({"inputs": [x_input(), ids_input(data=[1.5])]}, "which INT64 cannot hold"),
        ({"inputs": [x_input(), ids_input(data=[2**63])]}, "which INT64 cannot hold"),
        ({"inputs": [x_input(), ids_input(data=[5])]}, "check failed"),
        ({"inputs": [x_input(), ids_input(shape=[2], data=[0, 0])]}, "to agree with"),
        ({"inputs": [x_input(shape=[9, 3], data=[0] * 27), ids_input(shape=[9], data=[0] * 9)]}, "at most 8"),
        (
            {"inputs": [x_input(), ids_input()], "outputs": [{"name": "y"}]},
            "it gives 'output_0' (FP32 [-1, 3])",
        ),
        (
            {"inputs": [x_input(), ids_input()], "parameters": {"sequence_id": 1}},
            "no extension for sequences",
        ),
        ({}, "inputs cannot be used"),
        (b"", "Invalid JSON"),
        pytest.param(b'{"inputs": ' + b"[" * 100_000, "Invalid JSON", id="deep"),
    ],
)
def test_a_bad_request_is_told_what_the_model_expects(server, pair, body, finding):
    message = refusal(post(server, body), 400)
    assert finding in message
    assert EXPECTS in message


@pytest.mark.parametrize(
    ("declared", "sent", "finding"),
    [(8, 8, "is 12 bytes"), (12, 8, "only 8 are left"), (12, 16, "4 bytes more")],
)
def test_a_wrong_byte_count(server, pair, declared, sent, finding):
    x = x_input(data=None, parameters={"binary_data_size": declared})
    text = json.dumps({"inputs": [x, ids_input()]}).encode()
    message = refusal(post(server, text + bytes(sent), inference_header_content_length=len(text)), 400)
    assert finding in message
    assert EXPECTS in message
    assert "need the header" in refusal(post(server, text + bytes(sent)), 400)
    for length in (-1, "many", len(text) + 100):
        refusal(post(server, text + bytes(sent), inference_header_content_length=length), 400)


def test_compressed_bodies_are_bounded_and_checked(server, pair):
    assert "TORCHKILN_MAX_REQUEST_MB" in refusal(
        post(server, gzip.compress(bytes(2**20)) * 129, content_encoding="gzip"), 413
    )
    whole = gzip.compress(json.dumps({"inputs": [x_input(), ids_input()]}).encode())
    assert "cut short" in refusal(post(server, whole[:-4], content_encoding="gzip"), 400)
    assert "is not deflate" in refusal(post(server, whole, content_encoding="deflate"), 400)
    assert "gzip or deflate" in refusal(post(server, whole, content_encoding="br"), 400)


def test_the_client_reads_our_errors(client, pair):
    inputs = [triton_input("x", torch.zeros(1, 3)), triton_input("ids", torch.tensor([0]))]
    for call, finding in (
        (lambda: client.infer("absent", inputs), "no served model named 'absent'"),
        (lambda: client.infer("pair", inputs, model_version="7"), "it is at version 1"),
        (lambda: client.infer("pair", inputs[:1]), "lacks 'ids'"),
        (lambda: client.load_model("pair", config="{}"), "loaded as it was put"),
        (lambda: client.unload_model("absent"), "no served model"),
        (client.get_system_shared_memory_status, "lacks the protocol's extension"),
        (lambda: client.get_trace_settings("pair"), "lacks the protocol's extension"),
    ):
        with pytest.raises(InferenceServerException, match=finding):
            call()


def test_unload_load_and_statistics(client, pair):
    def state():
        return next(each["state"] for each in client.get_model_repository_index() if each["name"] == "pair")

    def counts():
        (found,) = client.get_inference_statistics("pair")["model_stats"]
        return np.array([found["inference_count"], *(found["inference_stats"][key]["count"] for key in keys)])

    keys = ("success", "fail")
    inputs = [triton_input("x", torch.zeros(2, 3)), triton_input("ids", torch.tensor([0, 1]))]
    before = counts()
    client.unload_model("pair")
    assert (state(), client.is_model_ready("pair"), client.is_server_ready()) == ("UNAVAILABLE", False, True)
    with pytest.raises(InferenceServerException, match="is unloaded"):
        client.infer("pair", inputs)
    client.load_model("pair")
    assert (state(), client.is_model_ready("pair")) == ("READY", True)
    assert client.async_infer("pair", inputs).get_result().as_numpy("output_1").tolist() == [0, 2]
    assert (counts() - before).tolist() == [2, 1, 1]
    assert "pair" in [each["name"] for each in client.get_inference_statistics()["model_stats"]]


def test_host_origin_and_method_are_checked(server, pair):
    body = {"inputs": [x_input(), ids_input()]}
    refusal(post(server, body, host="elsewhere.example"), 403, "foreign_host")
    refusal(post(server, body, origin="https://elsewhere.example"), 403, "foreign_origin")
    refusal(server.client.get("/v2/models/pair/infer"), 405)


def test_an_offer_of_http2_is_passed_over_and_headers_are_bounded(server, pair):
    body = {"inputs": [x_input(), ids_input()]}
    assert post(server, body).json() == post(server, body, connection="Upgrade", upgrade="h2c").json()
    with socket.create_connection((server.client.base_url.host, server.client.base_url.port)) as raw:
        raw.sendall(b"GET /v2 HTTP/1.1\r\nHost: localhost\r\nLong: " + b"x" * 70_000)
        assert raw.recv(12) == b"HTTP/1.1 400"


def raw_request(x, ids, extra=""):
    body, length = triton.InferenceServerClient.generate_request_body(
        [triton_input("ids", torch.tensor([ids])), triton_input("x", torch.full((1, 3), float(x)))]
    )
    head = f"POST /v2/models/pair/infer HTTP/1.1\r\nHost: localhost\r\n{extra}Content-Length: {len(body)}\r\n"
    return f"{head}Inference-Header-Content-Length: {length}\r\n\r\n".encode() + body


def test_requests_that_repeat_on_a_connection_are_answered_as_the_first_was(server, pair):
    def expect(status, x=None, ids=None):
        assert int(replies.readline().split()[1]) == status
        headers = http.client.parse_headers(replies)
        body = replies.read(int(headers["content-length"]))
        ids_seen.append(headers["x-request-id"])
        if x is not None:
            wanted = pair(torch.full((1, 3), float(x)), torch.tensor([ids]))
            assert body.endswith(b"".join(as_array(each).tobytes() for each in wanted))
        return sorted(headers.keys()), body

    def repeat():
        answers = []
        for x in range(4):
            raw.sendall(raw_request(x, 4 - x))
            names, body = expect(200, x, 4 - x)
            answers.append((tuple(names), body[:-20]))
        assert len(set(answers)) == 1

    ids_seen, before = [], described(server, "pair")["traffic"]
    address = (server.client.base_url.host, server.client.base_url.port)
    with socket.create_connection(address, timeout=60) as raw, raw.makefile("rb") as replies:
        repeat()
        raw.sendall(raw_request(0, 5))
        assert "check failed" in json.loads(expect(400)[1])["error"]
        for byte in raw_request(7, 1):
            raw.sendall(bytes([byte]))
        expect(200, 7, 1)
        raw.sendall(raw_request(8, 2) + raw_request(9, 3))
        expect(200, 8, 2)
        expect(200, 9, 3)
        repeat()
        raw.sendall(raw_request(0, 0, "Origin: https://elsewhere.example\r\n"))
        expect(403)
        repeat()
        server.client.post("/v2/repository/models/pair/unload").raise_for_status()
        raw.sendall(raw_request(0, 0))
        assert b"is unloaded" in expect(400)[1]
        server.client.post("/v2/repository/models/pair/load").raise_for_status()
    assert len(set(ids_seen)) == len(ids_seen)
    after = described(server, "pair")["traffic"]
    assert [after[key] - before[key] for key in ("requests", "errors")] == [15, 2]


def test_any_byte_but_zero_is_true(client, flips):
    inputs = [triton_input(f"args_{number}", tensor) for number, tensor in enumerate(flips)]
    inputs[0].set_data_from_numpy(np.array([0, 1, 2, 255], np.uint8).view(bool))
    assert client.infer("flips", inputs).as_numpy("output_0").tobytes() == bytes([1, 1, 1, 0])


def test_a_body_with_no_json_is_the_only_input(server, pair):
    serve(server, "relu", exported(torch.nn.ReLU(), torch.ones(2, 3), dynamic=ROWS))
    x = np.arange(-3, 9, dtype=np.float32)
    reply = post(server, x.tobytes(), "relu", inference_header_content_length=0)
    length = int(reply.headers["inference-header-content-length"])
    result = triton.InferResult.from_response_body(reply.content, header_length=length)
    np.testing.assert_array_equal(result.as_numpy("output_0"), x.clip(0).reshape(4, 3))
    assert "do not make up" in refusal(
        post(server, bytes(13), "relu", inference_header_content_length=0), 400
    )
    assert "with one input" in refusal(post(server, bytes(12), inference_header_content_length=0), 400)
    server.client.delete("/v1/models/relu")

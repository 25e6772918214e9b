"""One server with a key, a path prefix and gRPC, called by the unmodified Triton and KServe clients."""

import queue
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import torchkiln
from tests.service.server import Server
from tests.service.serving.clients import as_array, described, exported, put, serve
from torchkiln._dtypes import DTYPES

pytestmark = pytest.mark.slow

KEY = "a-key-made-for-this-test"
KEYED = {"authorization": f"Bearer {KEY}"}
KSERVE_PYTHON = Path(sys.prefix, "kserve/bin/python")


class Shift(torch.nn.Module):
    def forward(self, x):
        return x + 1, x.argmax(1)


class Flips(torch.nn.Module):
    def forward(self, *args):
        return [each.flip(0) for each in args]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    env = {"TORCHKILN_API_KEY": KEY, "TORCHKILN_MAX_REQUEST_MB": 1}
    flags = ["--grpc-port", "0", "--path-prefix", "ml/kiln/"]
    with Server(tmp_path_factory.mktemp("grpc") / "data", env, flags) as server:
        server.grpc_port = re.search(r"gRPC is on port (\d+)", server.stdout.read_text())[1]
        server.grpc_address = f"127.0.0.1:{server.grpc_port}"
        serve(server, "shift", exported(Shift(), torch.ones(2, 3), dynamic={0: torch.export.Dim("rows")}))
        yield server


@pytest.fixture
def client(site):
    with triton.InferenceServerClient(site.grpc_address) as client:
        yield client


def inputs(**arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]


def rows(count):
    return np.arange(3 * count, dtype=np.float32).reshape(count, 3)


def test_health_metadata_and_the_repository(client):
    assert client.is_server_live(KEYED) and client.is_server_ready(KEYED)
    assert client.get_server_metadata(KEYED).name == "torchkiln"
    asked = (("shift", ""), ("shift", "1"), ("shift", "2"), ("absent", ""))
    assert [client.is_model_ready(*each, KEYED) for each in asked] == [True, True, False, False]
    (x,) = client.get_model_metadata("shift", headers=KEYED).inputs
    assert (x.name, x.datatype, x.shape) == ("x", "FP32", [-1, 3])
    config = client.get_model_config("shift", headers=KEYED, as_json=True)["config"]
    assert (config["max_batch_size"], config["input"][0]["data_type"]) == (32, "TYPE_FP32")
    client.unload_model("shift", KEYED)
    assert [each.state for each in client.get_model_repository_index(KEYED).models] == ["UNAVAILABLE"]
    with pytest.raises(InferenceServerException, match=r"UNAVAILABLE.*is unloaded"):
        client.infer("shift", inputs(x=rows(1)), headers=KEYED)
    client.load_model("shift", KEYED)
    assert client.is_model_ready("shift", "", KEYED)


def test_inference_shares_its_figures_with_http(site, client):
    def call(count):
        wanted = [triton.InferRequestedOutput("output_1"), triton.InferRequestedOutput("output_0")]
        result = client.infer(
            "shift",
            inputs(x=rows(count)),
            "1",
            wanted,
            f"id {count}",
            headers=KEYED,
            compression_algorithm="gzip",
        )
        assert (
            result.get_response().id == f"id {count}" and result.as_numpy("output_1").tolist() == [2] * count
        )
        np.testing.assert_array_equal(result.as_numpy("output_0"), rows(count) + 1)

    before = described(site, "shift")["traffic"]["requests"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, [1, 2, 3, 0, 5000, 1, 1, 1]))
    (figures,) = client.get_inference_statistics("shift", headers=KEYED).model_stats
    assert (
        figures.inference_stats.success.count == described(site, "shift")["traffic"]["requests"] == before + 8
    )
    assert (
        'torchkiln_grpc_requests_total{method="ModelInfer",status="OK"}' in site.client.get("/metrics").text
    )


def test_statistics_have_every_field_of_tritons(site, client):
    client.infer("shift", inputs(x=rows(1)), headers=KEYED)
    (figures,) = site.client.get("/v2/models/shift/stats").json()["model_stats"]
    for found, message in (
        (figures, service_pb2.ModelStatistics),
        (figures["inference_stats"], service_pb2.InferStatistics),
        (figures["batch_stats"][0], service_pb2.InferBatchStatistics),
    ):
        assert set(found) == set(message.DESCRIPTOR.fields_by_name)


def test_every_datatype_raw_and_in_typed_fields(site, client):
    tensors = [torch.tensor([0, 1.5, 100]).to(getattr(torch, dtype.name)) for dtype in DTYPES]
    serve(site, "flips", exported(Flips(), *tensors))
    arrays = {f"args_{at}": as_array(tensor) for at, tensor in enumerate(tensors)}
    raw = client.infer("flips", inputs(**arrays), headers=KEYED).get_response()
    assert raw.raw_output_contents == [array[::-1].tobytes() for array in arrays.values()]

    fields = {"BOOL": "bool", "UINT8": "uint", "INT64": "int64", "FP64": "fp64"}
    typed = service_pb2.ModelInferRequest(model_name="flips")
    for name, dtype, tensor in zip(arrays, DTYPES, tensors, strict=True):
        field = fields.get(dtype.datatype, "fp32" if tensor.is_floating_point() else "int")
        typed.inputs.add(
            name=name, datatype=dtype.datatype, shape=[3], contents={f"{field}_contents": tensor.tolist()}
        )
    with grpc.insecure_channel(site.grpc_address) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        assert call(typed, metadata=tuple(KEYED.items())) == raw
        next(each for each in typed.inputs if each.datatype == "INT8").contents.int_contents[0] = 300
        with pytest.raises(grpc.RpcError, match="which INT8 cannot hold"):
            call(typed, metadata=tuple(KEYED.items()))
    site.client.delete("/v1/models/flips")


def test_a_stream_answers_in_order_and_outlasts_a_bad_request(client):
    replies = queue.SimpleQueue()
    client.start_stream(
        lambda result, error: replies.put(error or result.as_numpy("output_0")), headers=KEYED
    )
    for x in (rows(1), rows(2).T, rows(3)):
        client.async_stream_infer("shift", inputs(x=x))
    first, error, last = (replies.get(timeout=60) for _ in range(3))
    client.stop_stream()
    assert (len(first), len(last)) == (1, 3) and "has the shape [3, 2]" in error.message()


def test_refusals(client):
    def infer(model="shift", x=None, headers=KEYED, **options):
        return lambda: client.infer(model, inputs(x=rows(1) if x is None else x), headers=headers, **options)

    for call, finding in (
        (client.is_server_live, "UNAUTHENTICATED.*needs an API key"),
        (infer(headers={"authorization": "Bearer other"}), "UNAUTHENTICATED.*key is wrong"),
        (infer("absent"), "NOT_FOUND.*no served model"),
        (infer(x=rows(1).astype(np.float64)), "INVALID_ARGUMENT.*not FP32"),
        (infer(sequence_id=4), "INVALID_ARGUMENT.*no extension for sequences"),
        (infer(x=rows(100_000)), "RESOURCE_EXHAUSTED"),
        (infer(x=0 * rows(100_000), compression_algorithm="gzip"), "RESOURCE_EXHAUSTED"),
        (lambda: client.load_model("shift", KEYED, config="{}"), "INVALID_ARGUMENT.*loaded as it was put"),
        (lambda: client.get_system_shared_memory_status(headers=KEYED), "UNIMPLEMENTED"),
    ):
        with pytest.raises(InferenceServerException, match=finding):
            call()


@pytest.mark.skipif(not KSERVE_PYTHON.exists(), reason="`make test` installs KServe's client")
def test_kserves_clients(site):
    command = [KSERVE_PYTHON, Path(__file__).with_name("kserve_client.py"), site.url, site.grpc_address, KEY]
    assert subprocess.check_output(command, text=True).splitlines() == ["[[2.0, 3.0, 4.0]]"] * 4


def test_a_prefix_works_whether_or_not_a_proxy_strips_it(site):
    assert site.url.endswith("/ml/kiln")
    for url in (site.url, site.url.removesuffix("/ml/kiln")):
        assert site.client.get(f"{url}/v2/health/live").json() == {"live": True}
        assert site.client.get(f"{url}/v2/health/ready").json() == {"ready": True}
        assert site.client.get(f"{url}/v1/runs").headers["Cache-Control"] == "no-store"
        page = site.client.get(f"{url}/docs").text
        for address in re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", page):
            assert address.startswith("/ml/kiln/")
            site.client.get(url + address.removeprefix("/ml/kiln")).raise_for_status()
        with torchkiln.Client(url, api_key=KEY) as client:
            for _ in range(4):
                assert client.infer("shift", {"x": rows(1)})["output_0"].tolist() == [[1, 2, 3]]
    assert (
        put(site, "other", b"no model", wait=False)
        .headers["Location"]
        .startswith("/ml/kiln/v1/models/other/")
    )


def test_a_grpc_port_that_is_taken_stops_the_start(site, tmp_path):
    with pytest.raises(AssertionError, match="Cannot listen for gRPC"):
        Server(tmp_path / "data", flags=["--grpc-port", site.grpc_port]).__enter__()

"""Serving a model on a real server, and calling it through the real Triton client."""

import io
import json
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import ml_dtypes
import psutil
import torch
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype


def exported(model, *example, dynamic=None, shapes=None):
    """`dynamic` gives the dynamic axes of every input, as export takes them."""
    shapes = tuple(dynamic for _ in example) if dynamic else shapes
    file = io.BytesIO()
    torch.export.save(torch.export.export(model.eval(), example, dynamic_shapes=shapes), file)
    return file.getvalue()


def put(server, name, model=None, inputs=None, **options):
    parts = {"options": (None, json.dumps({"timing_budget_s": 0} | options))}
    parts |= {part: (part, file) for part, file in (("model", model), ("inputs", inputs)) if file}
    return server.client.put(f"/v1/models/{name}", files=parts)


def serve(server, name, model=None, inputs=None, **options):
    response = put(server, name, model, inputs, **options)
    assert response.status_code == 200, response.text
    return response.json()


def described(server, name):
    return server.client.get(f"/v1/models/{name}").raise_for_status().json()


def connect(server):
    return triton.InferenceServerClient(server.url.removeprefix("http://"))


def as_array(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.uint16).numpy().view(ml_dtypes.bfloat16)
    return tensor.detach().numpy()


def triton_input(name, tensor, binary=True):
    array = as_array(tensor)
    given = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary_data=binary)


def json_request(**tensors):
    return {"inputs": [triton_input(name, tensor, False)._get_tensor() for name, tensor in tensors.items()]}


def infer(server, model, /, **tensors):
    """By plain JSON. Safe to call from several threads."""
    return server.client.post(f"/v2/models/{model}/infer", json=json_request(**tensors))


def output_of(response, number=0):
    assert response.status_code == 200, response.text
    output = response.json()["outputs"][number]
    return torch.tensor(output["data"]).reshape(output["shape"])


def serve_and_find_worker(server, name, model=None, **options):
    before = set(server.workers())
    serve(server, name, model, **options)
    (worker,) = set(server.workers()) - before
    return worker


def send_together(server, name, worker, requests, then=psutil.Process.resume):
    """All are waiting before the worker, held still meanwhile, answers the first. Gives the replies."""
    url, headers = server.client.base_url, dict(server.client.headers)
    with ExitStack() as stack:
        worker.suspend()
        connections = []
        for tensors in requests:
            connections.append(stack.enter_context(closing(HTTPConnection(url.host, url.port))))
            body = json.dumps(json_request(**tensors)).encode()
            connections[-1].request("POST", f"/v2/models/{name}/infer", body, headers)
            described(server, name)  # by now the server has read it
        then(worker)
        replies = [connection.getresponse() for connection in connections]
        return [
            httpx.Response(each.status, headers=each.getheaders(), content=each.read()) for each in replies
        ]

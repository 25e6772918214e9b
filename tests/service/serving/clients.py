"""Serving a model on a real server, and calling it through the real Triton client."""

import io
import json

import ml_dtypes
import torch
import tritonclient.http as triton
from tritonclient.utils import np_to_triton_dtype


def exported(model, *example, dynamic=None):
    """`dynamic` gives the dynamic axes of every input, as export takes them."""
    shapes = dynamic and tuple(dynamic for _ in example)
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

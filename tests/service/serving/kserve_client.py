"""Calls the model `shift` with KServe's own clients. It runs in an environment that has them."""

import asyncio
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig


def request(binary):
    x = InferInput("x", [1, 3], "FP32")
    x.set_data_from_numpy(np.float32([[1, 2, 3]]), binary_data=binary)
    return InferRequest("shift", [x])


async def main(url, address, key):
    headers = {"authorization": f"Bearer {key}"}
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as rest:
        assert await rest.is_server_live(url, headers) is True
        assert await rest.is_server_ready(url, headers) is True
        assert await rest.is_model_ready(url, "shift", headers) is True
        assert await rest.is_model_ready(url, "absent", headers) is False
        for binary in (False, True):
            reply = await rest.infer(url, request(binary), "shift", dict(headers))
            print(reply.outputs[0].as_numpy().tolist())
    metadata = list(headers.items())
    async with InferenceGRPCClient(address) as rpc:
        assert await rpc.is_server_live(headers=metadata) and await rpc.is_model_ready(
            "shift", headers=metadata
        )
        for binary in (False, True):
            reply = await rpc.infer(request(binary), headers=metadata)
            print(reply.outputs[0].as_numpy().tolist())


asyncio.run(main(*sys.argv[1:]))

"""The worker's end of the frames. Tensors go between the socket and their own memory, with no copy."""

import os
from collections.abc import Callable, Sequence

import torch

from torchkiln.service.schemas import Schema
from torchkiln.service.serving import frames
from torchkiln.service.serving.tensors import Bytes

_BUFFERS_AT_ONCE = 1024  # IOV_MAX


class Channel:
    """Raises `EOFError` once the server has closed its end."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lengths = bytearray(frames.LENGTHS.size)

    def receive_order(self) -> frames.Infer | frames.Check:
        self.fill([self._lengths])
        header = bytearray(frames.LENGTHS.unpack(self._lengths)[0])
        self.fill([header])
        return frames.ORDERS.validate_json(header)

    def fill(self, buffers: Sequence[Bytes]) -> None:
        self._transfer(os.readv, [buffer for buffer in buffers if len(buffer)])

    def send(self, header: Schema, tensors: Sequence[torch.Tensor] = ()) -> None:
        self._transfer(os.writev, frames.frame(header, [bytes_of(tensor) for tensor in tensors]))

    def _transfer(self, move: Callable[[int, list[Bytes]], int], buffers: list[Bytes]) -> None:
        done = 0
        while done < len(buffers):
            moved = move(self._descriptor, buffers[done : done + _BUFFERS_AT_ONCE])
            if not moved:
                raise EOFError
            while moved and moved >= len(buffers[done]):
                moved -= len(buffers[done])
                done += 1
            if moved:
                buffers[done] = memoryview(buffers[done])[moved:]


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """The tensor's own memory, if it is contiguous."""
    if not tensor.numel():
        return memoryview(b"")
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.uint16)
    return tensor.contiguous().numpy(force=True).data.cast("B")

"""The worker's end of the frames. Tensors go between the socket and their own memory, with no copy."""

import os
from collections.abc import Callable, Sequence

import torch

from torchkiln.service.serving import frames
from torchkiln.service.serving.tensors import Bytes

_BUFFERS_AT_ONCE = 1024  # IOV_MAX


class Channel:
    """Blocking reads and writes of frames. Raises `EOFError` once the server has closed its end."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def receive_header(self) -> bytes:
        return self._read(frames.PREFIX.unpack(self._read(frames.PREFIX.size))[0])

    def fill(self, buffers: Sequence[Bytes]) -> None:
        self._transfer(os.readv, [*filter(len, buffers)])

    def send(self, header: bytes, tensors: Sequence[torch.Tensor] = (), nanoseconds: int = 0) -> None:
        self._transfer(os.writev, frames.frame(header, [*map(bytes_of, tensors)], nanoseconds))

    def _read(self, size: int) -> bytes:
        data = os.read(self._descriptor, size)
        if len(data) < size:
            self.fill([rest := bytearray(size - len(data))])
            data += rest
        return data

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

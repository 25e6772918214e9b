"""Puts a call's inputs and results beside inaccessible pages, so that a stray access is a crash."""

import contextlib
import ctypes
import mmap
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch

from torchkiln._compiled import CompiledModel

_libc = ctypes.CDLL(None)


def _guarded(like: torch.Tensor, at_end: bool) -> torch.Tensor:
    """A contiguous copy that ends where a guard page starts, or starts where one ends."""
    if not like.nbytes:
        return torch.empty(like.shape, dtype=like.dtype)  # its address is null
    page = mmap.PAGESIZE
    usable = -(-like.nbytes // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, usable + 2 * page), dtype=torch.uint8)
    for offset in 0, page + usable:
        if _libc.mprotect(ctypes.c_void_p(memory.data_ptr() + offset), ctypes.c_size_t(page), 0):
            raise OSError("mprotect failed")
    start = page + (usable - like.nbytes if at_end else 0)
    return memory[start : start + like.nbytes].view(like.dtype).view(like.shape).copy_(like)


@contextlib.contextmanager
def guard_pages(compiled: CompiledModel, at_end: bool) -> Iterator[None]:
    """A page can touch only one side of a buffer: `at_end` chooses which. The workspace has none."""
    instance = compiled._bound.instance
    run, types = instance.run, instance._manifest.signature.inputs

    def guarded_run(addresses: Sequence[int], shapes: Sequence[Any], allocate: Any) -> Any:
        copies = []
        for address, shape, spec in zip(addresses, shapes, types, strict=True):
            copies.append(_guarded(torch.empty(*shape, spec.numpy_type.itemsize, dtype=torch.uint8), at_end))
            ctypes.memmove(copies[-1].data_ptr(), address, copies[-1].nbytes)

        def guarded_allocate(index: int, shape: Any) -> tuple[torch.Tensor, int]:
            result = _guarded(allocate(index, shape)[0], at_end)
            return result, result.data_ptr()

        return [each.clone() for each in run([copy.data_ptr() for copy in copies], shapes, guarded_allocate)]

    with mock.patch.object(instance, "run", guarded_run):
        yield

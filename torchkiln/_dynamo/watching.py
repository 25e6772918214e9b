"""Notices that weights were written to, without reading them.

A tensor's version misses writes through `.data`, fused optimisers and batch norm's statistics. But PyTorch
can mark memory as copy-on-write, and clears that mark whenever it hands out a pointer to write through.
With no other owner, neither step copies or moves anything.

Memory that PyTorch does not own alone (mapped from a file, shared, or seen by NumPy) can be written with no
such pointer. For that there are the version, the optimisers' hook and a sample of the values.
"""

import functools
import operator
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch.optim.optimizer import register_optimizer_step_post_hook

from torchkiln._torch.memory import memory_of
from torchkiln._torch.tensors import is_copy_on_write, lazy_clone, write_count
from torchkiln.backend.runtime.locks import fork_safe_lock

_WHOLE_BYTES = 4096
_SAMPLES = 24
_is_current = operator.attrgetter("is_current")


@dataclass
class _Contents:
    """What a storage held when it was last marked. Several watches share it, as they do the mark."""

    can_be_marked: bool
    is_current: bool = True


_contents: weakref.WeakKeyDictionary[torch.UntypedStorage, _Contents] = weakref.WeakKeyDictionary()
_marking = fork_safe_lock()


class WriteWatcher:
    """Detects writes to weights. Make it before reading them. It keeps no reference to them."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        with _marking:
            self._contents = [_mark(weight.detach()) for weight in weights]
        self._sampled = [
            (index, _sample(weight))
            for index, (weight, contents) in enumerate(zip(weights, self._contents, strict=True))
            if weight.numel() and not (contents.can_be_marked and weight.untyped_storage().resizable())
        ]
        self._marks = [contents.can_be_marked for contents in self._contents]
        self._seen = self._snapshot(weights)
        if self._sampled:
            _follow_optimisers()

    def changed(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """The places of those that may have changed. `weights` must lie at the same addresses as before."""
        marks, seen = list(map(is_copy_on_write, weights)), self._snapshot(weights)
        if marks == self._marks and seen == self._seen and all(map(_is_current, self._contents)):
            return []
        return [
            index
            for index, contents in enumerate(self._contents)
            if marks[index] != self._marks[index]
            or seen.get(index) != self._seen.get(index)
            or not contents.is_current
        ]

    def _snapshot(self, weights: Sequence[torch.Tensor]) -> dict[int, tuple[int, bytes]]:
        return {index: (write_count(weights[index]), sample.tobytes()) for index, sample in self._sampled}


def _mark(weight: torch.Tensor) -> _Contents:
    storage = weight.untyped_storage()
    known = _contents.get(storage)
    if known and known.is_current and known.can_be_marked == is_copy_on_write(weight):
        return known
    if known:
        known.is_current = False
    try:
        lazy_clone(weight)
    except RuntimeError:
        contents = _Contents(can_be_marked=False)
    else:
        contents = _Contents(can_be_marked=True)
    _contents[storage] = contents
    return contents


def _sample(weight: torch.Tensor) -> NDArray[Any]:
    """A view of evenly spread elements, or of all if they are few."""
    elements = memory_of(weight)
    # An odd step does not keep to one column.
    return elements if elements.nbytes <= _WHOLE_BYTES else elements[:: elements.size // _SAMPLES | 1]


@functools.cache
def _follow_optimisers() -> None:
    def stepped(optimiser: torch.optim.Optimizer, *call: object) -> None:
        for group in optimiser.param_groups:
            for parameter in group["params"]:
                is_plain = type(parameter) in (torch.Tensor, torch.nn.Parameter) and not parameter.is_sparse
                if is_plain and (contents := _contents.get(parameter.untyped_storage())):
                    contents.is_current = False

    register_optimizer_step_post_hook(torch.compiler.disable(stepped))

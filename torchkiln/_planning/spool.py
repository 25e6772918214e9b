"""Keeps a dataset's tensors on disk, so that one that can be read only once is read many times."""

import contextlib
import io
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import torch

from torchkiln._inputs.datasets import Sample
from torchkiln._system.files import writing
from torchkiln._torch import pytree
from torchkiln._torch.memory import strided_copy
from torchkiln.frontend.program.structure import Call


@dataclass(frozen=True)
class _Stored:
    """Where a tensor lies in the file."""

    offset: int
    length: int


class Spool:
    def __init__(self, file: IO[bytes], samples: Iterable[Sample]) -> None:
        self._file = file
        self._samples = [_mapped(sample, torch.Tensor, self._write) for sample in samples]

    def __len__(self) -> int:
        return len(self._samples)

    def read(self, indices: Sequence[int] | None = None) -> Iterator[Sample]:
        for index in range(len(self)) if indices is None else indices:
            yield replace(_mapped(self._samples[index], _Stored, self._read), total=len(self))

    def _write(self, tensor: torch.Tensor) -> _Stored:
        buffer = io.BytesIO()
        torch.save(strided_copy(tensor), buffer)  # A slice would bring its whole storage.
        with writing(Path(self._file.name)):
            stored = _Stored(self._file.tell(), self._file.write(buffer.getbuffer()))
            self._file.flush()
        return stored

    def _read(self, stored: _Stored) -> Any:
        self._file.seek(stored.offset)
        return torch.load(io.BytesIO(self._file.read(stored.length)), weights_only=True)


@contextlib.contextmanager
def spooled(samples: Iterable[Sample]) -> Iterator[Spool]:
    with tempfile.NamedTemporaryFile() as file:  # By its name, a worker's limit on scratch files counts it.
        yield Spool(file, samples)


def _mapped(sample: Sample, kind: type, function: Callable[[Any], Any]) -> Sample:
    args, kwargs = pytree.tree_map_only(kind, function, (sample.call.args, dict(sample.call.kwargs)))
    return replace(sample, call=Call(args, kwargs))

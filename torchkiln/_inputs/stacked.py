"""Read an inputs file whose every entry has one more axis in front, as the inputs of many calls."""

import contextlib
import functools
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
import torch

from torchkiln._inputs import files
from torchkiln._inputs.entries import InputEntry, Numbers, SuppliedInputs, invalid_inputs
from torchkiln._schemas.options import Limits


@dataclass(frozen=True)
class _Column:
    """One entry of the file. `row` must be asked for each index in turn."""

    name: str | None
    shape: tuple[int, ...]
    row: Callable[[int], Any]


def read_stacked(path: Path, limits: Limits) -> Iterator[tuple[int, SuppliedInputs]]:
    """Each sample, with their number. NumPy's formats and safetensors are never in memory as a whole."""
    head = files.head_of(path)
    with contextlib.ExitStack() as stack, files.reading("a dataset"):
        if files.is_safetensors(head):
            columns = _safetensors_columns(path, limits)
        elif head.startswith(files.NPY_MAGIC):
            file = stack.enter_context(path.open("rb"))
            columns = [_npy_column(None, file, path.stat().st_size, limits)]
        elif members := _npz_members(path):
            archive = stack.enter_context(zipfile.ZipFile(path))
            columns = [
                _npy_column(
                    each.filename.removesuffix(".npy"),
                    stack.enter_context(archive.open(each)),
                    each.file_size,
                    limits,
                )
                for each in members
            ]
        else:
            entries = files.read_inputs(path, limits).entries
            if all(
                entry.name is None and isinstance(entry.value, tuple | list | Mapping) for entry in entries
            ):
                yield from ((len(entries), files.as_supplied(entry.value)) for entry in entries)
                return
            columns = [_column_in_memory(entry) for entry in entries]
        count = _count(columns)
        for index in range(count):
            row = tuple(InputEntry(column.name, column.row(index)) for column in columns)
            yield count, SuppliedInputs(row, ordered=not files.is_safetensors(head))


def _count(columns: list[_Column]) -> int:
    counts = {column.shape[:1] for column in columns}
    if len(counts) > 1 or () in counts:
        shapes = ", ".join(f"{each.name or index}: {list(each.shape)}" for index, each in enumerate(columns))
        raise invalid_inputs(
            f"Each entry of the dataset must have one row for each sample, but their shapes are {shapes}.",
            "For samples of different sizes, give a zip or a folder with an inputs file for each.",
        )
    return columns[0].shape[0] if columns else 0


def _npz_members(path: Path) -> list[zipfile.ZipInfo]:
    if not files.is_zip(path):
        return []
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    return members if all(member.filename.endswith(".npy") for member in members) else []


def _npy_column(name: str | None, file: IO[bytes], available: int, limits: Limits) -> _Column:
    what = f"Input {name!r}" if name else "The input"
    shape, is_fortran, dtype = files.read_npy_header(what, file, available, limits, stacked=True)
    if is_fortran:  # Its rows are not stored one after another.
        file.seek(0)
        return _column_in_memory(InputEntry(name, files.read_array(what, file, available, limits)))

    def row(index: int) -> torch.Tensor:
        data = bytearray(file.read(math.prod(shape[1:]) * dtype.itemsize))
        return files.from_array(np.frombuffer(data, dtype).reshape(shape[1:]))

    return _Column(name, shape, row)


def _safetensors_columns(path: Path, limits: Limits) -> list[_Column]:
    def row(name: str, index: int) -> torch.Tensor:
        # Opened each time, since what was read of a mapped file stays resident until it is closed.
        with safetensors.safe_open(path, framework="pt") as file:
            return files.checked_tensor(f"Input {name!r}", file.get_slice(name)[index], limits).clone()

    with safetensors.safe_open(path, framework="pt") as file:
        names = file.keys()
        return [_Column(n, tuple(file.get_slice(n).get_shape()), functools.partial(row, n)) for n in names]


def _column_in_memory(entry: InputEntry) -> _Column:
    value = entry.value

    def row(index: int) -> Any:
        if not isinstance(value, Numbers):
            return value[index].clone()
        size = math.prod(value.shape[1:])
        return Numbers(value.shape[1:], value.values[index * size : (index + 1) * size])

    return _Column(entry.name, tuple(getattr(value, "shape", ())), row)

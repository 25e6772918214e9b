"""Read an inputs file. Its content decides the format, never its name."""

import contextlib
import functools
import itertools
import json
import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors.torch
import torch
from numpy.typing import NDArray

from torchkiln._dtypes import dtype_name
from torchkiln._errors import Code, TorchKilnError
from torchkiln._inputs.entries import DTYPES, InputEntry, SuppliedInputs, check_shape, invalid_inputs
from torchkiln._inputs.json_text import read_json
from torchkiln._schemas.options import Limits
from torchkiln._torch import pytree

NPY_MAGIC = b"\x93NUMPY"

_FORMATS = "Send .npz, .npy, safetensors, JSON, or torch.save of a tensor, tuple, list or dict."
_OTHER_FORMATS = {
    b"\x89PNG": ("a PNG image", "Decode and normalise it as the model expects, and save the array as .npy."),
    b"\xff\xd8\xff": (
        "a JPEG image",
        "Decode and normalise it as the model expects, and save the array as .npy.",
    ),
    b"\x1f\x8b": ("a gzip file", "Unpack it first."),
}


def head_of(path: Path) -> bytes:
    """The bytes that tell a file's format."""
    try:
        with path.open("rb") as file:
            head = file.read(9)
    except OSError as error:
        raise invalid_inputs(f"The inputs file {path} cannot be read: {error.strerror}.") from None
    if not head:
        raise invalid_inputs("The inputs file is empty.", _FORMATS)
    return head


def read_inputs(path: Path, limits: Limits) -> SuppliedInputs:
    head = head_of(path)
    for magic, (name, hint) in _OTHER_FORMATS.items():
        # A safetensors file starts with a length, which may look like any of these.
        if head.startswith(magic) and not is_safetensors(head):
            raise invalid_inputs(f"The inputs file is {name}, which holds no tensors.", f"{hint} {_FORMATS}")
    if is_safetensors(head):
        kind, read = "a safetensors file", _read_safetensors
    elif head.startswith(NPY_MAGIC):
        kind, read = "an .npy file", _read_npy
    elif head.startswith(b"PK"):
        kind, read = "an .npz or torch.save archive", _read_archive
    elif head.startswith(b"\x80"):
        kind, read = "a pickle", _read_torch
    else:
        kind, read = "text", _read_text
    with reading(kind):
        return read(path, limits)


@contextlib.contextmanager
def reading(kind: str) -> Iterator[None]:
    try:
        yield
    except (TorchKilnError, MemoryError):
        raise
    except Exception as error:  # each library has its own ways to fail on a damaged file
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise invalid_inputs(
            f"The inputs file starts like {kind}, but is truncated or damaged: {cause}", _FORMATS
        ) from error


def is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def is_zip(path: Path) -> bool:
    """By its start too, since an array's last bytes may look like a zip's."""
    return head_of(path).startswith(b"PK") and zipfile.is_zipfile(path)


def is_binary(head: bytes) -> bool:
    """Whether a file starts like a known format other than text."""
    return is_safetensors(head) or head.startswith((NPY_MAGIC, b"PK\x03\x04", b"\x80", *_OTHER_FORMATS))


def as_safetensors(tensors: Mapping[str, torch.Tensor]) -> bytes:
    # safetensors refuses tensors that share memory.
    dense = {
        name: each.detach().clone(memory_format=torch.contiguous_format) for name, each in tensors.items()
    }
    return safetensors.torch.save(dense)


def unpacked_size(path: Path) -> int:
    """The size of a zip archive's members, or of any other file itself."""
    try:
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        return path.stat().st_size


def _read_text(path: Path, limits: Limits) -> SuppliedInputs:
    content = path.read_bytes()
    text = content.decode(json.detect_encoding(content), errors="replace")
    if not text.lstrip().startswith(("[", "{")):
        if _is_csv(text):
            raise invalid_inputs(
                "The inputs file is CSV, which gives no dtype or shape.",
                f'Convert it, as with np.save("x.npy", np.loadtxt(path, delimiter=",", ndmin=2)). {_FORMATS}',
            )
        raise invalid_inputs(
            f"The inputs file is in no known format: it starts with {content[:24]!r}.", _FORMATS
        )
    try:
        return read_json(content.decode(json.detect_encoding(content)), limits)
    except UnicodeError as error:
        raise invalid_inputs(
            f"The inputs' JSON must be UTF-8, or UTF-16 with a byte-order mark: {error}."
        ) from None


def _is_csv(text: str) -> bool:
    """Whether the first lines are all numbers, or all have the same number of separators."""
    lines = text[:100_000].strip().splitlines()[:5]
    if all(re.fullmatch(r"[-+.\deE ]+", line) for line in lines):
        return bool(lines)
    counts = ({line.count(separator) for line in lines} for separator in ",;\t")
    return "".join(lines).replace("\t", "").isprintable() and any(
        len(each) == 1 and 0 not in each for each in counts
    )


def _read_safetensors(path: Path, limits: Limits) -> SuppliedInputs:
    with safetensors.safe_open(path, framework="pt") as file:
        names = file.keys()
        entries = [
            InputEntry(name, checked_tensor(f"Input {name!r}", file.get_tensor(name), limits).clone())
            for name in names
        ]
    return SuppliedInputs(tuple(entries), ordered=False)


def _read_npy(path: Path, limits: Limits) -> SuppliedInputs:
    with path.open("rb") as file:
        return SuppliedInputs((InputEntry(None, read_array("The input", file, path.stat().st_size, limits)),))


def _read_archive(path: Path, limits: Limits) -> SuppliedInputs:
    limits.check_unpacked("The inputs file", unpacked_size(path))
    with zipfile.ZipFile(path) as archive:
        members = [m for m in archive.infolist() if not m.is_dir() and not m.filename.startswith("__MACOSX/")]
        names = [member.filename for member in members]
        if any(name.endswith(("/constants.pkl", "/archive_format")) for name in names):
            raise invalid_inputs("The inputs file holds a model, not inputs.", "Were the two files swapped?")
        if any(name.endswith("/data.pkl") for name in names):
            return _read_torch(path, limits)
        entries = []
        for member in members:
            if not member.filename.endswith(".npy"):
                raise invalid_inputs(
                    f"The inputs file is a zip of other things, such as {member.filename!r}.", _FORMATS
                )
            name = member.filename.removesuffix(".npy")
            with archive.open(member) as file:
                entries.append(
                    InputEntry(name, read_array(f"Input {name!r}", file, member.file_size, limits))
                )
    return SuppliedInputs(tuple(entries))


def read_array(what: str, file: IO[bytes], available: int, limits: Limits) -> torch.Tensor:
    """Read one .npy array. Its header is checked first, since NumPy allocates whatever that claims."""
    read_npy_header(what, file, available, limits)
    file.seek(0)
    return from_array(np.lib.format.read_array(file, allow_pickle=False))


def read_npy_header(
    what: str, file: IO[bytes], available: int, limits: Limits, *, stacked: bool = False
) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether it is in Fortran order, and the dtype. If `stacked`, the limit is for one row."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.name not in DTYPES:
        raise _unknown_dtype(what, dtype.name)
    check_shape(what, shape)
    size = math.prod(shape) * dtype.itemsize
    limits.check_tensor(what, math.prod(shape[stacked:]) * dtype.itemsize)
    if size > available - file.tell():
        raise invalid_inputs(
            f"{what} is truncated: {dtype.name}{list(shape)} takes {size:,} bytes, "
            f"but {available - file.tell():,} came."
        )
    return shape, is_fortran, dtype


def from_array(array: NDArray[Any]) -> torch.Tensor:
    if array.dtype.kind == "b":  # generated code takes a bool to be exactly 0 or 1
        array = np.asarray(array.view(np.uint8) != 0)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C", copy=False))


def _read_torch(path: Path, limits: Limits) -> SuppliedInputs:
    try:
        # As an open file, or torch.load would go by a name that ends in .safetensors.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            saved = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        foreign = re.search(r"GLOBAL (\S+)", str(error))
        raise invalid_inputs(
            "The inputs file must hold tensors and plain containers from torch.save, but "
            + (f"holds a {foreign[1]}." if foreign else "is another kind of pickle, or damaged."),
            "Save tensors alone, as in torch.save(dict(batch), path).",
        ) from None

    def checked(position: int, entry: InputEntry) -> InputEntry:
        check = functools.partial(checked_tensor, f"Input {entry.name or position!r}", limits=limits)
        return InputEntry(entry.name, pytree.tree_map_only(torch.Tensor, check, entry.value))

    return SuppliedInputs(tuple(itertools.starmap(checked, enumerate(as_supplied(saved).entries))))


def as_supplied(saved: Any) -> SuppliedInputs:
    """The entries of a dict, of a tuple or list, or one alone."""
    if isinstance(saved, Mapping):
        return SuppliedInputs(tuple(InputEntry(str(key), value) for key, value in saved.items()))
    values = saved if isinstance(saved, tuple | list) else [saved]
    return SuppliedInputs(tuple(InputEntry(None, value) for value in values))


def checked_tensor(what: str, tensor: torch.Tensor, limits: Limits) -> torch.Tensor:
    if dtype_name(tensor.dtype) not in DTYPES:
        raise _unknown_dtype(what, dtype_name(tensor.dtype))
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise invalid_inputs(
            f"{what} must be a dense tensor with data, but is sparse, nested or on the meta device."
        )
    limits.check_tensor(what, tensor.numel() * tensor.element_size())
    return tensor.detach()


def _unknown_dtype(what: str, name: str) -> TorchKilnError:
    return invalid_inputs(
        f"{what} has the dtype {name}; the known ones are {', '.join(DTYPES)}.", code=Code.WRONG_DTYPE
    )

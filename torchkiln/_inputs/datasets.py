"""Read a dataset, one call at a time: from Python, a stacked inputs file, or many inputs files."""

import contextlib
import itertools
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchkiln._errors import TorchKilnError, in_words
from torchkiln._inputs.binding import bind, choose_call
from torchkiln._inputs.entries import SuppliedInputs, invalid_inputs
from torchkiln._inputs.files import as_safetensors, is_zip, read_inputs, reading, unpacked_size
from torchkiln._inputs.stacked import read_stacked
from torchkiln._schemas.options import Limits, RunOptions
from torchkiln._system.files import file_order, files_under, is_clutter
from torchkiln.frontend.loading.model import Model
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.structure import Call


@dataclass(frozen=True)
class Sample:
    """One call of a dataset of `total` calls. `source` is the file or line that it came from."""

    index: int
    call: Call
    total: int | None = None
    source: str = ""
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return sample_name(self.index, self.source)


def sample_name(index: int, source: str = "") -> str:
    return f"sample {index} ({source})" if source else f"sample {index}"


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Say in an error which sample it is about."""
    try:
        yield
    except TorchKilnError as error:
        message = f"The dataset's {name} cannot be used. {error.message}"
        raise TorchKilnError(
            message, code=error.code, stage="dataset", hint=error.hint, status=error.status
        ) from error


def peek(samples: Iterator[Sample]) -> tuple[Sample, Iterator[Sample]]:
    """The first sample, and all of them. This finds a dataset unusable before anything is compiled."""
    first = next(samples, None)
    if first is None:
        raise invalid_inputs("The dataset holds no samples.")
    return first, itertools.chain([first], samples)


def choose_example(
    model: Model, inputs: Path | None, first: Sample | None, options: RunOptions, limits: Limits
) -> tuple[Call, list[str]]:
    """As `choose_call`, with the dataset's first sample as the last resort."""
    if first and not (inputs or model.examples or options.input_specs):
        return first.call, list(first.notes)
    return choose_call(model, inputs, options, limits)


def from_iterable(model: Model, calls: Iterable[Any], example: Call | None) -> Iterator[Sample]:
    """Each item is a tuple, list or dict of arguments, or one tensor."""
    if isinstance(calls, Mapping) or not (isinstance(calls, Iterable) or hasattr(calls, "__getitem__")):
        raise invalid_inputs(f"The dataset must be an iterable of calls or a path, but is {in_words(calls)}.")
    takes_one_dict = example and len(example.args) == 1 and isinstance(example.args[0], Mapping)
    names, total = {argument.name for argument in model.arguments}, None
    with contextlib.suppress(TypeError):  # A DataLoader over a stream has the method, but no length.
        total = len(calls) if isinstance(calls, Sized) else None
    for index, item in enumerate(calls):
        if isinstance(item, Mapping):
            call = (
                Call((dict(item),)) if takes_one_dict and not names >= item.keys() else Call((), dict(item))
            )
        elif isinstance(item, tuple | list | torch.Tensor):
            call = Call((item,) if torch.is_tensor(item) else tuple(item))
        else:
            raise invalid_inputs(
                f"The dataset's {sample_name(index)} must be a tuple or a dict of arguments, "
                f"but is {in_words(item)}."
            )
        yield Sample(index, call, total)


def from_path(model: Model, path: Path, limits: Limits) -> Iterator[Sample]:
    if path.is_dir():
        files = files_under(path)
        samples = _from_files(((str(file.relative_to(path)), file) for file in files), len(files), limits)
    elif members := _inputs_files_in_zip(model, path, limits):
        samples = _from_files(_extracted(path, members), len(members), limits)
    else:
        samples = (("", total, supplied) for total, supplied in read_stacked(path, limits))
    for index, (source, total, supplied) in enumerate(samples):
        with naming(sample_name(index, source)):
            call, notes = bind(model, supplied)
        yield Sample(index, call, total, source, tuple(notes))


def _from_files(
    files: Iterable[tuple[str, Path]], total: int, limits: Limits
) -> Iterator[tuple[str, int, SuppliedInputs]]:
    for index, (source, file) in enumerate(files):
        with naming(sample_name(index, source)):
            supplied = read_inputs(file, limits)
        yield source, total, supplied


def _inputs_files_in_zip(model: Model, path: Path, limits: Limits) -> list[str]:
    """Nothing for any other file, and for the zips that are one inputs file: .npz and torch.save."""
    if not is_zip(path):
        return []
    with reading("a zip"), zipfile.ZipFile(path) as archive:
        names = [each.filename for each in archive.infolist() if not each.is_dir()]
    limits.check_unpacked("The dataset", unpacked_size(path))
    names = sorted((name for name in names if not is_clutter(name)), key=file_order)
    if any(name.endswith(("/data.pkl", "/archive_format")) for name in names):
        return []
    # An .npz is a zip of .npy files too, but has only one for each input.
    if all(name.endswith(".npy") and "/" not in name for name in names) and (
        len(names) <= len(model.arguments) or all(re.fullmatch(r"(arr|args)_\d+\.npy", n) for n in names)
    ):
        return []
    return names


def _extracted(path: Path, members: list[str]) -> Iterator[tuple[str, Path]]:
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "sample"
        for index, name in enumerate(members):
            with naming(sample_name(index, name)), reading("a zip"):
                file.unlink(missing_ok=True)
                with archive.open(name) as member, file.open("wb") as copy:
                    shutil.copyfileobj(member, copy)
            yield name, file


def as_inputs_file(model: Model, program: Program, call: Call) -> bytes:
    """The call as safetensors, under the names that bind it to the model again."""
    signature = program.signature
    tensors = zip(signature.inputs, signature.flatten(call.args, call.kwargs), strict=True)
    named = {spec.name: tensor for spec, tensor in tensors}
    if model.format != "export":  # whose numbers are built in
        given = dict(zip((each.name for each in model.arguments), call.args, strict=False), **call.kwargs)
        numbers = {name: value for name, value in given.items() if isinstance(value, int | float)}
        named |= {name: torch.from_numpy(np.array(value)) for name, value in numbers.items()}
    return as_safetensors(named)

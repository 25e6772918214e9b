"""An artifact, loaded and called, with neither torch nor torch-mlir."""

import contextlib
import functools
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import ValidationError

from torchkiln._artifact import arrays
from torchkiln._artifact.description import Contents, Description, is_complex
from torchkiln._artifact.format import BlockFile
from torchkiln._dtypes import BY_NAME
from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.options import parse_options
from torchkiln._system.files import FilePath
from torchkiln.backend.runtime.cpu import missing_features
from torchkiln.backend.runtime.executable import Executable, ObjectCode
from torchkiln.backend.runtime.instance import Array, Instance
from torchkiln.backend.runtime.locks import fork_safe_lock
from torchkiln.backend.runtime.resources import default_threads
from torchkiln.frontend.calling import trees
from torchkiln.frontend.calling.memory import check_memory
from torchkiln.frontend.calling.sizes import REMEMBERED_SHAPES, check_sizes


class LoadedVersion:
    """The code for one kind of call."""

    def __init__(self, description: Description, executable: Executable, instance: Instance) -> None:
        self.description, self.executable, self.instance = description, executable, instance
        self._changed_inputs = description.changed_inputs
        self._in_place = instance.updated_in_place(description.mutated)
        self._check_sizes = functools.lru_cache(REMEMBERED_SHAPES)(
            functools.partial(check_sizes, description)
        )

    def accept(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], list[Array]]:
        """The call's inputs, as they came and as arrays. Raises unless this code is right for them."""
        description = self.description
        values = trees.flatten(description.arguments, description.positional, args, kwargs)
        given = list(map(arrays.checked, description.inputs, values))
        self._check_sizes(tuple([array.shape for array in given]))
        for index in self._changed_inputs:
            arrays.check_writable(description.inputs[index], values[index])
        if self._changed_inputs or description.layouts:
            check_memory(description, given, values, Code.BAD_INPUT)
        return values, given

    def run(
        self, values: Sequence[Any], given: Sequence[Array], state: dict[str, Array], kind: arrays.Kind
    ) -> Any:
        """Puts the new buffers into `state`. They may be the old ones, changed in place."""
        description = self.description
        first_change = len(description.result_dtypes) - len(description.mutated)
        first_state = first_change + len(self._changed_inputs)
        buffers = [state[spec.name] for spec in description.state]
        operands, changing = [*map(arrays.dense, given), *buffers], [*values, *buffers]

        def allocate(index: int, shape: tuple[int, ...]) -> tuple[Any, int]:
            own = self._in_place.get(index)
            if own is not None and arrays.address(changing[own]) == operands[own].ctypes.data:
                return changing[own], operands[own].ctypes.data
            if index < first_state:
                dtype = description.result_dtypes[index]
                return kind.new(dtype, shape[:-1] if is_complex(dtype) else shape)
            array = np.empty_like(buffers[index - first_state])
            return array, array.ctypes.data

        if description.is_random:
            operands.append(np.array(kind.seed(), np.int64))
        shapes = [(*array.shape, 2) if array.dtype.kind == "c" else array.shape for array in operands]
        results = self.instance.run([array.ctypes.data for array in operands], shapes, allocate)
        if buffers:
            state.update(zip([spec.name for spec in description.state], results[first_state:], strict=True))
        for index, value in zip(self._changed_inputs, results[first_change:], strict=False):
            arrays.write(values[index], description.inputs[index], value)
        return trees.rebuild(description.result, results, values)


class LoadedModel:
    """Called like the compiled model that was saved, from any number of threads.

    Results are tensors if any input is one, and NumPy arrays if not.
    """

    def __init__(
        self, versions: Sequence[LoadedVersion], state: dict[str, Array], mapped: BlockFile | None
    ) -> None:
        self._versions, self._state, self._mapped = versions, state, mapped
        self._lock = fork_safe_lock() if state else contextlib.nullcontext()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        version, (values, given) = choose_version(self._versions, args, kwargs)
        if self._mapped:
            self._mapped.check_unchanged()
        with self._lock:
            result = version.run(values, given, self._state, arrays.kind_of(values))
        if self._mapped:
            self._mapped.check_unchanged()
        return result

    @property
    def precision(self) -> str:
        """That of the compiled model that was saved."""
        return self._versions[0].description.precision

    def __repr__(self) -> str:
        inputs = ", ".join(
            f"{s.name}: {s.dtype} {s.shape_text}" for s in self._versions[0].description.inputs
        )
        return f"<loaded model ({inputs}){'' if self.precision == 'exact' else f', {self.precision}'}>"


def choose_version(
    versions: Sequence[LoadedVersion], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[LoadedVersion, tuple[list[Any], list[Array]]]:
    """The first version that accepts the call. If none does, the first one's refusal is raised."""
    try:
        return versions[0], versions[0].accept(args, kwargs)
    except TorchKilnError:
        for version in versions[1:]:
            with contextlib.suppress(TorchKilnError):
                return version, version.accept(args, kwargs)
        raise


class Artifact:
    """A file's contents, whose code is not loaded yet. `codes` has each block of code."""

    def __init__(self, path: FilePath) -> None:
        self.file = file = BlockFile(path)
        try:
            self.contents = (
                Contents.model_validate_json(file.read(0))
                if file.version > 1
                else Contents.of_format_1(Description.model_validate_json(file.read(0)), len(file.extents))
            )
            blocks = {variant.code for version in self.contents.versions for variant in version.variants}
            self.codes = {block: ObjectCode.from_bytes(file.read(block)) for block in blocks}
        except (IndexError, KeyError, ValidationError, zipfile.BadZipFile) as error:
            raise file.malformed(type(error).__name__) from error

    @property
    def levels(self) -> list[str]:
        """The x86-64 level of each target, best first."""
        return [self.codes[variant.code].manifest.level for variant in self.contents.versions[0].variants]

    def best_level(self) -> str:
        """The best that this processor runs, or else the least, whose refusal says what it lacks."""
        return next((level for level in self.levels if not missing_features(level)), self.levels[-1])

    def load_versions(self, level: str, threads: int, mmap: bool = True) -> list[LoadedVersion]:
        read, versions = self.file.mapped if mmap else self.file.copied, []
        for version in self.contents.versions:
            variant = version.variants[self.levels.index(level)]
            executable = self.codes[variant.code].load()
            instance = executable.restore(list(map(read, variant.weights)), threads)
            versions.append(LoadedVersion(version.description, executable, instance))
        self.file.check_unchanged()
        return versions

    def state(self) -> dict[str, Array]:
        """The buffers that the model changes, as they were saved."""
        specs = {spec.name: spec for version in self.contents.versions for spec in version.description.state}
        return {
            name: self.file.copied([self.contents.state[name]])
            .view(spec.dtype if is_complex(spec.dtype) else BY_NAME[spec.dtype].numpy)
            .reshape([size or 0 for size in spec.shape])
            for name, spec in specs.items()
        }


def load(path: FilePath, *, threads: int | None = None, mmap: bool = True) -> LoadedModel:
    """Load what `compiled.save(path)` wrote. It is native code, so load only what you trust.

    `threads` defaults to PyTorch's count if torch is imported, else to `OMP_NUM_THREADS` or all cores, within
    the container's quota. Weights are mapped from the file, or copied if `mmap` is false.
    """
    threads = parse_options({"threads": threads}).threads or default_threads()
    artifact = Artifact(path)
    state, versions = artifact.state(), artifact.load_versions(artifact.best_level(), threads, mmap)
    return LoadedModel(versions, state, artifact.file if artifact.file.is_mapped else None)

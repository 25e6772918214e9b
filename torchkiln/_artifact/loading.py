"""An artifact, loaded and called, with neither torch nor torch-mlir."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import ValidationError

from torchkiln._artifact import arrays
from torchkiln._artifact.description import Description
from torchkiln._artifact.format import malformed, read_blocks
from torchkiln._dtypes import BY_NAME
from torchkiln._errors import Code
from torchkiln._schemas.options import parse_options
from torchkiln._system.files import FilePath
from torchkiln.backend.runtime.executable import Executable
from torchkiln.backend.runtime.instance import Array, Instance
from torchkiln.backend.runtime.locks import fork_safe_lock
from torchkiln.backend.runtime.resources import default_threads
from torchkiln.frontend.calling import trees
from torchkiln.frontend.calling.contract import ArrayType
from torchkiln.frontend.calling.memory import check_memory
from torchkiln.frontend.calling.sizes import REMEMBERED_SHAPES, check_sizes


class LoadedModel:
    """Called like the compiled model that was saved, from any number of threads.

    Results are tensors if any input is one, and NumPy arrays if not.
    """

    def __init__(self, description: Description, instance: Instance, state: Sequence[Array]) -> None:
        self._description = description
        self._instance = instance
        self._state = list(state)
        self._lock = fork_safe_lock() if state else contextlib.nullcontext()
        self._changed_inputs = description.changed_inputs
        self._check_sizes = functools.lru_cache(REMEMBERED_SHAPES)(
            functools.partial(check_sizes, description)
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        description = self._description
        values = trees.flatten(description.arguments, description.positional, args, kwargs)
        given = list(map(arrays.checked, description.inputs, values))
        self._check_sizes(tuple([array.shape for array in given]))
        for index in self._changed_inputs:
            arrays.check_writable(description.inputs[index], values[index])
        if self._changed_inputs or description.layouts:
            check_memory(description, given, values, Code.BAD_INPUT)
        kind = arrays.kind_of(values)
        first_change = len(description.result_dtypes) - len(description.mutated)
        first_state = first_change + len(self._changed_inputs)

        def allocate(index: int, shape: tuple[int, ...]) -> tuple[Any, int]:
            if index < first_state:
                return kind.new(description.result_dtypes[index], shape)
            array = np.empty_like(self._state[index - first_state])
            return array, array.ctypes.data

        with self._lock:
            operands = [*map(arrays.dense, given), *self._state]
            if description.is_random:
                operands.append(np.array(kind.seed(), np.int64))
            results = self._instance.run(
                [array.ctypes.data for array in operands], [array.shape for array in operands], allocate
            )
            self._state = results[first_state:]
        for index, value in zip(self._changed_inputs, results[first_change:], strict=False):
            arrays.write(values[index], description.inputs[index], value)
        return trees.rebuild(description.result, results, values)

    def __repr__(self) -> str:
        inputs = ", ".join(
            f"{spec.name}: {spec.dtype} {spec.shape_text}" for spec in self._description.inputs
        )
        return f"<loaded model ({inputs})>"


def load(path: FilePath, *, threads: int | None = None) -> LoadedModel:
    """Load what `compiled.save(path)` wrote. It is native code, so load only what you trust.

    `threads` defaults to PyTorch's count if torch is imported, else to `OMP_NUM_THREADS` or all cores.
    """
    threads = parse_options({"threads": threads}).threads or default_threads()
    blocks = read_blocks(path)
    try:
        description = Description.model_validate_json(bytes(blocks[0]))
        executable = Executable.from_bytes(bytes(blocks[1]))
    except (IndexError, KeyError, ValidationError) as error:
        raise malformed(path, type(error).__name__) from error
    count = len(description.state)
    state = list(map(_state, description.state, blocks[2:]))
    packed = [np.frombuffer(block, np.uint8) for block in blocks[2 + count :]]
    return LoadedModel(description, executable.restore(packed, threads), state)


def _state(spec: ArrayType, block: memoryview) -> Array:
    elements = np.frombuffer(block, BY_NAME[spec.dtype].numpy)
    return elements.reshape([size or 0 for size in spec.shape]).copy()

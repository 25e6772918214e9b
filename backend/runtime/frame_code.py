"""Tuned code with its packed weights, and the frames through which it is called."""

import ctypes
import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from torchkiln._dtypes import BY_MLIR
from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime import arena
from torchkiln.backend.runtime.cpu import CACHE_LINE
from torchkiln.backend.runtime.frame import PLAN, PREPARE, RUN, FrameLayout, Word
from torchkiln.backend.runtime.instance import Array
from torchkiln.backend.runtime.library import Library
from torchkiln.backend.runtime.manifest import KernelInfo, Manifest, Probe, Shape
from torchkiln.backend.runtime.openmp import find_pool
from torchkiln.backend.runtime.resources import available_resources
from torchkiln.backend.runtime.sharing import shared_pieces

_LINE_WORDS = CACHE_LINE // 8
_WORKSPACE_BYTES = int(Word.WORKSPACE_BYTES)  # a loop may plan at every step, and an enum is slow to read


@functools.cache
def _cores() -> int:
    return available_resources().cores


def out_of_memory(size: int) -> TorchKilnError:
    return TorchKilnError(
        f"These sizes need {size} bytes, and there is not that much memory.", code=Code.OUT_OF_MEMORY
    )


class Workspace:
    """Memory that only grows, shared by frames that never run at the same time."""

    def __init__(self) -> None:
        self._memory = arena.allocate(0)
        self._frames: list[memoryview] = []

    def share_with(self, words: memoryview) -> None:
        self._frames.append(words)
        words[Word.WORKSPACE] = self._memory.ctypes.data

    def reserve(self, size: int) -> None:
        if size > self._memory.size:
            try:
                self._memory = arena.allocate(size)
            except (OSError, OverflowError):
                raise out_of_memory(size) from None
            for words in self._frames:
                words[Word.WORKSPACE] = self._memory.ctypes.data


class FrameCode:
    """The entry points of tuned code, whose names end in `suffix`, and its packed weights."""

    def __init__(self, manifest: Manifest, library: Library, threads: int, suffix: str = "") -> None:
        self.manifest = manifest
        self.layout = FrameLayout.of(manifest.signature)
        self.threads = threads
        self.sleeps = threads > 1 and threads > _cores()
        self.plan, self.run = library.function(PLAN + suffix), library.function(RUN + suffix)
        self.constants = arena.allocate(manifest.constant_bytes)
        self._prepare = library.function(PREPARE + suffix)
        self.origins: Array | None = None

    def pack(self, weights: list[Array]) -> None:
        manifest = self.manifest
        for number, offset in manifest.copied_weights:
            weight = weights[number]
            self.constants[offset : offset + weight.nbytes] = weight.reshape(-1).view(np.uint8)
        table = np.array([weight.ctypes.data for weight in weights], np.int64)
        workspace = Workspace()
        frame = Frame(self, workspace, manifest.preparation_kernels)
        frame.words[Word.WEIGHTS] = table.ctypes.data
        # Checks on the inputs' sizes may fail here, where there are none. Preparation does not use them.
        self.plan(frame.arguments)
        workspace.reserve(frame.words[Word.PREPARE_BYTES])
        self._prepare(frame.arguments)

    def share(self) -> None:
        """Swap the packed weights for shared pieces, before the first call."""
        cuts = self.manifest.constant_cuts
        self._pieces = shared_pieces(self.constants, cuts)
        self.origins = np.array([piece.ctypes.data for piece in self._pieces], np.int64) - (0, *cuts)
        self.constants = self.constants[:0].copy()


class Frame:
    """The argument words of one call at a time. Its user notes in `planned` the sizes it is planned for."""

    def __init__(self, code: FrameCode, workspace: Workspace, kernels: int | None = None) -> None:
        kernels = len(code.manifest.kernels) if kernels is None else kernels
        self.code = code
        self.planned: object = None
        self.result_shapes: list[Shape] = []
        self._result_sizes: list[int] | None = None
        self._workspace = workspace
        self._ranks = [len(spec.shape) for spec in code.manifest.signature.results]
        self._memory = arena.allocate(8 * code.layout.words)
        self.words = words = self._memory.data.cast("q")
        self.address = address = self._memory.ctypes.data
        words[Word.OWN_ADDRESS] = address
        words[Word.ARGUMENT_TABLE] = address + 8 * Word.OWN_ADDRESS
        self.arguments = address + 8 * Word.ARGUMENT_TABLE
        words[Word.CONSTANTS] = code.constants.ctypes.data
        words[Word.PIECES] = 0 if code.origins is None else code.origins.ctypes.data
        words[Word.THREADS] = 1
        if code.threads > 1 and (pool := find_pool()):
            words[Word.THREADS] = code.threads
            words[Word.SLEEPS] = code.sleeps
            words[Word.LAUNCHER] = pool.launch
            words[Word.THREAD_NUMBER] = pool.thread_number
            words[Word.TEAM_SIZE] = pool.team_size
        words[Word.END_KERNEL] = kernels
        words[Word.COUNTER_STRIDE] = stride = -(-kernels // _LINE_WORDS) * _LINE_WORDS
        self._counters = arena.allocate(8 * stride * code.threads)
        words[Word.COUNTERS], words[Word.COUNTER_BYTES] = self._counters.ctypes.data, self._counters.size
        workspace.share_with(words)

    def plan(self, sizes: Iterable[int]) -> None:
        """Check the inputs' sizes, find the results' shapes and make room in the workspace."""
        words, layout = self.words, self.code.layout
        self.planned = None
        for word, size in enumerate(sizes, layout.input_shapes):
            words[word] = size
        self.code.plan(self.arguments)
        if words[0]:
            raise self.failure()
        self._workspace.reserve(words[_WORKSPACE_BYTES])
        if (found := words[layout.result_shapes :].tolist()) != self._result_sizes:
            self._result_sizes, remaining = found, iter(found)
            self.result_shapes = [tuple(itertools.islice(remaining, rank)) for rank in self._ranks]

    def failure(self) -> TorchKilnError:
        status, first, second = self.words[:3]
        self.words[Word.STATUS] = 0
        return self.code.manifest.failure(status, first, second)

    def run_timed(self) -> Array:
        """A row for each kernel: its seconds, its operations and its bytes."""
        clocks, costs = np.zeros((2, len(self.code.manifest.kernels) + 1, 2), np.int64)
        self.words[Word.CLOCKS], self.words[Word.COSTS] = clocks.ctypes.data, costs.ctypes.data
        self.code.plan(self.arguments)
        self.code.run(self.arguments)
        self.words[Word.CLOCKS] = self.words[Word.COSTS] = 0
        return np.column_stack([np.diff(clocks[:, 0] * 10**9 + clocks[:, 1]) * 1e-9, costs[:-1]])

    def run_traced(self) -> Iterator[tuple[KernelInfo, dict[str, Array]]]:
        """After each kernel, the values of the nodes that it stored."""
        manifest = self.code.manifest
        for number, kernel in enumerate(manifest.kernels):
            self.words[Word.FIRST_KERNEL], self.words[Word.END_KERNEL] = number, number + 1
            self.code.run(self.arguments)
            yield (
                kernel,
                {probe.node: self._read(probe) for probe in manifest.probes if probe.after == number},
            )

    def _read(self, probe: Probe) -> Array:
        dtype = np.dtype(BY_MLIR[probe.dtype].numpy)
        if not math.prod(probe.shape):
            return np.empty(probe.shape, dtype)
        word = Word.WORKSPACE if probe.result is None else self.code.layout.results + probe.result
        first = (ctypes.c_char * dtype.itemsize).from_address(self.words[word] + probe.byte_offset)
        start = np.frombuffer(memoryview(first), dtype)
        return np.lib.stride_tricks.as_strided(start, probe.shape, probe.byte_strides).copy()

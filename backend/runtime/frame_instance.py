"""Calls tuned code. A call allocates its results and nothing else."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from torchkiln._errors import TorchKilnError
from torchkiln.backend.runtime import arena
from torchkiln.backend.runtime.frame import PLAN, PREPARE, RUN, FrameLayout, Word
from torchkiln.backend.runtime.instance import Allocator, Array, Instance, Result, check_shapes, contiguous
from torchkiln.backend.runtime.library import Library
from torchkiln.backend.runtime.manifest import NUMPY_TYPES, KernelInfo, KernelProfile, Manifest, Shape
from torchkiln.backend.runtime.openmp import find_pool

_LINE_WORDS = 8
_PROFILE_SECONDS = 0.05
_PROFILE_CALLS = 25


class _Context:
    """A frame and its workspace, used by one call at a time and planned for one set of shapes."""

    def __init__(self, words: int, threads: int, constants: int, kernels: int) -> None:
        self._memory = arena.allocate(8 * words)
        self.words = self._memory.data.cast("q")
        address = self._memory.ctypes.data
        self.words[Word.OWN_ADDRESS] = address
        self.words[Word.ARGUMENT_TABLE] = address + 8 * Word.OWN_ADDRESS
        self.arguments = address + 8 * Word.ARGUMENT_TABLE
        self.words[Word.CONSTANTS] = constants
        self.words[Word.THREADS] = 1
        if threads > 1 and (pool := find_pool()):
            self.words[Word.THREADS] = threads
            self.words[Word.LAUNCHER] = pool.launch
            self.words[Word.THREAD_NUMBER] = pool.thread_number
            self.words[Word.TEAM_SIZE] = pool.team_size
        self.words[Word.END_KERNEL] = kernels
        self.words[Word.COUNTER_STRIDE] = stride = -(-kernels // _LINE_WORDS) * _LINE_WORDS
        self._counters = arena.allocate(8 * stride * threads)
        self.words[Word.COUNTERS], self.words[Word.COUNTER_BYTES] = (
            self._counters.ctypes.data,
            self._counters.size,
        )
        self.workspace = arena.allocate(0)
        self.shapes: list[Shape] | None = None
        self.result_shapes: list[Shape] = []
        self.reserve(0)

    def reserve(self, size: int) -> None:
        if size > self.workspace.size:
            try:
                self.workspace = arena.allocate(size)
            except (OSError, OverflowError):
                raise TorchKilnError(
                    f"These sizes need a workspace of {size} bytes, and there is not that much memory.",
                    code="out_of_memory",
                    stage="run",
                ) from None
        self.words[Word.WORKSPACE] = self.workspace.ctypes.data


class FrameInstance(Instance):
    def __init__(self, manifest: Manifest, library: Library, weights: Sequence[Array], threads: int) -> None:
        super().__init__(manifest, library)
        self._layout = FrameLayout.of(manifest.signature)
        self._threads = threads
        self._plan, self._run = library.function(PLAN), library.function(RUN)
        self._constants = arena.allocate(manifest.constant_bytes)
        self._idle: list[_Context] = []
        self._prepare(contiguous(manifest.signature.weights, weights, "weight"))

    def run(
        self, addresses: Sequence[int], shapes: Sequence[Shape], allocate: Allocator[Result]
    ) -> list[Result]:
        # Written out in full: this is most of the time of a small model's call.
        try:
            context = self._idle.pop()
        except IndexError:
            context = self._new_context()
        try:
            if shapes != context.shapes:
                self._plan_for(context, shapes)
            words, word, results = context.words, self._layout.inputs, []
            for address in addresses:
                words[word] = address
                word += 1
            for number, shape in enumerate(context.result_shapes):
                result, words[word + number] = allocate(number, shape)
                results.append(result)
            self._run(context.arguments)
            if words[0]:
                raise self._failure(context)
            return results
        finally:
            self._idle.append(context)

    def profile(self, *arrays: Array) -> list[KernelProfile]:
        kernels = self._manifest.kernels
        clocks, costs = np.zeros((len(kernels) + 1, 2), np.int64), np.zeros((len(kernels) + 1, 2), np.int64)
        samples: list[Array] = []
        with self._ready(arrays) as (context, _):
            context.words[Word.CLOCKS], context.words[Word.COSTS] = clocks.ctypes.data, costs.ctypes.data
            self._plan(context.arguments)
            while not samples or (len(samples) < _PROFILE_CALLS and np.sum(samples) < _PROFILE_SECONDS):
                self._run(context.arguments)
                samples.append(np.diff(clocks[:, 0] * 10**9 + clocks[:, 1]) * 1e-9)
        seconds = [float(statistics.median(times)) for times in zip(*samples, strict=True)]
        return [
            KernelProfile(*row, *cost)
            for row, cost in zip(zip(kernels, seconds, strict=True), costs.tolist(), strict=False)
        ]

    def trace(self, *arrays: Array) -> Iterator[tuple[KernelInfo, dict[str, Array]]]:
        with self._ready(arrays) as (context, results):
            for number, kernel in enumerate(self._manifest.kernels):
                context.words[Word.FIRST_KERNEL], context.words[Word.END_KERNEL] = number, number + 1
                self._run(context.arguments)
                values = {}
                for probe in (probe for probe in self._manifest.probes if probe.after == number):
                    memory = context.workspace if probe.result is None else results[probe.result]
                    values[probe.node] = np.ndarray(
                        probe.shape,
                        NUMPY_TYPES[probe.dtype],
                        memory.data,
                        probe.byte_offset,
                        probe.byte_strides,
                    ).copy()
                yield kernel, values

    def _new_context(self, kernels: int | None = None) -> _Context:
        count = len(self._manifest.kernels) if kernels is None else kernels
        return _Context(self._layout.words, self._threads, self._constants.ctypes.data, count)

    def _prepare(self, weights: list[Array]) -> None:
        for number, offset in self._manifest.copied_weights:
            self._constants[offset : offset + weights[number].nbytes] = (
                weights[number].reshape(-1).view(np.uint8)
            )
        table = np.array([weight.ctypes.data for weight in weights], np.int64)
        context = self._new_context(self._manifest.preparation_kernels)
        context.words[Word.WEIGHTS] = table.ctypes.data
        # Checks on the inputs' sizes may fail here, where there are none. Preparation does not use them.
        self._plan(context.arguments)
        context.reserve(context.words[Word.PREPARE_BYTES])
        self._library.function(PREPARE)(context.arguments)

    def _plan_for(self, context: _Context, shapes: Sequence[Shape]) -> None:
        signature, words = self._manifest.signature, context.words
        check_shapes(signature.inputs, shapes, "input")
        context.shapes = None
        for word, size in enumerate(itertools.chain(*shapes), self._layout.input_shapes):
            words[word] = size
        self._plan(context.arguments)
        if words[Word.STATUS]:
            raise self._failure(context)
        context.reserve(words[Word.WORKSPACE_BYTES])
        sizes = iter(words[self._layout.result_shapes :])
        context.result_shapes = [
            tuple(itertools.islice(sizes, len(spec.shape))) for spec in signature.results
        ]
        context.shapes = list(shapes)

    def _failure(self, context: _Context) -> TorchKilnError:
        status, first, second = context.words[:3]
        context.words[Word.STATUS] = 0
        return self._manifest.failure(status, first, second)

    @contextmanager
    def _ready(self, arrays: Sequence[Array]) -> Iterator[tuple[_Context, list[Array]]]:
        """A context of its own, set up for a call on `arrays`, and the results that the call will fill."""
        inputs = contiguous(self._manifest.signature.inputs, arrays, "input")
        context = self._new_context()
        self._plan_for(context, [array.shape for array in inputs])
        results = [self._new_array(number, shape)[0] for number, shape in enumerate(context.result_shapes)]
        for word, array in enumerate(inputs + results, self._layout.inputs):
            context.words[word] = array.ctypes.data
        yield context, results
        if context.words[Word.STATUS]:
            raise self._failure(context)

"""Calls tuned code. A call allocates its results and nothing else."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torchkiln.backend.runtime.frame_code import Frame, FrameCode, Workspace
from torchkiln.backend.runtime.instance import (
    Allocator,
    Array,
    Instance,
    Result,
    check_shapes,
    contiguous,
    median_profile,
)
from torchkiln.backend.runtime.library import Library
from torchkiln.backend.runtime.manifest import KernelInfo, KernelProfile, Manifest, Shape


class FrameInstance(Instance):
    def __init__(self, manifest: Manifest, library: Library, threads: int) -> None:
        super().__init__(manifest, library)
        self._code = FrameCode(manifest, library, threads)
        self._run, self._first_input = self._code.run, self._code.layout.inputs
        self._idle: list[Frame] = []

    def pack(self, weights: list[Array]) -> None:
        self._code.pack(weights)

    def packed(self) -> list[Array]:
        return [self._code.constants]

    def share_packed(self) -> None:
        self._code.share()

    def adopt(self, packed: Sequence[Array]) -> None:
        (self._code.constants,) = packed

    def run(
        self, addresses: Sequence[int], shapes: Sequence[Shape], allocate: Allocator[Result]
    ) -> list[Result]:
        # Written out in full: this is most of the time of a small model's call.
        try:
            frame = self._idle.pop()
        except IndexError:
            frame = Frame(self._code, Workspace())
        try:
            if shapes != frame.planned:
                self._plan(frame, shapes)
            words, word, results = frame.words, self._first_input, []
            for address in addresses:
                words[word] = address
                word += 1
            for number, shape in enumerate(frame.result_shapes):
                result, words[word + number] = allocate(number, shape)
                results.append(result)
            self._run(frame.arguments)
            if words[0]:
                raise frame.failure()
            return results
        finally:
            self._idle.append(frame)

    def profile(self, *arrays: Array) -> list[KernelProfile]:
        with self._ready(arrays) as frame:
            return median_profile(self._manifest.kernels, frame.run_timed)

    def trace(self, *arrays: Array) -> Iterator[tuple[KernelInfo, dict[str, Array]]]:
        with self._ready(arrays) as frame:
            yield from frame.run_traced()

    def _plan(self, frame: Frame, shapes: Sequence[Shape]) -> None:
        check_shapes(self._manifest.signature.inputs, shapes, "input")
        frame.plan(itertools.chain(*shapes))
        frame.planned = list(shapes)

    @contextmanager
    def _ready(self, arrays: Sequence[Array]) -> Iterator[Frame]:
        """A frame of its own, set up for a call on `arrays`."""
        inputs = contiguous(self._manifest.signature.inputs, arrays, "input")
        frame = Frame(self._code, Workspace())
        self._plan(frame, [array.shape for array in inputs])
        results = [self._new_array(number, shape)[0] for number, shape in enumerate(frame.result_shapes)]
        for word, array in enumerate(inputs + results, self._first_input):
            frame.words[word] = array.ctypes.data
        yield frame
        if frame.words[0]:
            raise frame.failure()

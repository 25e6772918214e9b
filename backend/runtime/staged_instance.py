"""Calls a program of several stages, each of them tuned code."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from torchkiln.backend.runtime.control import RunStage, nested
from torchkiln.backend.runtime.frame import stage_suffix
from torchkiln.backend.runtime.frame_code import Frame, FrameCode
from torchkiln.backend.runtime.instance import (
    Allocator,
    Array,
    Instance,
    Result,
    check_shapes,
    contiguous,
    median_profile,
)
from torchkiln.backend.runtime.interpreter import Action, Interpreter, Launcher
from torchkiln.backend.runtime.library import Library
from torchkiln.backend.runtime.manifest import KernelInfo, KernelProfile, Manifest, Shape


class StagedInstance(Instance):
    def __init__(self, manifest: Manifest, library: Library, threads: int) -> None:
        super().__init__(manifest, library)
        self._stages = [
            FrameCode(stage, library, threads, stage_suffix(number))
            for number, stage in enumerate(manifest.stages)
        ]
        self._idle: list[Interpreter] = []
        self._accepted: list[Shape] | None = None

    def pack(self, weights: list[Array]) -> None:
        assert self._manifest.control is not None
        for step in nested(self._manifest.control.steps):
            if isinstance(step, RunStage):
                self._stages[step.stage].pack([weights[number] for number in step.weights])

    def packed(self) -> list[Array]:
        return [stage.constants for stage in self._stages]

    def share_packed(self) -> None:
        for stage in self._stages:
            stage.share()

    def adopt(self, packed: Sequence[Array]) -> None:
        for stage, constants in zip(self._stages, packed, strict=True):
            stage.constants = constants

    def run(
        self, addresses: Sequence[int], shapes: Sequence[Shape], allocate: Allocator[Result]
    ) -> list[Result]:
        if shapes != self._accepted:
            check_shapes(self._manifest.signature.inputs, shapes, "input")
            self._accepted = list(shapes)
        try:
            interpreter = self._idle.pop()
        except IndexError:
            interpreter = Interpreter(self._manifest, self._library, self._stages)
        try:
            return interpreter.run(addresses, shapes, allocate)
        finally:
            self._idle.append(interpreter)

    def profile(self, *arrays: Array) -> list[KernelProfile]:
        """Each kernel's totals over a call: nothing in a branch not taken, and every step of a loop."""
        kernels = self._manifest.kernels
        totals = np.zeros((len(kernels), 3))
        by_stage = np.split(totals, np.cumsum([len(stage.kernels) for stage in self._manifest.stages]))

        def timed(stage: int, frame: Frame) -> Action:
            return lambda: np.add(by_stage[stage], frame.run_timed(), out=by_stage[stage])

        call = self._watched(arrays, timed)

        def sample() -> Array:
            totals[:] = 0
            call()
            return totals.copy()

        return median_profile(kernels, sample)

    def trace(self, *arrays: Array) -> Iterator[tuple[KernelInfo, dict[str, Array]]]:
        """The values from each kernel's last run. Kernels that did not run are left out."""
        latest: dict[int, list[tuple[KernelInfo, dict[str, Array]]]] = {}

        def traced(stage: int, frame: Frame) -> Action:
            return lambda: latest.update({stage: list(frame.run_traced())})

        self._watched(arrays, traced)()
        for kernels in latest.values():
            yield from kernels

    def _watched(self, arrays: Sequence[Array], launcher: Launcher) -> Callable[[], list[Array]]:
        """A call on `arrays`, whose stages `launcher` runs."""
        inputs = contiguous(self._manifest.signature.inputs, arrays, "input")
        interpreter = Interpreter(self._manifest, self._library, self._stages, launcher)
        return lambda: interpreter.run(
            [a.ctypes.data for a in inputs], [a.shape for a in inputs], self._new_array
        )

"""Interprets a staged program's control steps. It passes on addresses and sizes, and computes no data."""

import ctypes
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from torchkiln.backend.runtime.blocks import Block, Blocks, copy_of
from torchkiln.backend.runtime.control import (
    LARGEST_SIZE,
    ControlStep,
    For,
    If,
    MakeWritable,
    Measure,
    Move,
    RunStage,
    While,
    dead_after,
)
from torchkiln.backend.runtime.frame import REPEAT
from torchkiln.backend.runtime.frame_code import Frame, FrameCode, Workspace
from torchkiln.backend.runtime.instance import Allocator, Result
from torchkiln.backend.runtime.library import Library
from torchkiln.backend.runtime.manifest import Manifest, Shape, bad_size
from torchkiln.backend.runtime.native_loop import NativeLoop, copied_moves, is_worth_running_natively

Action: TypeAlias = Callable[[], object]
# Given a stage's number and its frame, the way to run it.
Launcher: TypeAlias = Callable[[int, Frame], Action]

# Building a loop's call table takes about as long as this many steps.
_INTERPRETED_STEPS = 8
_ENDLESS = 1 << 62
_read_flag, _read_integer = ctypes.c_bool.from_address, ctypes.c_int64.from_address


class Interpreter:
    """Runs one call at a time.

    Each step becomes a closure, since dispatch is most of the cost of a loop of small stages. No closure
    refers to the interpreter, or its packed weights would stay until a garbage collection.
    """

    def __init__(
        self,
        manifest: Manifest,
        library: Library,
        stages: Sequence[FrameCode],
        launcher: Launcher | None = None,
    ) -> None:
        assert manifest.control is not None
        control = manifest.control
        workspace = Workspace()
        self._frames = [Frame(stage, workspace) for stage in stages]
        self._repeat = library.function(REPEAT)
        self._launcher = launcher
        self._registers: list[Any] = [None] * control.registers
        self._blank = list(self._registers)
        self._blocks = Blocks(control, manifest.signature.results)
        self._actions = list(zip(map(self._action, control.steps), dead_after(control), strict=True))

    def run(
        self, addresses: Sequence[int], shapes: Sequence[Shape], allocate: Allocator[Result]
    ) -> list[Result]:
        registers = self._registers
        self._blocks.allocate = allocate
        try:
            for number, address in enumerate(addresses):
                registers[number] = address, tuple(shapes[number]), None
            for action, dead in self._actions:
                action()
                for register in dead:
                    registers[register] = None
            return self._blocks.results(registers)
        finally:
            registers[:] = self._blank
            self._blocks.end_call()

    def _action(self, step: ControlStep) -> Action:
        match step:
            case RunStage():
                return self._run(step)
            case Measure():
                return self._measure(step)
            case Move():
                return self._move(step)
            case MakeWritable():
                return self._make_writable(step)
            case If():
                return self._if(step)
        return self._loop(step)

    def _run(self, step: RunStage) -> Action:
        frame, registers, maker = self._frames[step.stage], self._registers, self._blocks.maker
        code, words = frame.code, frame.words
        run = self._launcher(step.stage, frame) if self._launcher else partial(code.run, frame.arguments)
        read_sizes = _reader(step.sizes)
        results = list(enumerate(step.results, code.layout.results))
        inputs = [*enumerate(step.inputs, code.layout.inputs), *(r for r in results if r[1] in step.updated)]
        item_bytes = [spec.numpy_type.itemsize for spec in code.manifest.signature.results]
        outputs: list[tuple[int, int, Callable[[], Block]]] = []
        shapes: list[Shape] | None = None

        def plan(sizes: tuple[int, ...]) -> None:
            nonlocal shapes
            frame.plan(sizes)
            if frame.result_shapes is not shapes:
                shapes = frame.result_shapes
                outputs[:] = [
                    (word, register, maker(register, shape, item))
                    for (word, register), shape, item in zip(results, shapes, item_bytes, strict=True)
                    if register not in step.updated
                ]
            frame.planned = sizes

        def action() -> None:
            if (sizes := read_sizes(registers)) != frame.planned:
                plan(sizes)
            for word, register in inputs:
                words[word] = registers[register][0]
            for word, register, make in outputs:
                registers[register] = block = make()
                words[word] = block[0]
            run()
            if words[0]:
                raise frame.failure()

        return action

    def _measure(self, step: Measure) -> Action:
        registers, source, axis, target = self._registers, step.source, step.axis, step.size

        def extent() -> None:
            registers[target] = registers[source][1][axis]

        def integer() -> None:
            registers[target] = size = _read_integer(registers[source][0]).value
            if not 0 <= size <= LARGEST_SIZE:
                raise bad_size(size)

        return integer if axis is None else extent

    def _move(self, step: Move) -> Action:
        registers, read_sources, targets = self._registers, _reader(step.sources), step.targets

        def action() -> None:
            for target, block in zip(targets, read_sources(registers)):  # noqa: B905 (a keyword is slow)
                registers[target] = block

        return action

    def _make_writable(self, step: MakeWritable) -> Action:
        registers, read_live = self._registers, _reader(step.rivals)

        def action() -> None:
            block = registers[step.source]
            is_shared = block[2] is None or id(block) in map(id, read_live(registers))
            registers[step.target] = copy_of(block, step.item_bytes) if is_shared else block

        return action

    def _if(self, step: If) -> Action:
        registers, condition = self._registers, step.condition
        body, otherwise = list(map(self._action, step.body)), list(map(self._action, step.otherwise))

        def action() -> None:
            for inner in body if _read_flag(registers[condition][0]).value else otherwise:
                inner()

        return action

    def _loop(self, step: While | For) -> Action:
        registers, frames, repeat = self._registers, self._frames, self._repeat
        body, copied = list(map(self._action, step.body)), None if self._launcher else copied_moves(step)

        def is_finished_natively(count: int, stop: int) -> bool:
            if is_native := copied is not None and is_worth_running_natively(copied, registers):
                NativeLoop(step, frames, registers).run(repeat, count, stop)
            return is_native

        def counted(times: int, counter: int) -> None:
            stop = _read_integer(registers[times][0]).value
            for count in range(stop):
                if count == _INTERPRETED_STEPS and is_finished_natively(count, stop):
                    return
                registers[counter] = count
                for inner in body:
                    inner()

        def tested(condition: int) -> None:
            count = 0
            while _read_flag(registers[condition][0]).value:
                if count == _INTERPRETED_STEPS and is_finished_natively(count, _ENDLESS):
                    return
                count += 1
                for inner in body:
                    inner()

        return (
            partial(counted, step.times, step.counter)
            if isinstance(step, For)
            else partial(tested, step.condition)
        )


def _reader(numbers: Sequence[int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    if len(numbers) > 1:
        return operator.itemgetter(*numbers)
    return (lambda registers: (registers[numbers[0]],)) if numbers else (lambda registers: ())

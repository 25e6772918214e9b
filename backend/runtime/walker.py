"""Follows a staged program's control. It passes addresses and sizes on, and never computes with data."""

import ctypes
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from torchkiln.backend.runtime.control import (
    LARGEST_SIZE,
    For,
    If,
    Measure,
    Move,
    Own,
    Run,
    Step,
    While,
    destinations,
    nested,
    tensors_of,
)
from torchkiln.backend.runtime.frame_code import Frame, FrameCode, Workspace, out_of_memory
from torchkiln.backend.runtime.instance import Allocator, Result
from torchkiln.backend.runtime.manifest import Manifest, Shape, failed_check

Action: TypeAlias = Callable[[], object]
# Given a stage's number and its frame, the way to run it.
Launcher: TypeAlias = Callable[[int, Frame], Action]
# A tensor's address, its shape, and what keeps its memory alive: None if that is the caller's.
Held: TypeAlias = tuple[int, Shape, Any]

_ALIGNMENT = 64
# ctypes makes a block of a known size in a tenth of the time that NumPy takes to give an address.
_SMALL_BLOCKS = [(size, ctypes.c_char * size) for size in (16, 256, 4096)]
_read_flag, _read_integer = ctypes.c_bool.from_address, ctypes.c_int64.from_address


def launch(stage: int, frame: Frame) -> Action:
    return partial(frame.code.run, frame.arguments)


class Walker:
    """For one call at a time. Steps become closures, since in a loop of small stages they are the cost."""

    def __init__(self, manifest: Manifest, stages: Sequence[FrameCode], launcher: Launcher = launch) -> None:
        assert manifest.control is not None
        control = manifest.control
        self._stages = stages
        self._launcher = launcher
        self._workspace = Workspace()
        self._registers: list[Any] = [None] * control.registers
        self._blank = list(self._registers)
        self._results = [
            (register, spec.numpy_type.itemsize)
            for register, spec in zip(control.results, manifest.signature.results, strict=True)
        ]
        self._destinations = destinations(control.steps, {r: n for n, r in enumerate(control.results)})
        self._allocate: Allocator[Any]
        self._placed: dict[int, Any] = {}
        last_uses = {
            register: position
            for position, step in enumerate(control.steps)
            for inner in nested([step])
            for register in tensors_of(inner)
            if register not in control.results
        }
        self._actions = [
            (self._action(step), [register for register, last in last_uses.items() if last == position])
            for position, step in enumerate(control.steps)
        ]

    def walk(
        self, addresses: Sequence[int], shapes: Sequence[Shape], allocate: Allocator[Result]
    ) -> list[Result]:
        registers, placed, results = self._registers, self._placed, []
        self._allocate = allocate
        try:
            for number, address in enumerate(addresses):
                registers[number] = address, tuple(shapes[number]), None
            for action, dead in self._actions:
                action()
                for register in dead:
                    registers[register] = None
            for number, (register, item_bytes) in enumerate(self._results):
                if number not in placed:
                    source, shape, _ = registers[register]
                    placed[number], address = allocate(number, shape)
                    ctypes.memmove(address, source, math.prod(shape) * item_bytes)
                results.append(placed[number])
            return results
        finally:
            registers[:] = self._blank
            placed.clear()
            del self._allocate

    def _action(self, step: Step) -> Action:
        match step:
            case Run():
                return self._run(step)
            case Measure():
                return self._measure(step)
            case Move():
                return self._move(step)
            case Own():
                return self._own(step)
            case If():
                return self._if(step)
            case While():
                return self._while(step)
        return self._for(step)

    def _run(self, step: Run) -> Action:
        code, registers = self._stages[step.stage], self._registers
        frame = Frame(code, self._workspace)
        words, run = frame.words, self._launcher(step.stage, frame)
        read_sizes = _reader(step.sizes)
        results = list(enumerate(step.results, code.layout.results))
        inputs = [*enumerate(step.inputs, code.layout.inputs), *(r for r in results if r[1] in step.updated)]
        item_bytes = [spec.numpy_type.itemsize for spec in code.manifest.signature.results]
        outputs: list[tuple[int, int, Callable[[], Held]]] = []
        shapes: list[Shape] | None = None

        def plan(sizes: tuple[int, ...]) -> None:
            nonlocal shapes
            frame.plan(sizes)
            if frame.result_shapes is not shapes:
                shapes = frame.result_shapes
                outputs[:] = [
                    (word, register, self._maker(register, shape, item))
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
                registers[register] = held = make()
                words[word] = held[0]
            run()
            if words[0]:
                raise frame.failure()

        return action

    def _maker(self, register: int, shape: Shape, item_bytes: int) -> Callable[[], Held]:
        if register in self._destinations:
            return partial(self._result, self._destinations[register], shape)
        size = math.prod(shape) * item_bytes
        for limit, block in _SMALL_BLOCKS:
            if size <= limit:
                return lambda: (ctypes.addressof(memory := block()), shape, memory)
        return partial(_large_block, size, shape)

    def _result(self, number: int, shape: Shape) -> Held:
        try:
            self._placed[number], address = self._allocate(number, shape)
        except (MemoryError, RuntimeError):  # NumPy's way to say it, and PyTorch's
            raise out_of_memory(math.prod(shape) * self._results[number][1]) from None
        return address, shape, None

    def _measure(self, step: Measure) -> Action:
        registers, source, axis, target = self._registers, step.source, step.axis, step.size

        def extent() -> None:
            registers[target] = registers[source][1][axis]

        def integer() -> None:
            registers[target] = size = _read_integer(registers[source][0]).value
            if not 0 <= size <= LARGEST_SIZE:
                raise failed_check(f"a size or position would be {size}")

        return integer if axis is None else extent

    def _move(self, step: Move) -> Action:
        registers, read_sources, targets = self._registers, _reader(step.sources), step.targets

        def action() -> None:
            for target, held in zip(targets, read_sources(registers)):  # noqa: B905 (a keyword is slow)
                registers[target] = held

        return action

    def _own(self, step: Own) -> Action:
        registers, read_rivals = self._registers, _reader(step.rivals)

        def action() -> None:
            address, shape, memory = held = registers[step.source]
            if memory is None or id(held) in map(id, read_rivals(registers)):
                size = math.prod(shape) * step.item_bytes
                held = _large_block(size, shape)
                ctypes.memmove(held[0], address, size)
            registers[step.target] = held

        return action

    def _if(self, step: If) -> Action:
        registers, condition = self._registers, step.condition
        body, otherwise = list(map(self._action, step.body)), list(map(self._action, step.otherwise))

        def action() -> None:
            for inner in body if _read_flag(registers[condition][0]).value else otherwise:
                inner()

        return action

    def _while(self, step: While) -> Action:
        registers, condition, body = self._registers, step.condition, list(map(self._action, step.body))

        def action() -> None:
            while _read_flag(registers[condition][0]).value:
                for inner in body:
                    inner()

        return action

    def _for(self, step: For) -> Action:
        registers, counter, body = self._registers, step.counter, list(map(self._action, step.body))

        def action() -> None:
            for count in range(_read_integer(registers[step.times][0]).value):
                registers[counter] = count
                for inner in body:
                    inner()

        return action


def _reader(numbers: Sequence[int]) -> Callable[[list[Any]], tuple[Any, ...]]:
    if len(numbers) > 1:
        return operator.itemgetter(*numbers)
    return (lambda registers: (registers[numbers[0]],)) if numbers else (lambda registers: ())


def _large_block(size: int, shape: Shape) -> Held:
    try:
        memory = np.empty(size + _ALIGNMENT, np.uint8)
    except (MemoryError, ValueError):
        raise out_of_memory(size) from None
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    return address + -address % _ALIGNMENT, shape, memory

"""Runs the rest of a loop of small stages without returning to Python at each step.

Every tensor gets one place in memory, so that each step is the same table of calls. Native code goes through
that table: a row is a function, three arguments, a word to test afterwards, and the most that the word may
be.
"""

import ctypes
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torchkiln._errors import TorchKilnError
from torchkiln.backend.runtime.blocks import copy_of, new_block
from torchkiln.backend.runtime.control import LARGEST_SIZE, For, MakeWritable, Measure, Move, RunStage, While
from torchkiln.backend.runtime.frame_code import Frame
from torchkiln.backend.runtime.manifest import bad_size

# Copying more than this at each step takes longer than Python does to pass on its address.
_MOST_COPIED_BYTES = 1 << 16
# Python hears of a signal only between native calls.
_SECONDS_IN_A_CALL = 0.01
_WORD = 8


class _Header(ctypes.Structure):
    """The loop driver's argument.

    Steps run from `count` up to `stop` while `condition` holds. `ended_at` is the row that failed.
    """

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("count", "stop", "ended_at", "rows", "table", "condition")
    )


def copied_moves(loop: While | For) -> list[tuple[int, int, int]] | None:
    """The source, target and item size of each move that needs a copy. None if the loop cannot be native."""
    origins: dict[int, int] = {}
    for step in loop.body:
        if isinstance(step, MakeWritable):
            if step.source in step.rivals:
                return None
            origins[step.target] = origins.get(step.source, step.source)
    moves = [
        (origins.get(source, source), target, item_bytes)
        for step in loop.body
        if isinstance(step, Move)
        for source, target, item_bytes in zip(step.sources, step.targets, step.item_bytes, strict=True)
    ]
    copied = [move for move in moves if move[0] != move[1]]
    is_swapping = {source for source, _, _ in copied} & {target for _, target, _ in moves}
    return copied if loop.keeps_shapes and not is_swapping else None


def is_worth_running_natively(copied: list[tuple[int, int, int]], registers: list[Any]) -> bool:
    return sum(math.prod(registers[target][1]) * item for _, target, item in copied) <= _MOST_COPIED_BYTES


class NativeLoop:
    """A loop's call table. It is made after a step, once stages are planned and registers filled."""

    def __init__(self, loop: While | For, frames: Sequence[Frame], registers: list[Any]) -> None:
        self._registers = registers
        self._header = _Header()
        self._true, self._blank = ctypes.c_bool(True), ctypes.c_int64()
        self._rows: list[tuple[int, ...]] = []
        self._failures: dict[int, Callable[[], TorchKilnError]] = {}
        # Where each size lies that changes from step to step.
        self._sizes = {loop.counter: ctypes.addressof(self._header)} if isinstance(loop, For) else {}
        self._cells: list[ctypes.c_int64] = []
        copied = copied_moves(loop) or []
        # These are written over, so none may be shared. What is changed in place is the loop's own already.
        for _, target, item_bytes in copied:
            registers[target] = copy_of(registers[target], item_bytes)
        for step in loop.body:
            if isinstance(step, RunStage):
                self._add_run(step, frames[step.stage])
            elif isinstance(step, Measure):
                self._add_measure(step)
            elif isinstance(step, MakeWritable):
                registers[step.target] = registers[step.source]
        for source, target, item_bytes in copied:
            address, shape, _ = registers[target]
            self._add_copy(address, registers[source][0], math.prod(shape) * item_bytes)
        always = ctypes.addressof(self._true)
        self._header.condition = always if isinstance(loop, For) else registers[loop.condition][0]

    def run(self, repeat: Callable[[int], None], first: int, stop: int) -> None:
        header, table = self._header, np.array(self._rows, np.int64)
        header.count, header.rows, header.table = first, len(table), table.ctypes.data
        argument = ctypes.c_int64(ctypes.addressof(header))
        arguments, steps = ctypes.c_int64(ctypes.addressof(argument)), 8
        while header.count < stop and ctypes.c_bool.from_address(header.condition).value:
            header.stop, start = min(stop, header.count + steps), time.perf_counter()
            repeat(ctypes.addressof(arguments))
            if header.ended_at < header.rows:
                raise self._failures[header.ended_at]()
            steps *= 4 if time.perf_counter() - start < _SECONDS_IN_A_CALL else 1

    def _add_run(self, step: RunStage, frame: Frame) -> None:
        registers, code = self._registers, frame.code
        results = zip(step.results, frame.result_shapes, code.manifest.signature.results, strict=True)
        for register, shape, spec in results:
            if register not in step.updated:
                registers[register] = new_block(math.prod(shape) * spec.numpy_type.itemsize, shape)
        for first, listed in ((code.layout.inputs, step.inputs), (code.layout.results, step.results)):
            for word, register in enumerate(listed, first):
                frame.words[word] = registers[register][0]
        functions = [code.run]
        for word, size in enumerate(step.sizes, code.layout.input_shapes):
            if size in self._sizes:
                self._add_copy(frame.address + _WORD * word, self._sizes[size], _WORD)
                functions, frame.planned = [code.plan, code.run], None
        for function in functions:
            self._failures[len(self._rows)] = frame.failure
            self._rows.append((_address(function), frame.arguments, 0, 0, frame.address, 0))

    def _add_measure(self, step: Measure) -> None:
        self._cells.append(cell := ctypes.c_int64())
        self._sizes[step.size] = address = ctypes.addressof(cell)
        self._failures[len(self._rows)] = lambda: bad_size(cell.value)
        source = self._registers[step.source][0]
        self._rows.append((_address(ctypes.memmove), address, source, _WORD, address, LARGEST_SIZE))

    def _add_copy(self, target: int, source: int, size: int) -> None:
        self._rows.append((_address(ctypes.memmove), target, source, size, ctypes.addressof(self._blank), 0))


def _address(function: Any) -> int:
    return ctypes.c_int64.from_address(ctypes.addressof(function)).value

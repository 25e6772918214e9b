"""Writes the entry points, which take a frame and call the kernels."""

import bisect
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torchkiln.backend.codegen import costs
from torchkiln.backend.codegen.barriers import KernelSlot
from torchkiln.backend.codegen.call_table import CallField, CallTable
from torchkiln.backend.codegen.evaluator import Evaluator, ExternalValues
from torchkiln.backend.codegen.kernel import write_check
from torchkiln.backend.codegen.memory import WorkspacePlan
from torchkiln.backend.codegen.writer import POINTER, SSAValue, Writer, listed
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.index import Index, Symbol, product
from torchkiln.backend.loop_ir.program import LoopProgram, PlainCall
from torchkiln.backend.runtime.frame import PLAN, FrameLayout, Word

_FRAME = SSAValue("%frame", POINTER)


@dataclass(frozen=True)
class KernelCall:
    name: str
    buffers: tuple[Buffer, ...]
    sizes: tuple[Symbol, ...]


@dataclass(frozen=True)
class EntryPhase:
    """The kernels of preparation or of a call. `functions` has None for each that is plain loops."""

    slots: Sequence[KernelSlot]
    functions: Sequence[KernelCall | None]
    workspace: WorkspacePlan


@dataclass(frozen=True)
class _Function:
    """A kernel's function, and how many buffers and sizes it takes."""

    name: str
    buffers: int
    sizes: int


@dataclass(frozen=True, eq=False)
class _PlainLoops:
    call: PlainCall


@dataclass(frozen=True)
class _Piece:
    number: int


@dataclass(frozen=True)
class _Region:
    """A place in the shared workspace or in a thread's scratch."""

    role: Role
    start: Index


class EntryWriter:
    """Writes one function of the frame. `constants` gives the offsets of the constant buffers.

    Each piece of the constants, between two `cuts`, may have been moved elsewhere.
    """

    def __init__(
        self, program: LoopProgram, layout: FrameLayout, constants: dict[Buffer, Index], cuts: Sequence[int]
    ) -> None:
        self._cuts = cuts
        self._program = program
        self._layout = layout
        self._constants = constants
        self._writer = Writer()
        self._evaluator = Evaluator(self._writer, ExternalValues(self._pointer, self._size))
        self._workspace: WorkspacePlan | None = None
        self._thread = self._writer.constant(0)

    def plan(self, prepare: EntryPhase, run: EntryPhase, messages: list[str]) -> str:
        writer, evaluator = self._writer, self._evaluator
        for check in self._program.size_checks:
            with writer.when(self._is(Word.STATUS, "eq", 0)):
                write_check(evaluator, check, {}, _FRAME, messages)
        threads = self._word(Word.THREADS)
        for word, phase in ((Word.PREPARE_BYTES, prepare), (Word.WORKSPACE_BYTES, run)):
            scratch = writer.op("arith.muli", evaluator.index(phase.workspace.scratch_bytes), threads)
            self._set(word, writer.op("arith.addi", evaluator.index(phase.workspace.shared_bytes), scratch))
        sizes = [size for result in self._program.results for size in result.shape]
        for number, size in enumerate(sizes):
            self._set(self._layout.result_shapes + number, evaluator.index(size))
        with writer.when(self._is(Word.COSTS, "ne", 0)):
            table = self._word(Word.COSTS, POINTER)
            figures = [cost(slot.kernel) for slot in run.slots for cost in (costs.operations, costs.traffic)]
            for number, figure in enumerate(figures):
                writer.store(evaluator.index(figure), writer.offset(table, number, "i64"))
        return self._function(f"func.func @{PLAN}({_FRAME}: {POINTER})")

    def team_body(self, name: str, phase: EntryPhase) -> str:
        """What each thread runs: the kernels from FIRST_KERNEL up to END_KERNEL."""
        writer = self._writer
        self._workspace = phase.workspace
        self._thread, threads = SSAValue("%thread", "i64"), SSAValue("%threads", "i64")
        header = (
            f"func.func private @{name}_kernels({_FRAME}: {POINTER}, {self._thread}: i64, {threads}: i64)"
        )
        if not phase.slots:
            return self._function(header)
        is_first = writer.compare("eq", self._thread, writer.constant(0))
        is_team = writer.compare("ne", threads, writer.constant(1))
        is_timed = self._is(Word.CLOCKS, "ne", 0)
        calls = self._call_table(phase)
        table = writer.pure(f"llvm.mlir.addressof @{name}_calls : {POINTER}", POINTER)
        bases, arguments = self._words(len(calls.bases)), self._words(calls.most_arguments)
        self._fill_bases(bases, calls)

        def clock(number: SSAValue) -> None:
            with writer.when(writer.op("arith.andi", is_timed, is_first)):
                place = writer.offset(self._word(Word.CLOCKS, POINTER), number, "!llvm.array<2 x i64>")
                writer.call("clock_gettime", [writer.constant(time.CLOCK_MONOTONIC, "i32"), place], "i32")

        def step(number: SSAValue, _: list[SSAValue]) -> list[SSAValue]:
            start = writer.offset(table, number, f"!llvm.array<{len(CallField)} x i64>")
            row = [writer.load(writer.offset(start, int(column), "i64"), "i64") for column in CallField]
            self._fill_arguments(arguments, bases, writer.offset(table, len(calls.rows), "i64"), row)
            with self._each_part(number, row, is_first, threads) as share:
                self._switch(row[CallField.FUNCTION], calls, share, arguments)
            waits = writer.compare("ne", row[CallField.WAITS], writer.constant(0))
            with writer.when(writer.op("arith.andi", is_team, writer.op("arith.ori", waits, is_timed))):
                writer.line(f"llvm.call @barrier({_FRAME}, {threads}) : ({POINTER}, i64) -> ()")
            clock(writer.op("arith.addi", number, writer.constant(1)))
            return []

        first = self._word(Word.FIRST_KERNEL)
        clock(first)
        writer.loop(first, self._word(Word.END_KERNEL), [], step)
        return f"{calls.definition(f'{name}_calls')}\n{self._function(header)}"

    @property
    def declarations(self) -> set[str]:
        return self._writer.declarations

    def _function(self, header: str) -> str:
        # These only pass arguments on, and optimising so long a function takes LLVM a long time.
        return "\n".join(
            [
                f"{header} attributes {{llvm.no_inline, llvm.optimize_none}} {{",
                *self._writer.lines,
                "return",
                "}",
            ]
        )

    def _call_table(self, phase: EntryPhase) -> CallTable:
        calls = CallTable(bases={_Piece(number): number for number in range(len(self._cuts) + 1)})
        for number, (slot, call) in enumerate(zip(phase.slots, phase.functions, strict=True)):
            waits = number + 1 < len(phase.slots) and phase.slots[number + 1].epoch != slot.epoch
            if call is None:
                assert slot.kernel.nests[0].call is not None
                calls.add(_PlainLoops(slot.kernel.nests[0].call), [], slot.shared, slot.parts, waits)
                continue
            arguments = [*map(self._place, call.buffers), *((size, 0) for size in call.sizes)]
            function = _Function(call.name, len(call.buffers), len(call.sizes))
            calls.add(function, arguments, slot.shared, slot.parts, waits)
        return calls

    def _words(self, count: int) -> SSAValue:
        size = self._writer.constant(max(count, 1))
        return self._writer.effect(f"llvm.alloca {size} x i64 : (i64) -> {POINTER}", POINTER)

    def _fill_bases(self, bases: SSAValue, calls: CallTable) -> None:
        writer, pieces = self._writer, len(self._cuts) + 1

        def fill(piece: SSAValue, _: list[SSAValue]) -> list[SSAValue]:
            writer.store(self._origin(piece), writer.offset(bases, piece, "i64"))
            return []

        writer.loop(writer.constant(0), writer.constant(pieces), [], fill)
        for base, number in calls.bases.items():
            if number >= pieces:
                writer.store(self._base(base), writer.offset(bases, number, "i64"))

    def _origin(self, piece: SSAValue) -> SSAValue:
        """The address that the offsets of this piece's buffers count from."""
        writer = self._writer
        return writer.either(
            self._is(Word.PIECES, "ne", 0),
            lambda: writer.load(writer.offset(self._word(Word.PIECES, POINTER), piece, "i64"), POINTER),
            self._word(Word.CONSTANTS, POINTER),
        )

    def _fill_arguments(
        self, arguments: SSAValue, bases: SSAValue, pairs: SSAValue, row: Sequence[SSAValue]
    ) -> None:
        writer, pair_type = self._writer, "!llvm.array<2 x i64>"
        own = writer.offset(pairs, row[CallField.FIRST_ARGUMENT], pair_type)

        def fill(number: SSAValue, _: list[SSAValue]) -> list[SSAValue]:
            pair = writer.offset(own, number, pair_type)
            base = writer.load(writer.offset(bases, writer.load(pair, "i64"), "i64"), "i64")
            value = writer.op("arith.addi", base, writer.load(writer.offset(pair, 1, "i64"), "i64"))
            writer.store(value, writer.offset(arguments, number, "i64"))
            return []

        writer.loop(writer.constant(0), row[CallField.ARGUMENTS], [], fill)

    @contextmanager
    def _each_part(
        self, number: SSAValue, row: Sequence[SSAValue], is_first: SSAValue, threads: SSAValue
    ) -> Iterator[list[SSAValue]]:
        """A loop over the parts of a kernel that this thread takes. Gives the part and their count."""
        writer = self._writer
        zero, one, none = map(writer.constant, (0, 1, -1))
        shared = writer.compare("ne", row[CallField.SHARED], zero)
        count = writer.select(shared, writer.op("arith.muli", threads, row[CallField.PARTS]), one)
        own = writer.select(writer.op("arith.ori", shared, is_first), self._thread, none)
        names, types = listed([_FRAME, number, self._thread, threads, row[CallField.PARTS]])
        unclaimed = writer.fresh("i64")
        with writer.block(f"scf.while ({unclaimed} = {own}) : (i64) -> i64", "} do {"):
            part = writer.either(
                writer.compare("ne", row[CallField.PARTS], one),
                lambda: writer.effect(f"llvm.call @claim({names}) : ({types}) -> i64", "i64"),
                unclaimed,
            )
            writer.line(f"scf.condition({writer.compare('sge', part, zero)}) {part} : i64")
        with writer.scope():
            part = writer.fresh("i64")
            writer.line(f"^claimed({part}: i64):")
            yield [part, count]
            writer.line(f"scf.yield {none} : i64\n}}")

    def _switch(self, number: SSAValue, calls: CallTable, share: list[SSAValue], arguments: SSAValue) -> None:
        writer = self._writer
        places = [writer.offset(arguments, n, "i64") for n in range(calls.most_arguments)]
        writer.line(f"scf.index_switch {writer.cast('arith.index_cast', number, 'index')}")
        for case, function in enumerate(calls.functions):
            with writer.block(f"case {case}"):
                if isinstance(function, _Function):
                    kinds = [POINTER] * function.buffers + ["i64"] * function.sizes
                    names, types = listed([*share, _FRAME, *map(writer.load, places, kinds)])
                    writer.line(f"func.call @{function.name}({names}) : ({types}) -> ()")
                else:
                    assert isinstance(function, _PlainLoops)
                    self._call_loops(function.call, share)
                writer.line("scf.yield")
        with writer.block("default"):
            writer.line("scf.yield")

    def _call_loops(self, call: PlainCall, share: list[SSAValue]) -> None:
        """Call a function in plain loops. A memref is its allocation, address, offset, sizes and strides."""

        def memref(pointer: SSAValue, shape: Sequence[Index]) -> list[SSAValue]:
            strides = [product(shape[axis + 1 :]) for axis in range(len(shape))]
            return [
                pointer,
                pointer,
                self._writer.constant(0),
                *map(self._evaluator.index, (*shape, *strides)),
            ]

        with self._writer.when(self._is(Word.STATUS, "eq", 0)):
            arguments = [*(share if call.cycles else []), *map(self._evaluator.value, call.scalars)]
            for buffer, shape in zip(call.reads + call.writes, call.shapes, strict=True):
                arguments += memref(self._pointer(buffer), shape)
            names, types = listed(arguments + memref(_FRAME, [Index.of(3)]))
            self._writer.line(f"llvm.call @{call.function}({names}) : ({types}) -> ()")

    def _word(self, number: int, dtype: str = "i64") -> SSAValue:
        return self._writer.load(self._writer.offset(_FRAME, int(number), "i64"), dtype)

    def _is(self, word: Word, predicate: str, value: int) -> SSAValue:
        return self._writer.compare(predicate, self._word(word), self._writer.constant(value))

    def _set(self, number: int, value: SSAValue) -> None:
        self._writer.store(value, self._writer.offset(_FRAME, int(number), "i64"))

    def _size(self, symbol: Symbol) -> SSAValue:
        sizes = [size for shape in self._program.input_shapes for size in shape]
        return self._writer.once(
            symbol, lambda: self._word(self._layout.input_shapes + sizes.index(symbol.index))
        )

    def _pointer(self, buffer: Buffer) -> SSAValue:
        base, offset = self._place(buffer)
        return self._writer.offset(self._base(base), offset, "i8")

    def _place(self, buffer: Buffer) -> tuple[Hashable, int]:
        """A base that many buffers may have, and the buffer's distance from it."""
        if buffer in self._constants:
            start = self._constants[buffer].offset
            return _Piece(bisect.bisect_right(self._cuts, start)), start
        if buffer.role in (Role.WEIGHT, Role.LITERAL, Role.INPUT, Role.RESULT):
            return buffer, 0
        assert self._workspace is not None
        offset = self._workspace.offsets[buffer]
        return _Region(buffer.role, offset - offset.offset), offset.offset

    def _base(self, base: Hashable) -> SSAValue:
        writer, index = self._writer, self._evaluator.index
        if isinstance(base, Symbol):
            return self._size(base)
        if isinstance(base, Buffer):
            return self._own_memory(base)
        if isinstance(base, _Piece):
            return self._origin(writer.constant(base.number))
        assert isinstance(base, _Region) and self._workspace is not None
        start = self._word(Word.WORKSPACE, POINTER)
        if base.role is Role.SCRATCH:
            own = writer.op("arith.muli", self._thread, index(self._workspace.scratch_bytes))
            start = writer.offset(
                start, writer.op("arith.addi", index(self._workspace.shared_bytes), own), "i8"
            )
        return writer.offset(start, index(base.start), "i8")

    def _own_memory(self, buffer: Buffer) -> SSAValue:
        writer = self._writer
        if buffer.role is Role.WEIGHT:
            weights = writer.once(Word.WEIGHTS, lambda: self._word(Word.WEIGHTS, POINTER))
            return writer.load(writer.offset(weights, buffer.number, "i64"), POINTER)
        if buffer.role is Role.LITERAL:
            return writer.pure(f"llvm.mlir.addressof @literal_{buffer.number} : {POINTER}", POINTER)
        first = self._layout.inputs if buffer.role is Role.INPUT else self._layout.results
        return self._word(first + buffer.number, POINTER)

"""Writes the entry points, which take a frame and call the kernels."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torchkiln.backend.codegen import costs
from torchkiln.backend.codegen.barriers import KernelSlot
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


class EntryWriter:
    """Writes one function of the frame. `constants` gives the offsets of the constant buffers."""

    def __init__(self, program: LoopProgram, layout: FrameLayout, constants: dict[Buffer, Index]) -> None:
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
        is_first = writer.compare("eq", self._thread, writer.constant(0))
        is_team = writer.compare("ne", threads, writer.constant(1))
        is_timed = self._is(Word.CLOCKS, "ne", 0)

        def clock(number: SSAValue) -> None:
            with writer.when(writer.op("arith.andi", is_timed, is_first)):
                place = writer.offset(self._word(Word.CLOCKS, POINTER), number, "!llvm.array<2 x i64>")
                writer.call("clock_gettime", [writer.constant(time.CLOCK_MONOTONIC, "i32"), place], "i32")

        def step(number: SSAValue, _: list[SSAValue]) -> list[SSAValue]:
            waits = self._switch(number, len(phase.slots), lambda n: self._call(phase, n, is_first, threads))
            with writer.when(writer.op("arith.andi", is_team, writer.op("arith.ori", waits, is_timed))):
                writer.line(f"llvm.call @barrier({_FRAME}, {threads}) : ({POINTER}, i64) -> ()")
            clock(writer.op("arith.addi", number, writer.constant(1)))
            return []

        first = self._word(Word.FIRST_KERNEL)
        clock(first)
        writer.loop(first, self._word(Word.END_KERNEL), [], step)
        arguments = f"{_FRAME}: {POINTER}, {self._thread}: i64, {threads}: i64"
        return self._function(f"func.func private @{name}_kernels({arguments})")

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

    def _switch(self, number: SSAValue, count: int, case: Callable[[int], bool]) -> SSAValue:
        writer = self._writer
        position, result = writer.cast("arith.index_cast", number, "index"), writer.fresh("i1")
        writer.line(f"{result} = scf.index_switch {position} -> i1")
        for n in range(count):
            with writer.block(f"case {n}"):
                writer.line(f"scf.yield {writer.constant(case(n), 'i1')} : i1")
        with writer.block("default"):
            writer.line(f"scf.yield {writer.constant(0, 'i1')} : i1")
        return result

    def _call(self, phase: EntryPhase, number: int, is_first: SSAValue, threads: SSAValue) -> bool:
        """Call one kernel, and say whether a barrier follows."""
        writer, slot, function = self._writer, phase.slots[number], phase.functions[number]

        def run(part: SSAValue, parts: SSAValue) -> None:
            if function is None:
                assert slot.kernel.nests[0].call is not None
                self._call_loops(slot.kernel.nests[0].call)
                return
            buffers, sizes = map(self._pointer, function.buffers), map(self._size, function.sizes)
            names, types = listed([part, parts, _FRAME, *buffers, *sizes])
            writer.line(f"func.call @{function.name}({names}) : ({types}) -> ()")

        if not slot.shared:
            with writer.when(is_first):
                run(writer.constant(0), writer.constant(1))
        elif slot.parts == 1:
            run(self._thread, threads)
        else:
            each = writer.constant(slot.parts)
            names, types = listed([_FRAME, writer.constant(number), self._thread, threads, each])
            with writer.block("scf.while : () -> i64", "} do {"):
                part = writer.effect(f"llvm.call @claim({names}) : ({types}) -> i64", "i64")
                writer.line(f"scf.condition({writer.compare('sge', part, writer.constant(0))}) {part} : i64")
            with writer.scope():
                part = writer.fresh("i64")
                writer.line(f"^claimed({part}: i64):")
                run(part, writer.op("arith.muli", threads, each))
                writer.line("scf.yield\n}")
        return number + 1 < len(phase.slots) and phase.slots[number + 1].epoch != slot.epoch

    def _call_loops(self, call: PlainCall) -> None:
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
            arguments = [self._evaluator.value(scalar) for scalar in call.scalars]
            for buffer in call.reads + call.writes:
                arguments += memref(self._pointer(buffer), buffer.shape)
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
        writer, index = self._writer, self._evaluator.index
        if buffer in self._constants:
            return writer.offset(self._word(Word.CONSTANTS, POINTER), index(self._constants[buffer]), "i8")
        if buffer.role is Role.WEIGHT:
            return writer.load(
                writer.offset(self._word(Word.WEIGHTS, POINTER), buffer.number, "i64"), POINTER
            )
        if buffer.role is Role.LITERAL:
            return writer.pure(f"llvm.mlir.addressof @literal_{buffer.number} : {POINTER}", POINTER)
        if buffer.role in (Role.INPUT, Role.RESULT):
            first = self._layout.inputs if buffer.role is Role.INPUT else self._layout.results
            return self._word(first + buffer.number, POINTER)
        assert self._workspace is not None
        start = self._word(Word.WORKSPACE, POINTER)
        if buffer.role is Role.SCRATCH:
            own = writer.op("arith.muli", self._thread, index(self._workspace.scratch_bytes))
            start = writer.offset(
                start, writer.op("arith.addi", index(self._workspace.shared_bytes), own), "i8"
            )
        return writer.offset(start, index(self._workspace.offsets[buffer]), "i8")

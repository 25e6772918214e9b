"""Reads straight-line code into stages, and starts a new one wherever data becomes a size."""

import functools
import itertools
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from torch_mlir import ir

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend import mlir
from torchkiln.backend.from_linalg.function import new_reader_state, read_operation
from torchkiln.backend.from_linalg.tensors import write_slice
from torchkiln.backend.from_linalg.values import View
from torchkiln.backend.loop_ir.expr import (
    Constant,
    Expr,
    apply,
    as_index,
    compare,
    constant,
    index_value,
    loads,
)
from torchkiln.backend.loop_ir.index import Index, Symbol, product
from torchkiln.backend.loop_ir.program import RunTimeCheck
from torchkiln.backend.runtime.control import LARGEST_SIZE, ControlStep, MakeWritable, Measure, RunStage
from torchkiln.backend.staging.operations import (
    checked_nonnegative,
    is_cheap,
    may_fault,
    scale_and_offset,
    size_operands,
)
from torchkiln.backend.staging.stage import Content, StageBuilder, StagedValue, symbols_in
from torchkiln.backend.target import Target

_CHEAP_TO_COPY = 8192  # elements


class Partitioner:
    """Splits operations into stages, and collects the control steps between them.

    A stage stays open to the end, and gains a result whenever a later one turns out to need a value. So each
    RunStage in `steps` holds only its position in `stages`.
    """

    def __init__(self, target: Target, context: ir.Context) -> None:
        self.values: dict[ir.Value, StagedValue] = {}
        self.stages: list[StageBuilder] = []
        self.steps: list[ControlStep] = []
        self.registers = itertools.count()
        self.sizes: dict[Symbol, int] = {}
        self.measurements = 0
        self._new_reader_state = functools.partial(new_reader_state, target, context)
        self._stage = StageBuilder(self._new_reader_state())
        self._measured: ChainMap[StagedValue, Symbol] = ChainMap()
        self._nonnegatives: frozenset[StagedValue] = frozenset()
        self._is_in_loop = False

    def new_size(self, name: str) -> Symbol:
        symbol = Symbol(f"{name}{len(self.sizes)}")
        self.sizes[symbol] = next(self.registers)
        return symbol

    def end_stage(self) -> None:
        if self._stage.contents or self._stage.has_effect:
            self.steps.append(RunStage(len(self.stages), (), (), (), ()))
            self.stages.append(self._stage)
            self._stage = StageBuilder(self._new_reader_state())

    def add(self, *steps: ControlStep) -> None:
        self.end_stage()
        self.steps += steps

    @contextmanager
    def region(self, *, repeats: bool = False) -> Iterator[list[ControlStep]]:
        """Collects the steps of a branch or a loop's body. What is learnt there does not hold outside."""
        self.end_stage()
        outside = self.steps, self._measured, self._nonnegatives, self._is_in_loop
        self._is_in_loop |= repeats
        self.steps, self._measured = [], self._measured.new_child()
        yield self.steps
        self.end_stage()
        self.steps, self._measured, self._nonnegatives, self._is_in_loop = outside

    def register_of(self, staged: StagedValue) -> int:
        if staged.register is not None:
            return staged.register
        register, stage = next(self.registers), staged.producer or self._stage
        stage.give(self.fetch(staged, stage), register)
        if staged.producer:
            staged.register = register
        return register

    def fetch(self, staged: StagedValue, stage: StageBuilder) -> Content:
        if staged not in stage.contents:
            if staged in self._measured:
                stage.contents[staged] = stage.take_scalar(index_value(self._measured[staged].index))
            elif staged.rematerialise:
                stage.contents[staged] = staged.rematerialise(stage)
            else:
                stage.contents[staged] = stage.take_input(staged, self.register_of(staged))
        return stage.contents[staged]

    def is_data(self, staged: StagedValue) -> bool:
        """Whether a scalar is unknown while a stage is planned."""
        return staged not in self._measured and (staged.is_read or any(map(self.is_data, staged.sources)))

    def measure(self, size: StagedValue) -> None:
        """Give a symbol to a size read from data, or to its origin, which other sizes may share."""
        if self.is_data(size):
            *_, staged = (
                each for each, _, offset in size.origins() if not offset or each in self._nonnegatives
            )
            source, symbol = self.register_of(staged), self.new_size("data")
            self.add(Measure(source, None, self.sizes[symbol]))
            self._measured[staged] = symbol
            self.measurements += 1

    def is_size(self, staged: StagedValue) -> bool:
        """Whether this is an integer that follows from sizes, and is neither negative nor huge."""
        if staged.shape is not None or staged.dtype != "i64" or self.is_data(staged):
            return False
        content = self.fetch(staged, self._stage)
        return (
            isinstance(content, Expr)
            and (size := as_index(content)).is_nonnegative()
            and size.offset < 1 << 32
        )

    def read(self, op: ir.OpView) -> None:
        """Add an operation that is not control flow to the current stage, or to a new one."""
        used = {value: self.values[value] for value in mlir.captured(op)}
        if op.operation.name == "tensor.dim" and self._read_extent(op, *used.values()):
            return
        for value in size_operands(op):
            self.measure(used[value])
        if self._is_in_loop and op.operation.name == "tensor.insert_slice" and self._is_stored(used[op.dest]):
            self._insert_in_place(op)
            return
        unknown = [staged for staged in used.values() if self.is_data(staged)]
        if self._stage.has_data_check and may_fault(op) and any(staged.dtype == "i64" for staged in unknown):
            self.end_stage()
        for result, content in zip(op.results, self._read_into(self._stage, op, used), strict=True):
            self.values[result] = staged = self._staged_result(op, used, result, content)
            self._stage.contents[staged] = content
        if op.operation.name.startswith("scf."):
            self._stage.has_data_check |= any(map(mlir.is_check, mlir.descendants(op)))
        elif mlir.is_check(op) and unknown:
            self._stage.has_data_check = True
            if (nonnegative := checked_nonnegative(op)) is not None:
                self._nonnegatives |= {
                    each for each, _, offset in self.values[nonnegative].origins() if not offset
                }

    def _read_extent(self, op: ir.OpView, tensor: StagedValue, axis: StagedValue) -> bool:
        """Read a tensor.dim from the shape alone, so that this stage need not take the tensor."""
        position = self.fetch(axis, self._stage)
        if isinstance(position, Constant) and tensor.shape:
            self.values[op.result] = known(index_value(tensor.shape[int(position.value)]))
        return isinstance(position, Constant)

    def _is_stored(self, tensor: StagedValue) -> bool:
        """Whether it is in memory already, and copying it may take longer than calling one more stage."""
        elements = product(tensor.shape or ()).static
        is_stored = tensor.register is not None or not (
            tensor.rematerialise or tensor.producer is self._stage
        )
        return is_stored and (elements is None or elements > _CHEAP_TO_COPY)

    def _insert_in_place(self, op: ir.OpView) -> None:
        """Write a slice in place, in a new stage so that all readers of the old tensor have finished."""
        whole, target = self.values[op.dest], next(self.registers)
        self.add(MakeWritable(self.register_of(whole), target, BY_MLIR[whole.dtype].size))
        stage = self._stage
        self._supply(stage, {value: self.values[value] for value in mlir.captured(op, skipped=[1])})
        stage.state.nodes = mlir.node_names(op.location)
        self.values[op.result] = staged = StagedValue(whole.dtype, whole.shape, stage, target)
        stage.contents[staged] = write_slice(stage.state, op, stage.update(whole, target))

    def _supply(self, stage: StageBuilder, used: dict[ir.Value, StagedValue]) -> None:
        for value, content in [(value, self.fetch(staged, stage)) for value, staged in used.items()]:
            if isinstance(content, View):
                stage.state.views[value] = content
            else:
                stage.state.scalars[value] = content

    def _read_into(
        self, stage: StageBuilder, op: ir.OpView, used: dict[ir.Value, StagedValue]
    ) -> list[Content]:
        state = stage.state
        self._supply(stage, used)
        read_operation(state, op)
        contents = [state.views.get(result) or state.scalars[result] for result in op.results]
        for view in (content for content in contents if isinstance(content, View)):
            if not set(self._measured.values()).isdisjoint(symbols_in(view.shape)):
                checks = state.program.size_checks
                checks += [check for check in [_fits(view.shape)] if check not in checks]
        return contents

    def _staged_result(
        self, op: ir.OpView, used: dict[ir.Value, StagedValue], result: ir.OpResult, content: Content
    ) -> StagedValue:
        """Wrap a result of `op`, with a way to rematerialise it where that is cheap.

        Work on weights is done again in each stage that needs it, where it can be hoisted and packed.
        """
        sources, name = tuple(used.values()), op.operation.name
        is_constant = all(source.is_constant for source in sources) and not name.startswith("scf.")

        def rematerialise(stage: StageBuilder) -> Content:
            contents: list[Content] = self._read_into(stage, op, used)
            return contents[int(result.result_number)]

        staged = StagedValue(content.dtype, None, self._stage, is_constant=is_constant)
        if isinstance(content, View):
            again = is_constant or (is_cheap(op) and all(source.rematerialise for source in sources))
            staged.shape = content.shape
            staged.register = sources[0].register if name == "tensor.cast" else None
        elif not loads([content]):
            return replace(known(content), producer=self._stage)
        elif len(op.regions) or any(source.shape is not None for source in sources):
            again, staged.is_read = is_constant, True
        else:
            # Arithmetic is done again too, so that it follows from a size once that has been measured.
            again, staged.sources, staged.scale_and_offset = True, sources, scale_and_offset(op)
        return replace(staged, rematerialise=rematerialise) if again else staged


def known(expr: Expr) -> StagedValue:
    """A scalar that depends on sizes alone."""
    return StagedValue(
        expr.dtype,
        None,
        rematerialise=lambda stage: stage.take_scalar(expr),
        is_constant=isinstance(expr, Constant),
    )


def _fits(shape: Sequence[Index]) -> RunTimeCheck:
    """A check that a shape fits in memory, made in floating point so that the product cannot wrap."""
    sizes = [index_value(size) for size in shape]
    reals = (apply("arith.sitofp", size, dtype="f64") for size in sizes)
    elements = functools.reduce(functools.partial(apply, "arith.mulf"), reals)
    message = "a tensor of shape [{0}, ..., {1}] would not fit in memory"
    return RunTimeCheck(
        compare("ole", elements, constant("f64", LARGEST_SIZE)), (sizes[0], sizes[-1]), message
    )

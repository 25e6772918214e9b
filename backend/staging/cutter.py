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
from torchkiln.backend.from_linalg.function import read_operation, start_reading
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
from torchkiln.backend.runtime.control import LARGEST_SIZE, Measure, Own, RunStage, Step
from torchkiln.backend.staging.operations import (
    checked_natural,
    is_cheap,
    may_fault,
    scale_and_offset,
    size_operands,
)
from torchkiln.backend.staging.stage import Content, Held, Stage, symbols_in
from torchkiln.backend.target import Target

_CHEAP_TO_COPY = 8192  # elements


class Cutter:
    """A stage stays open to the end, and gains a result whenever a later one turns out to need a value.

    So each Run in `steps` gives no more than its position in `stages`.
    """

    def __init__(self, target: Target, context: ir.Context) -> None:
        self.values: dict[ir.Value, Held] = {}
        self.stages: list[Stage] = []
        self.steps: list[Step] = []
        self.registers = itertools.count()
        self.sizes: dict[Symbol, int] = {}
        self.measurements = 0
        self._start_reading = functools.partial(start_reading, target, context)
        self._stage = Stage(self._start_reading())
        self._measured: ChainMap[Held, Symbol] = ChainMap()
        self._naturals: frozenset[Held] = frozenset()
        self._is_in_loop = False

    def new_size(self, name: str) -> Symbol:
        symbol = Symbol(f"{name}{len(self.sizes)}")
        self.sizes[symbol] = next(self.registers)
        return symbol

    def end_stage(self) -> None:
        if self._stage.contents or self._stage.has_effect:
            self.steps.append(RunStage(len(self.stages), (), (), (), ()))
            self.stages.append(self._stage)
            self._stage = Stage(self._start_reading())

    def add(self, *steps: Step) -> None:
        self.end_stage()
        self.steps += steps

    @contextmanager
    def region(self, *, repeats: bool = False) -> Iterator[list[Step]]:
        """Collects the steps of a branch or a loop's body. What is learnt there does not hold outside."""
        self.end_stage()
        outside = self.steps, self._measured, self._naturals, self._is_in_loop
        self._is_in_loop |= repeats
        self.steps, self._measured = [], self._measured.new_child()
        yield self.steps
        self.end_stage()
        self.steps, self._measured, self._naturals, self._is_in_loop = outside

    def register_of(self, held: Held) -> int:
        if held.register is not None:
            return held.register
        register, stage = next(self.registers), held.home or self._stage
        stage.give(self.fetch(held, stage), register)
        if held.home:
            held.register = register
        return register

    def fetch(self, held: Held, stage: Stage) -> Content:
        if held not in stage.contents:
            if held in self._measured:
                stage.contents[held] = stage.take_scalar(index_value(self._measured[held].index))
            elif held.remake:
                stage.contents[held] = held.remake(stage)
            else:
                stage.contents[held] = stage.take_input(held, self.register_of(held))
        return stage.contents[held]

    def is_data(self, held: Held) -> bool:
        """Whether a scalar is unknown while a stage is planned."""
        return held not in self._measured and (held.is_read or any(map(self.is_data, held.sources)))

    def measure(self, size: Held) -> None:
        """Make a symbol of a size or, better, of what it follows from, as other sizes may too."""
        if self.is_data(size):
            *_, held = (each for each, _, offset in size.origins() if not offset or each in self._naturals)
            source, symbol = self.register_of(held), self.new_size("data")
            self.add(Measure(source, None, self.sizes[symbol]))
            self._measured[held] = symbol
            self.measurements += 1

    def is_size(self, held: Held) -> bool:
        """Whether this is an integer that follows from sizes, and is neither negative nor huge."""
        if held.shape is not None or held.dtype != "i64" or self.is_data(held):
            return False
        content = self.fetch(held, self._stage)
        return (
            isinstance(content, Expr) and (size := as_index(content)).is_natural() and size.offset < 1 << 32
        )

    def read(self, op: ir.OpView) -> None:
        """`op` is no control flow."""
        used = {value: self.values[value] for value in mlir.captured(op)}
        if op.operation.name == "tensor.dim" and self._read_extent(op, *used.values()):
            return
        for value in size_operands(op):
            self.measure(used[value])
        if self._is_in_loop and op.operation.name == "tensor.insert_slice" and self._is_stored(used[op.dest]):
            self._insert_in_place(op)
            return
        unknown = [held for held in used.values() if self.is_data(held)]
        if self._stage.is_guarded and may_fault(op) and any(held.dtype == "i64" for held in unknown):
            self.end_stage()
        for result, content in zip(op.results, self._read_into(self._stage, op, used), strict=True):
            self.values[result] = held = self._hold(op, used, result, content)
            self._stage.contents[held] = content
        if op.operation.name.startswith("scf."):
            self._stage.is_guarded |= any(map(mlir.is_check, mlir.descendants(op)))
        elif mlir.is_check(op) and unknown:
            self._stage.is_guarded = True
            if (natural := checked_natural(op)) is not None:
                self._naturals |= {each for each, _, offset in self.values[natural].origins() if not offset}

    def _read_extent(self, op: ir.OpView, tensor: Held, axis: Held) -> bool:
        """The tensor itself need not come to this stage."""
        position = self.fetch(axis, self._stage)
        if isinstance(position, Constant) and tensor.shape:
            self.values[op.result] = known(index_value(tensor.shape[int(position.value)]))
        return isinstance(position, Constant)

    def _is_stored(self, tensor: Held) -> bool:
        """Whether it is in memory already, and copying it may take longer than calling one more stage."""
        elements = product(tensor.shape or ()).static
        is_stored = tensor.register is not None or not (tensor.remake or tensor.home is self._stage)
        return is_stored and (elements is None or elements > _CHEAP_TO_COPY)

    def _insert_in_place(self, op: ir.OpView) -> None:
        """A new stage starts with it, so that whatever reads the old tensor has finished."""
        whole, target = self.values[op.dest], next(self.registers)
        self.add(Own(self.register_of(whole), target, BY_MLIR[whole.dtype].size))
        stage = self._stage
        self._supply(stage, {value: self.values[value] for value in mlir.captured(op, skipped=[1])})
        stage.reading.nodes = mlir.node_names(op.location)
        self.values[op.result] = held = Held(whole.dtype, whole.shape, stage, target)
        stage.contents[held] = write_slice(stage.reading, op, stage.update(whole, target))

    def _supply(self, stage: Stage, used: dict[ir.Value, Held]) -> None:
        for value, content in [(value, self.fetch(held, stage)) for value, held in used.items()]:
            if isinstance(content, View):
                stage.reading.views[value] = content
            else:
                stage.reading.scalars[value] = content

    def _read_into(self, stage: Stage, op: ir.OpView, used: dict[ir.Value, Held]) -> list[Content]:
        reading = stage.reading
        self._supply(stage, used)
        read_operation(reading, op)
        contents = [reading.views.get(result) or reading.scalars[result] for result in op.results]
        for view in (content for content in contents if isinstance(content, View)):
            if not set(self._measured.values()).isdisjoint(symbols_in(view.shape)):
                checks = reading.program.size_checks
                checks += [check for check in [_fits(view.shape)] if check not in checks]
        return contents

    def _hold(self, op: ir.OpView, used: dict[ir.Value, Held], result: ir.OpResult, content: Content) -> Held:
        """Work on weights is done again in each stage that needs it, where it can be hoisted and packed."""
        sources, name = tuple(used.values()), op.operation.name
        fixed = all(source.fixed for source in sources) and not name.startswith("scf.")

        def remake(stage: Stage) -> Content:
            contents: list[Content] = self._read_into(stage, op, used)
            return contents[int(result.result_number)]

        if isinstance(content, View):
            again = fixed or (is_cheap(op) and all(source.remake for source in sources))
            register = sources[0].register if name == "tensor.cast" else None
            return Held(content.dtype, content.shape, self._stage, register, remake if again else None, fixed)
        if not loads([content]):
            return replace(known(content), home=self._stage)
        if len(op.regions) or any(source.shape is not None for source in sources):
            return Held(
                content.dtype, None, self._stage, None, remake if fixed else None, fixed, is_read=True
            )
        # Arithmetic is done again too, so that it follows from a size once that has been measured.
        held = Held(content.dtype, None, self._stage, None, remake, fixed, sources=sources)
        return replace(held, scale_and_offset=scale_and_offset(op))


def known(expr: Expr) -> Held:
    """A scalar that depends on sizes alone."""
    return Held(
        expr.dtype, None, remake=lambda stage: stage.take_scalar(expr), fixed=isinstance(expr, Constant)
    )


def _fits(shape: Sequence[Index]) -> RunTimeCheck:
    """Data can ask for any size. In floating point their product cannot wrap around."""
    sizes = [index_value(size) for size in shape]
    reals = (apply("arith.sitofp", size, dtype="f64") for size in sizes)
    elements = functools.reduce(functools.partial(apply, "arith.mulf"), reals)
    message = "a tensor of shape [{0}, ..., {1}] would not fit in memory"
    return RunTimeCheck(
        compare("ole", elements, constant("f64", LARGEST_SIZE)), (sizes[0], sizes[-1]), message
    )

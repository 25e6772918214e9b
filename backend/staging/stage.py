"""A stage under construction, and the values that pass between stages."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from torchkiln.backend.from_linalg.function import add_result, record_node_values
from torchkiln.backend.from_linalg.state import ReaderState
from torchkiln.backend.from_linalg.values import View
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.expr import Expr, load, walk
from torchkiln.backend.loop_ir.index import Index, Symbol
from torchkiln.backend.runtime.manifest import EntrySignature, TensorType

Content: TypeAlias = View | Expr


@dataclass(eq=False)
class StagedValue:
    """A value of the function, which any stage may use. A scalar has no `shape`.

    It is computed in `producer`, and reaches another stage through `register` unless `rematerialise` can
    compute it again there. A constant one depends on the weights alone.
    """

    dtype: str
    shape: tuple[Index, ...] | None
    producer: "StageBuilder | None" = None
    register: int | None = None
    rematerialise: Callable[["StageBuilder"], Content] | None = None
    is_constant: bool = False
    # For a scalar: whether it was read from memory, or else the scalars that it was worked out from.
    is_read: bool = False
    sources: tuple["StagedValue", ...] = ()
    scale_and_offset: tuple[int, int] | None = None  # if it is a linear function of the first of those

    def origins(self) -> Iterator[tuple["StagedValue", int, int]]:
        """Each scalar that this is a rising linear function of, itself first, with the scale and offset."""
        staged, scale, offset = self, 1, 0
        while scale > 0:
            yield staged, scale, offset
            if staged.scale_and_offset is None:
                return
            factor, term = staged.scale_and_offset
            staged, scale, offset = staged.sources[0], scale * factor, offset + scale * term


@dataclass(eq=False)
class StageBuilder:
    """A straight-line part of the function, with the inputs and results that it has gained so far.

    All stages share their symbols, so a size is the same polynomial in each. A stage gets their values as the
    shape of a last, empty input, and only the addresses of its other inputs. `has_data_check` is set once it
    holds a check on data, which cannot stop it midway.
    """

    state: ReaderState
    contents: dict[StagedValue, Content] = field(default_factory=dict)
    weights: dict[int, TensorType] = field(default_factory=dict)
    inputs: list[tuple[int, str]] = field(default_factory=list)
    symbols: dict[Symbol, None] = field(default_factory=dict)
    results: list[int] = field(default_factory=list)
    updated: list[int] = field(default_factory=list)
    has_data_check: bool = False

    @property
    def has_effect(self) -> bool:
        program = self.state.program
        return bool(self.results or program.size_checks or any(n.check or n.call for n in program.nests))

    @property
    def shape_symbols(self) -> list[Symbol]:
        """The symbols that its memory depends on. The others are only positions and numbers."""
        program = self.state.program
        buffers = [*program.results, *(b for nest in program.nests for b in nest.reads + nest.writes)]
        extents = [var.extent for nest in program.nests for var in nest.loops + nest.reduced]
        return symbols_in([*extents, *(size for buffer in buffers for size in buffer.stored_shape)])

    def take_weight(self, number: int, spec: TensorType) -> View:
        shape = tuple(Index.of(size or 0) for size in spec.shape)
        self.weights[number] = spec
        return View.of(Buffer(spec.dtype, shape, Role.WEIGHT, len(self.weights) - 1, is_constant=True))

    def take_input(self, staged: StagedValue, register: int) -> Content:
        buffer = Buffer(staged.dtype, self.take_sizes(staged.shape or ()), Role.INPUT, len(self.inputs))
        self.inputs.append((register, staged.dtype))
        return load(buffer) if staged.shape is None else View.of(buffer)

    def take_sizes(self, sizes: Iterable[Index]) -> tuple[Index, ...]:
        sizes = tuple(sizes)
        self.symbols |= dict.fromkeys(symbols_in(sizes))
        return sizes

    def take_scalar(self, expr: Expr) -> Expr:
        """Declare the symbols of a scalar that depends on sizes alone."""
        self.take_sizes(index for part in walk([expr]) for index in part.indices)
        return expr

    def give(self, content: Content, register: int) -> None:
        add_result(self.state, content if isinstance(content, View) else _as_tensor(content))
        self.results.append(register)

    def update(self, staged: StagedValue, register: int) -> Buffer:
        """A result that starts as `staged`, which is in the register already."""
        results = self.state.program.results
        results.append(Buffer(staged.dtype, self.take_sizes(staged.shape or ()), Role.RESULT, len(results)))
        self.results.append(register)
        self.updated.append(register)
        return results[-1]

    def finish(self) -> EntrySignature:
        program = self.state.program
        record_node_values(self.state)
        program.symbols = list(self.symbols)
        program.input_shapes = [*[()] * len(self.inputs), tuple(symbol.index for symbol in self.symbols)]
        inputs = [TensorType(dtype, ()) for _, dtype in self.inputs]
        return EntrySignature(
            tuple(self.weights.values()),
            (*inputs, TensorType("i1", (None,) * len(self.symbols))),
            tuple(
                TensorType(each.dtype, tuple(size.static for size in each.shape)) for each in program.results
            ),
        )


def symbols_in(sizes: Iterable[Index]) -> list[Symbol]:
    return [atom for size in sizes for atom in size.atoms() if isinstance(atom, Symbol)]


def _as_tensor(scalar: Expr) -> View:
    return View(scalar.dtype, (), lambda indices: scalar)

"""A program as an ordered list of loop nests."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from torchkiln.backend.loop_ir.attention import Attention
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.expr import Expr, Load, Rewriter, embedded, loads
from torchkiln.backend.loop_ir.index import ONE, ZERO, Index, Symbol, Var, product, total
from torchkiln.backend.loop_ir.schedule import Instruction, Panel, Tiling, VectorReduction
from torchkiln.backend.target import Target

# The kind of the nest that copies an input to the result that updates it.
COPY = "copy"


@dataclass(frozen=True)
class Store:
    """A write of `value` to `place`, which is given as the load that would read it back.

    A store with a `guard` sets a flag: it is made if the guard holds at any point.
    """

    place: Load
    value: Expr
    guard: Expr | None = None


@dataclass(frozen=True)
class Reduction:
    initial: Expr
    update: Expr


@dataclass(frozen=True)
class RunTimeCheck:
    """A condition that must hold at run time. `message` may name the two values as {0} and {1}."""

    condition: Expr
    values: tuple[Expr, Expr]
    message: str


@dataclass(frozen=True)
class PlainCall:
    """A call to a function in plain loops, for what loop nests cannot express.

    It sees `reads` and then `writes` as row-major arrays of `shapes`. With `cycles`, its cost for each of
    their elements, it holds no check, and threads share it: it first takes a part's number and their count.
    """

    function: str
    scalars: tuple[Expr, ...]
    reads: tuple[Buffer, ...]
    writes: tuple[Buffer, ...]
    shapes: tuple[tuple[Index, ...], ...]
    cycles: int = 0

    @property
    def elements(self) -> Index:
        """The elements of its operands and results."""
        return total(
            buffer.elements for buffer in self.reads + self.writes if buffer.role is not Role.SCRATCH
        )


@dataclass(frozen=True)
class Recurrence:
    """A sequential loop around several nests.

    It runs `count` times while `step` counts. The `carried` buffers pass from one step to the next.
    """

    step: Symbol
    count: Index
    carried: tuple[Buffer, ...]


@dataclass(frozen=True, eq=False)
class Nest:
    """A loop nest: at each point of `loops`, it runs the reductions over `reduced`, then makes the stores.

    A nest may instead hold one check, made at every point, or one call, or the `marker` that starts or ends a
    recurrence. `nodes` names the graph nodes that it computes. With a `condition`, it runs only if that
    holds. With a `length`, its one reduction loop takes that many steps, which may differ from point to
    point. Layout may reorder its loops unless `keeps_order` is set, and gives a contraction its `panel` and
    `instruction`. Without a `schedule` it is plain loops. `attention` takes the place of both reductions and
    schedule. A sum that `is_widened` is in float64 only for its length, so short parts of it need not be.
    """

    loops: tuple[Var, ...]
    stores: tuple[Store, ...] = ()
    reduced: tuple[Var, ...] = ()
    reductions: tuple[Reduction, ...] = ()
    check: RunTimeCheck | None = None
    call: PlainCall | None = None
    nodes: tuple[str, ...] = ()
    keeps_order: bool = False
    panel: Panel | None = None
    instruction: Instruction | None = None
    schedule: Tiling | VectorReduction | None = None
    kind: str | None = None
    condition: Expr | None = None
    length: Expr | None = None
    marker: Recurrence | None = None
    attention: Attention | None = None
    is_widened: bool = False

    @cached_property
    def roots(self) -> list[Expr]:
        """Every expression that is evaluated."""
        roots = [part for reduction in self.reductions for part in (reduction.initial, reduction.update)]
        for store in self.stores:
            roots += [store.value, *embedded(store.place.indices), *([store.guard] if store.guard else [])]
        if self.attention:
            roots += self.attention.roots
        if self.check:
            roots += [self.check.condition, *self.check.values]
        scalars = self.call.scalars if self.call else ()
        return [*roots, *scalars, *filter(None, (self.condition, self.length))]

    @cached_property
    def loads(self) -> list[Load]:
        return loads(self.roots)

    @cached_property
    def accesses(self) -> list[Load]:
        return self.loads + [store.place for store in self.stores]

    @cached_property
    def reads(self) -> list[Buffer]:
        whole = self.call.reads if self.call else self.marker.carried if self.marker else ()
        return list(dict.fromkeys([*(load.buffer for load in self.loads), *whole]))

    @cached_property
    def writes(self) -> list[Buffer]:
        stored = (store.place.buffer for store in self.stores)
        tiling = self.attention and self.attention.tiling
        scratch = [tiling.scratch] if tiling else []
        return list(dict.fromkeys([*stored, *scratch, *(self.call.writes if self.call else ())]))

    @property
    def is_constant(self) -> bool:
        return any(buffer.is_constant for buffer in self.writes)

    @property
    def is_elementwise(self) -> bool:
        return len(self.stores) == 1 and not (self.reductions or self.attention or self.stores[0].guard)

    @property
    def points(self) -> Index:
        return product(var.extent for var in self.loops)

    @property
    def depth(self) -> Index:
        """The steps of reduction at each point, or one where the data decides."""
        return ONE if self.length else product(var.extent for var in self.reduced)

    def rewritten(self, rewriter: Rewriter, **changes: Any) -> Nest:
        def optional(expr: Expr | None) -> Expr | None:
            return None if expr is None else rewriter(expr)

        def store(old: Store) -> Store:
            place = old.place.rebuild((), tuple(map(rewriter.index, old.place.indices)))
            assert isinstance(place, Load)
            return Store(place, rewriter(old.value), optional(old.guard))

        check, call = self.check, self.call
        parts: dict[str, Any] = {
            "stores": tuple(map(store, self.stores)),
            "reductions": tuple(
                Reduction(rewriter(old.initial), rewriter(old.update)) for old in self.reductions
            ),
            "check": check
            and RunTimeCheck(
                rewriter(check.condition),
                (rewriter(check.values[0]), rewriter(check.values[1])),
                check.message,
            ),
            "call": call and replace(call, scalars=tuple(map(rewriter, call.scalars))),
            "condition": optional(self.condition),
            "length": optional(self.length),
            "attention": self.attention and self.attention.rewritten(rewriter),
        }
        return replace(self, **(parts | changes))


@dataclass(frozen=True)
class Kernel:
    """The nests that become one native function.

    With a `chunk`, they run one after another on each chunk of their rows. With a `recurrence`, they run once
    for each step, with a barrier after each nest. `borders` fill the padding of the buffers that the kernel
    is the first to write.
    """

    nests: tuple[Nest, ...]
    chunk: Var | None = None
    borders: tuple[Nest, ...] = ()
    recurrence: Recurrence | None = None

    @property
    def rounds(self) -> Index:
        """How often each nest runs."""
        return self.chunk.extent if self.chunk else self.recurrence.count if self.recurrence else ONE

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node for nest in self.nests for node in nest.nodes))

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for nest in self.nests for buffer in nest.reads))

    @property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(buffer for nest in self.nests + self.borders for buffer in nest.writes))


@dataclass(frozen=True)
class NodeValue:
    """How to read a graph node's value: `place` at each of `indices`."""

    shape: tuple[Index, ...]
    indices: tuple[Index, ...]
    place: Expr


@dataclass
class LoopProgram:
    """A function in loop IR.

    `prepare` runs once for a set of weights and `nests` on each call. Both end up as kernels.
    """

    target: Target
    input_shapes: list[tuple[Index, ...]] = field(default_factory=list)
    symbols: list[Symbol] = field(default_factory=list)
    results: list[Buffer] = field(default_factory=list)
    size_checks: list[RunTimeCheck] = field(default_factory=list)
    nests: list[Nest] = field(default_factory=list)
    prepare: list[Nest] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    prepare_kernels: list[Kernel] = field(default_factory=list)
    node_values: dict[str, NodeValue] = field(default_factory=dict)
    is_laid_out: bool = False  # each access has one address, in place of an index for each axis


def attention_products(nest: Nest) -> Index:
    """The multiplications of an attention nest in which no key is skipped."""
    if nest.attention is None:
        return ZERO
    *rows, column = nest.loops
    return product(var.extent for var in rows) * nest.depth * (nest.attention.feature.extent + column.extent)


def loops_over(shape: Iterable[Index]) -> tuple[tuple[Var, ...], tuple[Index, ...]]:
    """Loops for the axes longer than one, and the index along every axis."""
    variables = [None if size == 1 else Var(size) for size in shape]
    return tuple(filter(None, variables)), tuple(var.index if var else ZERO for var in variables)


def sections_of(nests: Iterable[Nest]) -> list[int]:
    """For each nest, the number of markers up to it. Work must not move to another such section."""
    return list(itertools.accumulate(int(nest.marker is not None) for nest in nests))


def split_outside_recurrences(program: LoopProgram, split: Callable[[Nest], list[Nest]]) -> None:
    """Replace each nest that no recurrence repeats by the nests that `split` gives for it."""
    pairs = zip(program.nests, sections_of(program.nests), strict=True)
    program.nests = [part for nest, section in pairs for part in ([nest] if section % 2 else split(nest))]


def readers_of(nests: Iterable[Nest]) -> defaultdict[Buffer, list[Nest]]:
    readers = defaultdict(list)
    for nest in nests:
        for buffer in nest.reads:
            readers[buffer].append(nest)
    return readers


def writers_of(nests: Iterable[Nest]) -> defaultdict[Buffer, list[Nest]]:
    writers = defaultdict(list)
    for nest in nests:
        for buffer in nest.writes:
            writers[buffer].append(nest)
    return writers

"""A linalg.generic, read as loop nests."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch_mlir import ir

from torchkiln.backend import mlir
from torchkiln.backend.from_linalg.scalars import affine_index, read_scalar
from torchkiln.backend.from_linalg.state import ReaderState
from torchkiln.backend.from_linalg.unrolling import UNROLLED, unrolled
from torchkiln.backend.from_linalg.values import NotANest, View
from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.expr import (
    Accumulator,
    Constant,
    Expr,
    accumulator,
    as_index,
    constant,
    index_value,
    load,
    walk,
)
from torchkiln.backend.loop_ir.index import ONE, Index, Symbol, Var, maximum, minimum, product
from torchkiln.backend.loop_ir.program import Nest, Reduction, RunTimeCheck, Store, loops_over

# Rewrites follow expressions by recursion, and Python's stack is short.
_LONGEST_BODY = 300


def read_generic(state: ReaderState, op: ir.OpView) -> list[View]:
    maps = [list(attribute.value.results) for attribute in op.indexing_maps]
    is_reduced = ["reduction" in str(kind) for kind in op.iterator_types]
    operands = list(op.operands)
    first_output = len(operands) - len(op.results)
    parallel_axes = [axis for axis, reduced in enumerate(is_reduced) if not reduced]
    if not op.results or any(sorted(map(_axis, results)) != parallel_axes for results in maps[first_output:]):
        raise NotANest("an output that is not written once at each point")

    variables, indices = loops_over(_extents(state, operands, maps, len(is_reduced)))
    reduced = tuple(var for var in variables if is_reduced[indices.index(var.index)])
    loops = tuple(var for var in variables if var not in reduced)
    places = [[affine_index(result, indices) for result in results] for results in maps]
    arguments = [_element(state, *pair, variables) for pair in zip(operands, places, strict=True)]
    initials = arguments[first_output:]
    if reduced:
        arguments[first_output:] = [accumulator(value.dtype, number) for number, value in enumerate(initials)]
    body = _Body(state, indices, variables, may_loop=not reduced)
    values = body.read(op.region.blocks[0], arguments)

    buffers = [Buffer(state.views[output].dtype, state.views[output].shape) for output in op.outputs]
    targets = [load(buffer, *place) for buffer, place in zip(buffers, places[first_output:], strict=True)]
    if reduced:
        stores = tuple(map(Store, targets, arguments[first_output:]))
        nest = Nest(loops, stores, reduced, tuple(map(Reduction, initials, values)), nodes=state.nodes)
        state.add(replace(nest, is_widened=mlir.WIDENED in op.attributes))
    elif inner := body.inner:
        stores = tuple(map(Store, targets, values))
        state.add(replace(inner, loops=loops, stores=stores, nodes=state.nodes))
    elif UNROLLED in op.attributes and len(targets) == 1:
        nest = Nest(loops, (Store(targets[0], values[0]),), nodes=state.nodes)
        state.add(unrolled(nest, op.attributes[UNROLLED]))
    else:
        for target, value in zip(targets, values, strict=True):
            state.add(Nest(loops, (Store(target, value),), nodes=state.nodes))
    return list(map(View.of, buffers))


def read_scalar_or_element(state: ReaderState, op: ir.OpView, scalars: Mapping[ir.Value, Expr]) -> Expr:
    name = op.operation.name
    if name == "tensor.extract":
        return state.views[op.tensor].at([as_index(scalars[index]) for index in op.indices])
    if name == "tensor.dim" and isinstance(axis := scalars[op.index], Constant):
        return index_value(state.views[op.source].shape[int(axis.value)])
    if op.regions or any(isinstance(value.type, ir.ShapedType) for value in [*op.operands, *op.results]):
        raise NotANest(name)
    return read_scalar(op, [scalars[operand] for operand in op.operands])


def _axis(result: ir.AffineExpr) -> int:
    return int(result.position) if isinstance(result, ir.AffineDimExpr) else -1


def _extents(
    state: ReaderState, operands: Sequence[ir.Value], maps: Sequence[Sequence[ir.AffineExpr]], count: int
) -> list[Index]:
    extents: dict[int, Index] = {}
    for operand, results in zip(operands, maps, strict=True):
        for position, axis in enumerate(map(_axis, results)):
            if axis >= 0:
                size = state.views[operand].shape[position]
                extents[axis] = state.same_size(extents.get(axis, size), size)
    return [extents[axis] for axis in range(count)]


def _element(state: ReaderState, operand: ir.Value, place: Sequence[Index], variables: Sequence[Var]) -> Expr:
    if operand not in state.views:
        return state.scalars[operand]
    view = state.views[operand]
    for index, size in zip(place, view.shape, strict=True):
        last = None if isinstance(index.atom, Var) else index.bound(upper=True)
        if last is not None and not (size - last - 1).is_nonnegative():
            # Nothing is read where a loop is empty.
            runs = minimum(product(var.extent for var in variables), ONE)
            state.require("sge", size, maximum(last + 1, ONE) * runs, "a size of {0} is below the {1} needed")
    return view.at(place)


class _Body:
    """A reader of a Linalg body. `inner` is the reduction that a loop in it makes, if it has one."""

    def __init__(
        self, state: ReaderState, indices: Sequence[Index], variables: Sequence[Var], may_loop: bool
    ) -> None:
        self._reading = state
        self._indices = indices
        self._variables = variables
        self._may_loop = may_loop
        self._scalars: ChainMap[ir.Value, Expr] = ChainMap({}, state.scalars)
        self._checks: list[RunTimeCheck] = []
        self.inner: Nest | None = None

    def read(self, body: ir.Block, arguments: Sequence[Expr]) -> list[Expr]:
        values = self._block(body, arguments)
        # A check gets a nest of its own, which leaves the arithmetic free to be fused and vectorised.
        checks = [Nest((), check=check, nodes=self._reading.nodes) for check in self._checks]
        used = [frozenset().union(*(root.free for root in nest.roots)) for nest in checks]
        is_running = any(isinstance(expr, Accumulator) for nest in checks for expr in walk(nest.roots))
        if is_running or not all(free <= set(self._variables) for free in used):
            raise NotANest("a check on a running value")
        for nest, free in zip(checks, used, strict=True):
            self._reading.add(replace(nest, loops=tuple(var for var in self._variables if var in free)))
        return values

    def _block(self, block: ir.Block, arguments: Sequence[Expr]) -> list[Expr]:
        scalars = self._scalars
        scalars.update(zip(block.arguments, arguments, strict=True))
        *operations, end = block.operations
        if len(operations) > _LONGEST_BODY:
            raise NotANest("a very long body")
        for op in operations:
            if op.operation.name == "linalg.index":
                scalars[op.result] = index_value(self._indices[op.dim.value])
            elif op.operation.name == "scf.for" and self._may_loop:
                self._loop(op)
            elif mlir.is_check(op) and len(op.operands) == 3:
                condition, first, second = (scalars[operand] for operand in op.operands)
                self._checks.append(RunTimeCheck(condition, (first, second), mlir.check_message(op)))
            else:
                value = read_scalar_or_element(self._reading, op, scalars)
                scalars[op.result] = value
        return [scalars[operand] for operand in end.operands]

    def _loop(self, op: ir.OpView) -> None:
        if not op.results or any(operand not in self._scalars for operand in op.operands):
            raise NotANest("a loop over tensors")
        start, stop, stride, *initials = (self._scalars[operand] for operand in op.operands)
        if stride is not constant("i64", 1):
            raise NotANest("a loop that skips")
        self._may_loop, checks = False, len(self._checks)
        step = Var(Symbol("length").index)
        running = [accumulator(value.dtype, number) for number, value in enumerate(initials)]
        updates = self._block(op.region.blocks[0], [index_value(as_index(start) + step.index), *running])
        if len(self._checks) > checks:
            raise NotANest("a check in a loop that may not run")
        length = index_value(as_index(stop) - as_index(start))
        self.inner = Nest((), (), (step,), tuple(map(Reduction, initials, updates)), length=length)
        self._scalars.update(zip(op.results, running, strict=True))

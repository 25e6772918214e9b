"""Branches and loops, as `scf.if` and `scf.while`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch_mlir import ir

from torchkiln.frontend.lowering.builder.scalars import Scalar, element_type, emit
from torchkiln.frontend.lowering.builder.sizes import from_index
from torchkiln.frontend.lowering.builder.tensors import Builder, Tensor, tensor_type
from torchkiln.frontend.lowering.rules.data_sizes import equate, number_of
from torchkiln.frontend.lowering.steps.errors import Unsupported
from torchkiln.frontend.lowering.steps.graph import Block, Value
from torchkiln.frontend.lowering.steps.sizes import number_type

# Emits a block on the given arguments, and gives its results. Each is a Tensor or a number.
EmitBlock = Callable[[Block, Sequence[Any]], list[Any]]

_SEED_MULTIPLIER = 0x5851F42D4C957F2D


def bind_declared(b: Builder, declared: Any, actual: Any) -> Any:
    """Gives `actual` the `declared` sizes or number, defining new symbols and checking known ones."""
    if declared is None:
        return None
    if not isinstance(declared, Value):
        equate(b, declared, actual)
        return declared
    for wanted, size in zip(declared.shape, actual.shape, strict=True):
        equate(b, wanted, size)
    return b.retype(actual, declared.shape)


def branch(
    b: Builder,
    blocks: Sequence[Block],
    condition: Any,
    operands: Sequence[Any],
    results: Sequence[Any],
    run: EmitBlock,
) -> list[Any]:
    kept = [n for n, result in enumerate(results) if result is not None]
    slots = [results[n] for n in kept]
    op = ir.Operation.create("scf.if", _types(slots), [number_of(b, condition, torch.bool).value], regions=2)
    for region, block in zip(op.regions, blocks, strict=True):
        with _inside(b, region.blocks.append()):
            given = run(block, operands)
            ir.Operation.create("scf.yield", [], _values(b, slots, [given[n] for n in kept]))
    found = dict(zip(kept, _wrap(b, slots, op.results), strict=True))
    return [found.get(n) for n in range(len(results))]


def loop(
    b: Builder, blocks: Sequence[Block], carried: Sequence[Any], operands: Sequence[Any], run: EmitBlock
) -> list[Any]:
    """Emits an `scf.while`. A random model also carries its seed, so that each iteration draws anew."""
    test, step = blocks
    count, seed = len(carried), b.seed
    slots = [*test.arguments[:count], *([0] if seed else [])]
    types, initial = _types(slots), _values(b, slots, [*carried, *([b.load(seed, [])] if seed else [])])
    op = ir.Operation.create("scf.while", types, initial, regions=2)
    before, after = (region.blocks.append(*types) for region in op.regions)

    def iteration(block: Block, arguments: Sequence[ir.Value]) -> list[Any]:
        wrapped = _wrap(b, slots, arguments)
        if not seed:
            return run(block, [*wrapped, *operands])
        following = wrapped[-1] * _SEED_MULTIPLIER + (2 * next(b.random_streams) + 1)
        b.seed = b.full((), torch.int64, following)
        return [*run(block, [*wrapped[:count], *operands]), following]

    with _inside(b, before):
        proceed = number_of(b, iteration(test, before.arguments)[0], torch.bool)
        ir.Operation.create("scf.condition", [], [proceed.value, *before.arguments])
    with _inside(b, after):
        ir.Operation.create("scf.yield", [], _values(b, slots, iteration(step, after.arguments)))
    return _wrap(b, slots, op.results)[:count]


@contextmanager
def _inside(b: Builder, block: ir.Block) -> Iterator[None]:
    """Emits into a region, whose symbols and checks do not outlive it."""
    outer = dict(b.symbols), set(b.checked_sizes), b.seed
    try:
        with ir.InsertionPoint(block):
            yield
    finally:
        b.symbols, b.checked_sizes, b.seed = outer


def _types(slots: Sequence[Any]) -> list[ir.Type]:
    return [
        tensor_type(slot.shape, slot.dtype) if isinstance(slot, Value) else element_type(number_type(slot))
        for slot in slots
    ]


def _values(b: Builder, slots: Sequence[Any], given: Sequence[Any]) -> list[ir.Value]:
    values = []
    for slot, item in zip(slots, given, strict=True):
        if not isinstance(slot, Value):
            values.append(number_of(b, item, number_type(slot)).value)
            continue
        if not isinstance(item, Tensor) or (item.rank, item.dtype) != (slot.rank, slot.dtype):
            raise Unsupported("a result's rank or dtype depends on the path taken")
        for wanted, size in zip(slot.shape, item.shape, strict=True):
            if isinstance(wanted, int):
                equate(b, wanted, size)
        values.append(b.retype(item, slot.shape).value)
    return values


def _wrap(b: Builder, slots: Sequence[Any], values: Sequence[ir.Value]) -> list[Any]:
    """A region's arguments or results as Tensors and Scalars. Dynamic sizes are read from the tensors."""

    def size(value: ir.Value, axis: int) -> Scalar:
        return from_index(emit("tensor.dim", ir.IndexType.get(), value, b.index(axis)))

    return [
        Tensor(
            tuple(n if isinstance(n, int) else size(value, axis) for axis, n in enumerate(slot.shape)),
            slot.dtype,
            value,
        )
        if isinstance(slot, Value)
        else Scalar(value, number_type(slot))
        for slot, value in zip(slots, values, strict=True)
    ]

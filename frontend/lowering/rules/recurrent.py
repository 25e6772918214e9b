"""The loop over time of a recurrent layer, marked so that the backend runs it on tuned kernels."""

import functools
from collections.abc import Callable
from typing import Any

import sympy
from torch_mlir import ir

from torchkiln.frontend.lowering.builder.math import sigmoid, tanh
from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.builder.sizes import require
from torchkiln.frontend.lowering.builder.tensors import Builder, Index, Tensor, with_values
from torchkiln.frontend.lowering.steps.graph import Value
from torchkiln.frontend.program.recurrence import RECUR

Gate = Callable[[Index, int], Scalar]  # one gate's element at an index of the state


def _lstm(b: Builder, from_input: Gate, from_state: Gate, state: list[Tensor]) -> list[Tensor]:
    def gate(index: Index, number: int) -> Scalar:
        return from_input(index, number) + from_state(index, number)

    def cell_state(index: Index) -> Scalar:
        kept = sigmoid(gate(index, 1)) * b.load(state[1], index)
        return kept + sigmoid(gate(index, 0)) * tanh(gate(index, 2))

    cell = b.tabulate(state[1].shape, state[1].dtype, cell_state)
    output = b.tabulate(cell.shape, cell.dtype, lambda i: sigmoid(gate(i, 3)) * tanh(b.load(cell, i)))
    return [output, cell]


def _gru(b: Builder, from_input: Gate, from_state: Gate, state: list[Tensor]) -> list[Tensor]:
    def element(index: Index) -> Scalar:
        reset, update = (sigmoid(from_input(index, n) + from_state(index, n)) for n in (0, 1))
        candidate = tanh(from_input(index, 2) + reset * from_state(index, 2))
        return (b.load(state[0], index) - candidate) * update + candidate

    return [b.tabulate(state[0].shape, state[0].dtype, element)]


def _simple(
    activation: Callable[[Scalar], Scalar],
    b: Builder,
    from_input: Gate,
    from_state: Gate,
    state: list[Tensor],
) -> list[Tensor]:
    return [
        b.tabulate(state[0].shape, state[0].dtype, lambda i: activation(from_input(i, 0) + from_state(i, 0)))
    ]


_CELLS: dict[str, Callable[[Builder, Gate, Gate, list[Tensor]], list[Tensor]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "tanh": functools.partial(_simple, tanh),
    "relu": functools.partial(_simple, lambda x: x.maximum(0)),
}


def _linear(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    def term(index: Index, inner: Index) -> Scalar:
        return b.load(x, [index[0], *inner]) * b.load(weight, [index[1], *inner])

    product = b.reduce([x.shape[0], weight.shape[0]], x.dtype, weight.shape[1:], term)
    if bias is None:
        return product
    return b.tabulate(product.shape, x.dtype, lambda index: b.load(product, index) + b.load(bias, index[1:]))


def _if_running(b: Builder, running: Tensor, step: sympy.Symbol, new: Tensor, old: Tensor) -> Tensor:
    return b.tabulate(
        old.shape, old.dtype, lambda i: where(b.load(running, [step, i[0]]), b.load(new, i), b.load(old, i))
    )


def _recur(
    b: Builder,
    out: Value,
    cell: str,
    projected: Tensor,
    initial: list[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    projection: Tensor | None,
    running: Tensor | None,
) -> list[Tensor]:
    require(b, 0, out.shape[0], "a recurrent layer got a sequence of length {1}")
    carried, width = [b.empty(out.shape, out.dtype), *initial], initial[-1].shape[1]
    types, step = [tensor.value.type for tensor in carried], sympy.Dummy(integer=True, nonnegative=True)
    operands = [*map(b.index, (0, out.shape[0], 1)), *(tensor.value for tensor in carried)]
    loop = ir.Operation.create(
        "scf.for", types, operands, {"torchkiln.recurrence": ir.UnitAttr.get()}, regions=1
    )
    body = loop.regions[0].blocks.append(ir.IndexType.get(), *types)
    b.symbols[step], *arguments = body.arguments
    with ir.InsertionPoint(body):
        outputs, *before = with_values(carried, arguments)
        gates = _linear(b, before[0], weight, bias)
        state = _CELLS[cell](
            b,
            lambda index, gate: b.load(projected, [step, index[0], index[1] + gate * width]),
            lambda index, gate: b.load(gates, [index[0], index[1] + gate * width]),
            before,
        )
        if projection is not None:
            state[0] = _linear(b, state[0], projection, None)
        if running is not None:
            state = [_if_running(b, running, step, new, old) for new, old in zip(state, before, strict=True)]
        following = [b.insert(outputs, [step, 0, 0], [1, *state[0].shape], state[0]), *state]
        ir.Operation.create("scf.yield", [], [tensor.value for tensor in following])
    return with_values(carried, loop.results)


RULES: dict[Any, Callable[..., Any]] = {RECUR: _recur}

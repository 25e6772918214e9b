"""The loop over time of a recurrent layer, marked so that the backend runs it on tuned kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import sympy
from torch_mlir import ir

from torchkiln.frontend.lowering.builder import Builder, Index, Tensor
from torchkiln.frontend.lowering.scalars import Scalar, emit
from torchkiln.frontend.lowering.sizes import require
from torchkiln.frontend.lowering.steps import Value
from torchkiln.frontend.program.recurrence import RECUR

Gate = Callable[[Index, int], Scalar]  # one gate's element at an index of the state


def _sigmoid(x: Scalar) -> Scalar:
    return 1 / ((-x).apply("math.exp") + 1)


def _tanh(x: Scalar) -> Scalar:
    return x.apply("math.tanh")


def _lstm(b: Builder, from_input: Gate, from_state: Gate, state: list[Tensor]) -> list[Tensor]:
    def gate(index: Index, number: int) -> Scalar:
        return from_input(index, number) + from_state(index, number)

    def remembered(index: Index) -> Scalar:
        kept = _sigmoid(gate(index, 1)) * b.load(state[1], index)
        return kept + _sigmoid(gate(index, 0)) * _tanh(gate(index, 2))

    memory = b.tabulate(state[1].shape, state[1].dtype, remembered)
    output = b.tabulate(memory.shape, memory.dtype, lambda i: _sigmoid(gate(i, 3)) * _tanh(b.load(memory, i)))
    return [output, memory]


def _gru(b: Builder, from_input: Gate, from_state: Gate, state: list[Tensor]) -> list[Tensor]:
    def element(index: Index) -> Scalar:
        reset, update = (_sigmoid(from_input(index, n) + from_state(index, n)) for n in (0, 1))
        candidate = _tanh(from_input(index, 2) + reset * from_state(index, 2))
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
    "tanh": functools.partial(_simple, _tanh),
    "relu": functools.partial(_simple, lambda x: x.maximum(0)),
}


def _linear(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    def term(index: Index, inner: Index) -> Scalar:
        return b.load(x, [index[0], *inner]) * b.load(weight, [index[1], *inner])

    product = b.reduce([x.shape[0], weight.shape[0]], x.dtype, weight.shape[1:], term)
    if bias is None:
        return product
    return b.tabulate(product.shape, x.dtype, lambda index: b.load(product, index) + b.load(bias, index[1:]))


def _recur(
    b: Builder,
    out: Value,
    cell: str,
    projected: Tensor,
    initial: list[Tensor],
    weight: Tensor,
    bias: Tensor | None,
    narrowing: Tensor | None,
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
        outputs, *state = _like(carried, arguments)
        gates = _linear(b, state[0], weight, bias)
        state = _CELLS[cell](
            b,
            lambda index, gate: b.load(projected, [step, index[0], index[1] + gate * width]),
            lambda index, gate: b.load(gates, [index[0], index[1] + gate * width]),
            state,
        )
        if narrowing is not None:
            state[0] = _linear(b, state[0], narrowing, None)
        following = [_with_row(b, outputs, step, state[0]), *(tensor.value for tensor in state)]
        ir.Operation.create("scf.yield", [], following)
    return _like(carried, loop.results)


def _like(tensors: Sequence[Tensor], values: Sequence[ir.Value]) -> list[Tensor]:
    return [Tensor(tensor.shape, tensor.dtype, value) for tensor, value in zip(tensors, values, strict=True)]


def _with_row(b: Builder, sequence: Tensor, step: sympy.Symbol, row: Tensor) -> ir.Value:
    marker = ir.ShapedType.get_dynamic_size()
    sizes = [b.index(size) for size in row.shape if not isinstance(size, int)]
    return emit(
        "tensor.insert_slice",
        sequence.value.type,
        *(row.value, sequence.value, b.index(step), *sizes),
        static_offsets=ir.DenseI64ArrayAttr.get([marker, 0, 0]),
        static_sizes=ir.DenseI64ArrayAttr.get([1, *ir.RankedTensorType(row.value.type).shape]),
        static_strides=ir.DenseI64ArrayAttr.get([1, 1, 1]),
        operandSegmentSizes=ir.DenseI32ArrayAttr.get([1, 1, 1, len(sizes), 0]),
    )


RULES: dict[Any, Callable[..., Any]] = {RECUR: _recur}

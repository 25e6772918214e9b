"""Record the operations that a decomposition calls, by running it on fake tensors."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from torchkiln._torch.ops import (
    OpOverload,
    TorchDispatchMode,
    below_autograd,
    disable_autocast,
    disable_dispatch_modes,
    enable_python_dispatcher,
    schema_of,
)
from torchkiln._torch.shapes import (
    FakeTensor,
    FakeTensorMode,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    ValueRanges,
    declare_symbol,
    int_oo,
)
from torchkiln.frontend.lowering.decompose.data_dependent import equated, has_data_symbols
from torchkiln.frontend.lowering.decompositions import data_sizes
from torchkiln.frontend.lowering.steps.dtypes import is_mask
from torchkiln.frontend.lowering.steps.errors import Unsupported
from torchkiln.frontend.lowering.steps.graph import Step, Value, free_symbols, leaves, map_leaves, plain
from torchkiln.frontend.lowering.steps.operators import bind, unbind
from torchkiln.frontend.lowering.steps.sizes import number_type
from torchkiln.frontend.program.symbols import from_data

aten = torch.ops.aten

ITEMS = (aten.item.default, aten._local_scalar_dense.default)
_FIRST_NEW_SYMBOL = 1_000_000  # beyond any of the program's own
_GUESSED_SIZE = 16

# One formula gives the result's shape for all sizes, so any guard left by faking one of these (or a pointwise
# operation) is about strides or eager's choice of kernel, and does not limit the compiled code.
_SHAPE_HAS_ONE_FORMULA = (
    *(aten.convolution, aten.matmul, aten.linear, aten.sum, aten.mean, aten.amax, aten.index, aten.where),
    *(aten.reshape, aten.view, aten.flatten, aten.unflatten, aten.permute, aten.expand, aten.flip),
    *(aten.to, aten._to_copy, aten.contiguous, aten.cat, aten.stack, aten.constant_pad_nd),
)


@dataclass(frozen=True)
class SymbolInfo:
    """What is known of a dynamic size: its value in the example, and its range."""

    example: int
    bounds: ValueRanges[Any]


@dataclass(frozen=True)
class TracedSteps:
    """A traced decomposition: `steps` compute `results` from `operands`. An omitted result is None."""

    operands: tuple[Value, ...]
    steps: tuple[Step, ...]
    results: tuple[Value | None, ...]


def check_step(condition: Any, message: str) -> Step:
    return Step(aten._assert_scalar.default, {"self": condition, "assert_msg": message}, ())


def depends_on_data(op: OpOverload, args: Mapping[str, Any]) -> bool:
    """Whether a size, or a Python number, has to be read from a tensor's elements."""
    if op in (aten.index.Tensor, aten.index_put.default):
        return any(map(is_mask, args["indices"]))
    if op is aten.one_hot.default:
        return bool(args["num_classes"] == -1)
    tagged = torch.Tag.dynamic_output_shape in op.tags or torch.Tag.data_dependent_output in op.tags
    return tagged or op in data_sizes.DECOMPOSITIONS or op in ITEMS


class Tracer:
    """Traces decompositions. `new_symbols` counts the numbers that they have read from data so far."""

    def __init__(self, symbols: Mapping[sympy.Symbol, SymbolInfo]) -> None:
        self.symbols = symbols
        self.new_symbols = 0

    def trace(
        self, op: OpOverload, decomposition: Callable[..., Any], args: dict[str, Any]
    ) -> TracedSteps | None:
        """The decomposition's steps, or None if it declines these arguments by returning NotImplemented."""
        try:
            return self._trace(op, decomposition, args)
        except _MutatesOperand:
            pass
        try:
            return self._trace(op, torch.func.functionalize(decomposition), args)
        except _MutatesOperand:
            raise Unsupported("it changes one of its operands in place") from None

    def _trace(
        self, op: OpOverload, function: Callable[..., Any], args: dict[str, Any]
    ) -> TracedSteps | None:
        try:
            return self._record(op, function, args, self._sizes(args) if free_symbols(args) else None)
        except _ReadsData:
            return self._record(op, function, args, self._sizes(args))
        except GuardOnDataDependentSymNode:  # It branches on such a size: guess, and check on each call.
            return self._record(op, function, args, self._sizes(args, guess=True))

    def _record(
        self, op: OpOverload, function: Callable[..., Any], args: dict[str, Any], sizes: ShapeEnv | None
    ) -> TracedSteps | None:
        recorder = _Recorder(sizes)
        operands: list[Value] = []

        def number(leaf: Any) -> Any:
            if not isinstance(leaf, sympy.Basic):
                return leaf
            assert sizes is not None
            example = plain(leaf.xreplace(sizes.backed_var_to_val))
            hint = None if isinstance(example, sympy.Basic) else example
            if number_type(leaf) == torch.bool:
                return sizes.create_symboolnode(leaf)
            if number_type(leaf) == torch.float64:
                return sizes.create_symfloatnode(leaf, hint=hint)
            return sizes.create_symintnode(leaf, hint=hint)

        def fake(leaf: Any) -> Any:
            if not isinstance(leaf, Value):
                return number(leaf)
            tensor = torch.empty([number(size) for size in leaf.shape], dtype=leaf.dtype)
            operands.append(recorder.define(tensor))
            return tensor

        with (
            FakeTensorMode(shape_env=sizes, allow_non_fake_inputs=True),
            below_autograd(),  # so that composite operations reach the recorder whole
            disable_autocast(),  # the caller's may be on, but the graph has its casts already
        ):
            positional, keywords = unbind(op, map_leaves(fake, args))
            with recorder:
                returned = function(*positional, **keywords)
        if returned is NotImplemented:
            return None
        results = tuple(None if leaf is None else recorder.value_of(leaf) for leaf in leaves(returned))
        steps = recorder.steps
        if sizes:
            self.new_symbols = (
                max(sizes.unbacked_symint_counter, sizes.unbacked_symfloat_counter) - _FIRST_NEW_SYMBOL
            )
            steps = [*_assumptions(sizes), *_with_assertions(steps, sizes, free_symbols(args))]
        return TracedSteps(tuple(operands), tuple(steps), results)

    def _sizes(self, args: dict[str, Any], *, guess: bool = False) -> ShapeEnv:
        """A private ShapeEnv, so that a decomposition's guards do not land in the user's program."""
        sizes = ShapeEnv()
        sizes.unbacked_symint_counter = sizes.unbacked_symfloat_counter = _FIRST_NEW_SYMBOL + self.new_symbols
        tensors = [leaf for leaf in leaves(list(args.values())) if isinstance(leaf, Value)]
        for symbol in free_symbols(args):
            known = self.symbols.get(symbol)
            if known is None:
                is_size = any(symbol in tensor.shape for tensor in tensors)
                whole = ValueRanges(0 if is_size else -int_oo, int_oo)
                known = SymbolInfo(_GUESSED_SIZE, whole if symbol.is_integer else ValueRanges.unknown())
            declare_symbol(sizes, symbol, known.bounds)
            if not from_data(symbol) or (guess and symbol.is_integer):
                sizes.add_backed_var_to_val(symbol, known.example)
        return sizes


def _with_assertions(steps: list[Step], sizes: ShapeEnv, known: set[sympy.Symbol]) -> list[Step]:
    """Inserts each deferred assertion as soon as its symbols are defined."""
    waiting = [each.expr for asserted in sizes.deferred_runtime_asserts.values() for each in asserted]
    placed: list[Step] = []
    for step in (None, *steps):
        if step:
            placed.append(step)
            known |= free_symbols([step.args, step.results])
        placed += [check_step(ready, "") for ready in waiting if ready.free_symbols <= known]
        waiting = [condition for condition in waiting if not condition.free_symbols <= known]
    return placed


def _assumptions(sizes: ShapeEnv) -> list[Step]:
    """Run-time checks for the guards that a decomposition left on dynamic sizes."""
    if any(
        size.is_number and symbol in sizes.backed_var_to_val for symbol, size in sizes.replacements.items()
    ):
        raise Unsupported("it needs a size that is dynamic here to be fixed")
    # Stride bookkeeping asks whether sizes are 0 or 1; as in torch.export, the general case covers both.
    guards = [guard.expr for guard in sizes.guards]
    kept = [
        guard
        for guard in guards
        if has_data_symbols(guard) or not (isinstance(guard, sympy.Ne) and guard.rhs in (0, 1))
    ]
    return [check_step(guard, "the sizes are outside what was compiled") for guard in kept]


class _MutatesOperand(Exception):
    """The decomposition works in place, so it has to be traced again through functionalisation."""


class _ReadsData(Exception):
    """The decomposition needs symbols, although its arguments have none."""


class _Recorder(TorchDispatchMode):
    def __init__(self, sizes: ShapeEnv | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sizes = sizes
        self.steps: list[Step] = []
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}  # holds the tensor, so its id stays unique

    def define(self, tensor: torch.Tensor) -> Value:
        value = Value.like(tensor)
        self._values[id(tensor)] = tensor, value
        return value

    def value_of(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return plain(leaf)
        if id(leaf) not in self._values:
            self._define_literal(leaf)
        return self._values[id(leaf)][1]

    def _define_literal(self, tensor: torch.Tensor) -> None:
        data = tensor.constant if isinstance(tensor, FakeTensor) else tensor
        if data is None or data.numel() != 1:
            raise Unsupported("its decomposition holds a table of constants")
        with disable_dispatch_modes():
            args = bind(aten.full.default, (list(data.shape), data.item()), {})
        self.steps.append(Step(aten.full.default, args, (self.define(tensor),)))

    def _infer(self, op: OpOverload, args: Any, kwargs: Any, from_inputs: bool) -> Any:
        if self._sizes is None:
            return op(*args, **kwargs)
        irrelevant = torch.Tag.pointwise in op.tags or op.overloadpacket in _SHAPE_HAS_ONE_FORMULA
        # What broadcasting asserts of sizes from data matters. That softmax has a largest element does not.
        irrelevant = (irrelevant and from_inputs) or op.overloadpacket in (aten.amax, aten.amin)
        quiet = self._sizes.suppress_guards() if irrelevant else contextlib.nullcontext()
        with quiet, enable_python_dispatcher():  # only the shape functions written in Python take symbols
            return op(*args, **kwargs)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if schema_of(op).is_mutable:
            raise _MutatesOperand
        if op.namespace == "prim":  # a question about a tensor, such as its device
            return op(*args, **kwargs)
        named = map_leaves(self.value_of, bind(op, args, kwargs))
        reads_data = depends_on_data(op, named)
        if reads_data and self._sizes is None:
            raise _ReadsData
        returned = self._infer(op, args, kwargs, not reads_data and not has_data_symbols(named))
        if op in ITEMS:
            self.steps.append(equated(plain(returned), named["self"]))
        tensors = [leaf for leaf in leaves(returned) if isinstance(leaf, torch.Tensor)]
        if tensors or op.overloadpacket in (aten._assert_async, aten._linalg_check_errors):
            self.steps.append(Step(op, named, tuple(self.define(tensor) for tensor in tensors)))
        return returned

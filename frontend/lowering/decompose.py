"""Turn each operation of a program into steps that have rules.

An operation is traced once for each combination of shapes and arguments, and the trace is reused for every
layer that repeats it, so no pass runs over the whole graph on fake tensors.
"""

import operator
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import sympy
import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from torchkiln.frontend.lowering.decompositions import DECOMPOSITIONS
from torchkiln.frontend.lowering.rules import find, randomness, rule_for
from torchkiln.frontend.lowering.scalars import DTYPES
from torchkiln.frontend.lowering.steps import (
    Decomposed,
    Operation,
    Step,
    Unsupported,
    Value,
    bind,
    leaves,
    map_leaves,
    plain,
)
from torchkiln.frontend.lowering.tracing import Symbol, Trace, Tracer, check_step, depends_on_data
from torchkiln.frontend.program import Program

aten = torch.ops.aten

# Notes for PyTorch's own tracer, with no effect on the result.
_ANNOTATIONS = (aten._assert_tensor_metadata, aten.sym_constrain_range, aten.sym_constrain_range_for_size)


def decompose(program: Program) -> Decomposed:
    placeholders = program.placeholders
    symbols = _symbols(placeholders)
    expander = _Expander(Tracer(symbols))
    values: dict[fx.Node, Any] = {}
    operations, refusals = [], {}
    for node in program.graph.nodes:
        if node.target is operator.getitem and isinstance(values[node.args[0]], list):
            values[node] = values[node.args[0]][node.args[1]]
            continue
        values[node] = map_leaves(_describe, node.meta.get("val"))
        if node.op == "placeholder" and values[node].dtype not in DTYPES:
            refusals[node] = f"{values[node].dtype} is not supported"
        if node.op != "call_function":
            continue
        try:
            step = _step_of(node, values, symbols)
            if step is not None:
                steps, computed = expander.expand(step)
                operations.append(Operation(node, tuple(steps)))
                values[node] = _with_results(values[node], step, computed)
        except Unsupported as reason:
            refusals[node] = str(reason)
        except _Inherited:
            pass
    arguments = [values[node] for node in placeholders]
    results = tuple(values[node] for node in program.results)
    live = _live(operations, results)
    is_random = any(find(randomness.RULES, step.op) for operation in live for step in operation.steps)
    seed = Value((), torch.int64) if is_random else None
    return Decomposed(
        (*arguments, *filter(None, [seed])), len(program.weights), seed, live, results, refusals
    )


class _Inherited(Exception):
    """The operation uses a size or a complex tensor from one that was refused, which is the one to report."""


def _describe(leaf: Any) -> Any:
    return Value.like(leaf) if isinstance(leaf, torch.Tensor) else plain(leaf)


def _with_results(described: Any, step: Step, results: list[Value | None]) -> Any:
    computed = dict(zip(step.results, results, strict=False))
    return map_leaves(
        lambda leaf: (computed.get(leaf) or leaf) if isinstance(leaf, Value) else leaf, described
    )


def _symbols(placeholders: list[fx.Node]) -> dict[sympy.Symbol, Symbol]:
    found = {}
    for size in (size for node in placeholders for size in node.meta["val"].shape):
        if isinstance(size, torch.SymInt):
            known = size.node.shape_env
            for symbol in size.node.expr.free_symbols:
                found[symbol] = Symbol(int(known.backed_var_to_val[symbol]), known.var_to_range[symbol])
    return found


def _step_of(node: fx.Node, values: dict[fx.Node, Any], symbols: dict[sympy.Symbol, Symbol]) -> Step | None:
    """The node as one step, or None if it computes no tensor and checks nothing."""
    op = node.target
    results = tuple(leaf for leaf in leaves(values[node]) if isinstance(leaf, Value))
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    if isinstance(op, torch._ops.HigherOrderOperator):
        raise Unsupported("control flow and other higher-order operations are not compiled")
    if not _free_symbols([args, list(kwargs.values())]) <= symbols.keys():
        raise _Inherited
    if not isinstance(op, OpOverload):
        if results:
            raise Unsupported("it is not an ATen operation")
        return None
    if any(leaf.dtype not in DTYPES for leaf in leaves([args]) if isinstance(leaf, Value)):
        raise _Inherited
    named = map_leaves(plain, bind(op, args, kwargs))
    if depends_on_data(op, named) or not _free_symbols(values[node]) <= symbols.keys():
        raise Unsupported("a size or a number in it depends on the data")
    if op is aten._assert_scalar.default:
        return check_step(*named.values())
    if op.overloadpacket in _ANNOTATIONS or (not results and op._schema.returns):
        return None
    return Step(op, named, results)


def _free_symbols(tree: Any) -> set[sympy.Symbol]:
    numbers = leaves([leaf.shape if isinstance(leaf, Value) else leaf for leaf in leaves(tree)])
    return {symbol for number in numbers if isinstance(number, sympy.Basic) for symbol in number.free_symbols}


def _live(operations: list[Operation], results: tuple[Value, ...]) -> tuple[Operation, ...]:
    """Drop the steps that feed nothing, such as the indices of a pooling whose values alone are used."""
    needed, kept = set(results), []
    for operation in reversed(operations):
        steps = []
        for step in reversed(operation.steps):
            if not step.results or not needed.isdisjoint(step.results):
                needed.update(step.operands)
                steps.append(step)
        kept.append(Operation(operation.node, tuple(reversed(steps))))
    return tuple(reversed(kept))


class _Expander:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._traces: dict[Hashable, Trace | Unsupported | None] = {}

    def expand(self, step: Step) -> tuple[list[Step], list[Value | None]]:
        """Steps that all have rules, and the values that stand for the step's results."""
        for value in (*step.operands, *step.results):
            if value.dtype not in DTYPES:
                raise Unsupported(f"{value.dtype} is not supported")
        trace = self._trace_of(step)
        if trace is None:
            return [step], list(step.results)
        renamed = dict(zip(trace.operands, step.operands, strict=True))
        steps = [_rename(inner, renamed) for inner in trace.steps]
        return steps, [result and renamed.get(result) for result in trace.results]

    def _trace_of(self, step: Step) -> Trace | None:
        """None if the step's own rule takes it."""
        if find(DECOMPOSITIONS, step.op) is None and rule_for(step.op):
            return None
        key = step.op, _frozen(list(step.args.values()))
        if key not in self._traces:
            self._traces[key] = Unsupported()  # what a decomposition that leads back to itself finds
            try:
                self._traces[key] = self._first_trace(step)
            except Unsupported as reason:
                self._traces[key] = reason
        known = self._traces[key]
        if isinstance(known, Unsupported):
            raise Unsupported(*known.args)
        return known

    def _first_trace(self, step: Step) -> Trace | None:
        ours = find(DECOMPOSITIONS, step.op)
        if ours and (trace := self._attempt(ours, step)):
            return trace
        if rule_for(step.op):
            return None
        refusal = Unsupported(_category(step.op))
        for decomposition in _stock_decompositions(step.op):
            try:
                if trace := self._attempt(decomposition, step):
                    return trace
            except Unsupported as reason:
                refusal = reason
        raise refusal

    def _attempt(self, decomposition: Callable[..., Any], step: Step) -> Trace | None:
        try:
            trace = self._tracer.trace(step.op, decomposition, step.args)
        except Unsupported:
            raise
        except Exception as error:  # PyTorch raises many kinds for arguments that a decomposition cannot take
            first_line = str(error).partition("\n")[0]
            raise Unsupported(f"decomposing it failed: {first_line}") from error
        return trace and _conforming(self._flatten(trace), step)

    def _flatten(self, trace: Trace) -> Trace:
        steps: list[Step] = []
        replaced: dict[Value, Value] = {}
        for step in trace.steps:
            try:
                inner, results = self.expand(Step(step.op, _substitute(step.args, replaced), step.results))
            except Unsupported as reason:
                raise Unsupported(str(reason) or f"it needs {step.op}") from None
            steps += inner
            replaced.update((old, new) for old, new in zip(step.results, results, strict=False) if new)
        return Trace(trace.operands, tuple(steps), tuple(_substitute(trace.results, replaced)))


def _stock_decompositions(op: OpOverload) -> Iterator[Callable[..., Any]]:
    """PyTorch's own definition of a composite operation, then its Python decomposition."""
    if op._can_decompose():
        yield op.decompose
    if op in decomposition_table:
        yield decomposition_table[op]


def _category(op: OpOverload) -> str:
    if torch.Tag.nondeterministic_seeded in op.tags:
        return "its random distribution is not supported"
    return "" if op.namespace in ("aten", "prims") else "it is a custom operator"


def _conforming(trace: Trace, step: Step) -> Trace:
    """Leave out a result whose type differs from the operation's: using it is then refused."""

    def fits(found: Value | None, wanted: Value) -> bool:
        if found is None or (found.dtype, found.rank) != (wanted.dtype, wanted.rank):
            return False
        return not (found.static and wanted.static) or found.shape == wanted.shape

    pairs = zip(trace.results, step.results, strict=False)
    results = tuple(found if fits(found, wanted) else None for found, wanted in pairs)
    if step.results and not any(results):
        raise Unsupported("its decomposition gives a result of another type")
    return Trace(trace.operands, trace.steps, results)


def _substitute(tree: Any, values: dict[Value, Value]) -> Any:
    return map_leaves(lambda leaf: values.get(leaf, leaf) if isinstance(leaf, Value) else leaf, tree)


def _rename(step: Step, renamed: dict[Value, Value]) -> Step:
    args = _substitute(step.args, renamed)
    renamed.update((result, Value(result.shape, result.dtype)) for result in step.results)
    return Step(step.op, args, tuple(renamed[result] for result in step.results))


def _frozen(tree: Any) -> Hashable:
    if isinstance(tree, list | tuple):
        return tuple(_frozen(item) for item in tree)
    if isinstance(tree, Value):
        return tree.dtype, tree.shape
    # 1, 1.0 and True are equal, as are 0.0 and -0.0, but an operation tells them apart.
    return repr(tree) if isinstance(tree, int | float) else tree

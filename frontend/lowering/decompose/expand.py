"""Turn one step into steps that all have rules.

An operation is traced once for each combination of shapes and arguments, and the trace is reused for every
layer that repeats it, even under other names for its sizes. So no pass runs over the whole graph on fake
tensors.
"""

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import sympy
import torch

from torchkiln._torch.ops import OpOverload, decomposition_table, is_composite
from torchkiln.frontend.lowering.decompose import data_dependent
from torchkiln.frontend.lowering.decompose.tracing import TracedSteps, Tracer, depends_on_data
from torchkiln.frontend.lowering.decompositions import DECOMPOSITIONS, complex_numbers, data_sizes
from torchkiln.frontend.lowering.rules import rule_for
from torchkiln.frontend.lowering.steps.complex_numbers import involves_complex, is_conversion, is_supported
from torchkiln.frontend.lowering.steps.errors import Unsupported
from torchkiln.frontend.lowering.steps.graph import Step, Value, free_symbols, leaves, map_leaves, renaming
from torchkiln.frontend.lowering.steps.operators import find
from torchkiln.frontend.program.bugs import raised_by_torchkiln

UNTRACED_CUSTOM_OPERATOR = "it is a custom operator whose body cannot be traced"


class Expander:
    """Expands steps recursively, and caches each trace."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._traces: dict[Hashable, TracedSteps | Unsupported | None] = {}
        self._by_pattern: dict[Hashable, tuple[list[sympy.Symbol], TracedSteps]] = {}

    def expand(self, step: Step) -> tuple[list[Step], list[Value | None]]:
        """Steps that all have rules, and the values that stand for the step's results."""
        for value in (*step.operands, *step.results):
            if not is_supported(value.dtype):
                raise Unsupported(f"{value.dtype} is not supported")
        if not involves_complex(step) and (steps := data_dependent.expansion(step)):
            return steps, list(step.results)
        trace = self._trace_of(step)
        if trace is None:
            return [step], list(step.results)
        renamed = dict(zip(trace.operands, step.operands, strict=True))
        steps = [_rename(inner, renamed) for inner in trace.steps]
        results = [result and renamed.get(result) for result in trace.results]
        for place, (found, declared) in enumerate(zip(results, step.results, strict=False)):
            if found and found.shape != declared.shape and data_dependent.has_data_symbols([found, declared]):
                steps += data_dependent.resized(found, declared)
                results[place] = declared
        return steps, results

    def _trace_of(self, step: Step) -> TracedSteps | None:
        """The step's decomposition, or None if its own rule takes it."""
        if not _our_decompositions(step) and _has_rule(step):
            return None
        key = step.op, _cache_key(list(step.args.values()))
        symbols_before = self._tracer.new_symbols
        if key not in self._traces:
            self._traces[key] = Unsupported()  # ends a cycle of decompositions
            try:
                self._traces[key] = self._trace_up_to_names(step)
            except Unsupported as reason:
                self._traces[key] = reason
        # Each use of a size read from data needs a symbol of its own, so such a trace is not kept.
        known = self._traces[key] if self._tracer.new_symbols == symbols_before else self._traces.pop(key)
        if isinstance(known, Unsupported):
            raise Unsupported(*known.args)
        return known

    def _trace_up_to_names(self, step: Step) -> TracedSteps | None:
        """Reuses the trace of a step that differs only in the names of the inputs' sizes."""
        symbols = _symbols_in_order(list(step.args.values()))
        if not symbols or not self._tracer.symbols.keys() >= set(symbols):
            return self._first_trace(step)
        numbered = {symbol: sympy.Symbol(f"n{n}", **symbol.assumptions0) for n, symbol in enumerate(symbols)}
        pattern = (
            step.op,
            _cache_key(list(step.args.values()), renaming(numbered)),
            *map(self._tracer.symbols.get, symbols),
        )
        if pattern in self._by_pattern:
            earlier, known = self._by_pattern[pattern]
            return _with_symbols(known, renaming(dict(zip(earlier, symbols, strict=True))))
        symbols_before, trace = self._tracer.new_symbols, self._first_trace(step)
        if trace and self._tracer.new_symbols == symbols_before:
            self._by_pattern[pattern] = symbols, trace
        return trace

    def _first_trace(self, step: Step) -> TracedSteps | None:
        for ours in _our_decompositions(step):
            if trace := self._attempt(ours, step, is_ours=True):
                return trace
        if _has_rule(step):
            return None
        refusal = Unsupported(_refusal_reason(step))
        for decomposition in _stock_decompositions(step.op):
            try:
                if trace := self._attempt(decomposition, step, is_ours=False):
                    return trace
            except Unsupported as reason:
                refusal = reason
        raise refusal

    def _attempt(self, decomposition: Callable[..., Any], step: Step, *, is_ours: bool) -> TracedSteps | None:
        try:
            trace = self._tracer.trace(step.op, decomposition, step.args)
        except Unsupported:
            raise
        except Exception as error:
            if not _is_pytorchs_limit(error, step, is_ours):
                raise
            first_line = str(error).partition("\n")[0]
            raise Unsupported(f"decomposing it failed: {first_line}") from error
        return trace and _with_matching_results(self._flatten(trace), step)

    def _flatten(self, trace: TracedSteps) -> TracedSteps:
        steps: list[Step] = []
        replaced: dict[Value, Value] = {}
        for step in trace.steps:
            try:
                inner, results = self.expand(Step(step.op, _substitute(step.args, replaced), step.results))
            except Unsupported as reason:
                raise Unsupported(str(reason) or f"it needs {step.op}") from None
            steps += inner
            replaced.update((old, new) for old, new in zip(step.results, results, strict=False) if new)
        return TracedSteps(trace.operands, tuple(steps), tuple(_substitute(trace.results, replaced)))


def _is_pytorchs_limit(error: Exception, step: Step, is_ours: bool) -> bool:
    """Whether an error in tracing a decomposition is a reason to refuse, and not a bug of ours.

    PyTorch raises many kinds: in its own decompositions, for arguments that they cannot take, and in ours,
    where an operation has no shape function for symbolic sizes.
    """
    if isinstance(error, RuntimeError) and "symbolic sizes" in str(error):  # from C++, which has no frame
        return True
    return not raised_by_torchkiln(error) and (
        not is_ours or bool(free_symbols(step.args)) or depends_on_data(step.op, step.args)
    )


def _has_rule(step: Step) -> bool:
    return is_conversion(step) if involves_complex(step) else rule_for(step.op) is not None


def _our_decompositions(step: Step) -> list[Callable[..., Any]]:
    if involves_complex(step):
        return complex_numbers.decompositions_of(step)
    tables = [data_sizes.DECOMPOSITIONS] if depends_on_data(step.op, step.args) else []
    return [found for table in (*tables, DECOMPOSITIONS) if (found := find(table, step.op))]


def _stock_decompositions(op: OpOverload) -> Iterator[Callable[..., Any]]:
    """PyTorch's own definition of a composite operation, then its Python decomposition."""
    if is_composite(op):
        yield op.decompose
    if op in decomposition_table:
        yield decomposition_table[op]


def _refusal_reason(step: Step) -> str:
    op = step.op
    if involves_complex(step) and op.namespace in ("aten", "prims"):
        return f"{op.overloadpacket} is not supported on complex values"
    if torch.Tag.nondeterministic_seeded in op.tags:
        return "its random distribution is not supported"
    return "" if op.namespace in ("aten", "prims") else UNTRACED_CUSTOM_OPERATOR


def _with_matching_results(trace: TracedSteps, step: Step) -> TracedSteps:
    """Drops each result whose type differs from the operation's, so that using it is refused."""

    def fits(found: Value | None, wanted: Value) -> bool:
        if found is None or (found.dtype, found.rank) != (wanted.dtype, wanted.rank):
            return False
        return not (found.static and wanted.static) or found.shape == wanted.shape

    # Where the operation itself gives None for a result, the step does not list it.
    given = [*filter(None, trace.results)] if len(trace.results) > len(step.results) else trace.results
    pairs = zip(given, step.results, strict=False)
    results = tuple(found if fits(found, wanted) else None for found, wanted in pairs)
    if step.results and not any(results):
        raise Unsupported("its decomposition gives a result of another type")
    return TracedSteps(trace.operands, trace.steps, results)


def _substitute(tree: Any, values: dict[Value, Value]) -> Any:
    return map_leaves(lambda leaf: values.get(leaf, leaf) if isinstance(leaf, Value) else leaf, tree)


def _rename(step: Step, renamed: dict[Value, Value]) -> Step:
    args = _substitute(step.args, renamed)
    renamed.update((result, Value(result.shape, result.dtype)) for result in step.results)
    return Step(step.op, args, tuple(renamed[result] for result in step.results))


def _with_symbols(trace: TracedSteps, rename: Callable[[Any], Any]) -> TracedSteps:
    value = functools.cache(lambda old: Value(tuple(map(rename, old.shape)), old.dtype))

    def renamed(tree: Any) -> Any:
        return map_leaves(lambda leaf: value(leaf) if isinstance(leaf, Value) else rename(leaf), tree)

    steps = tuple(Step(step.op, renamed(step.args), tuple(renamed(step.results))) for step in trace.steps)
    return TracedSteps(tuple(renamed(trace.operands)), steps, tuple(renamed(trace.results)))


def _symbols_in_order(arguments: list[Any]) -> list[sympy.Symbol]:
    numbers = [n for leaf in leaves(arguments) for n in (leaf.shape if isinstance(leaf, Value) else [leaf])]
    return list(dict.fromkeys(s for number in numbers for s in sorted(free_symbols(number), key=str)))


def _cache_key(tree: Any, rename: Callable[[Any], Any] = lambda size: size) -> Hashable:
    if isinstance(tree, list | tuple):
        return tuple(_cache_key(item, rename) for item in tree)
    if isinstance(tree, Value):
        return tree.dtype, tuple(map(rename, tree.shape))
    # 1, 1.0 and True are equal, as are 0.0 and -0.0, but an operation tells them apart.
    key: Hashable = repr(tree) if isinstance(tree, int | float | complex) else rename(tree)
    return key

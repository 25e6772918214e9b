"""Turn each operation of a program, and of its branches and loops, into steps that have rules."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import fx

from torchkiln._torch.custom_ops import MUTATION_WRAPPERS
from torchkiln._torch.ops import HigherOrderOperator, OpOverload, op_name, schema_of
from torchkiln._torch.shapes import optimization_hint, statically_known_true
from torchkiln.frontend.lowering.decompose import data_dependent
from torchkiln.frontend.lowering.decompose.complex_values import without_complex_values
from torchkiln.frontend.lowering.decompose.equal_sizes import EqualSizes
from torchkiln.frontend.lowering.decompose.expand import UNTRACED_CUSTOM_OPERATOR, Expander
from torchkiln.frontend.lowering.decompose.tracing import ITEMS, SymbolInfo, Tracer, check_step
from torchkiln.frontend.lowering.rules import randomness
from torchkiln.frontend.lowering.steps.complex_numbers import is_supported
from torchkiln.frontend.lowering.steps.errors import Unsupported, blaming
from torchkiln.frontend.lowering.steps.graph import (
    Block,
    ControlFlow,
    SourceOperation,
    Step,
    StepGraph,
    Value,
    every_operation,
    leaves,
    map_leaves,
    plain,
    renaming,
)
from torchkiln.frontend.lowering.steps.operators import (
    NEAREST_CHANNELS_LAST,
    bind,
    find,
    make_step,
    without_braces,
)
from torchkiln.frontend.program import control
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.symbols import from_data, numbers_in

aten = torch.ops.aten

# Hints to PyTorch's own tracer, with no effect on the result.
_ANNOTATIONS = (aten._assert_tensor_metadata, aten.sym_constrain_range, aten.sym_constrain_range_for_size)


def decompose(program: Program) -> StepGraph:
    symbols = _symbols(program.graph)
    expander, equal = Expander(Tracer(symbols)), EqualSizes(symbols)
    equal.learn_from_contract(program)
    while True:
        decomposer = _Decomposer(expander, equal.replacements)
        main = decomposer.block(program.graph)
        if decomposer.refusals or not equal.learn_from_checks(main.operations):
            break
    for node, value in zip(program.placeholders, main.arguments, strict=True):
        if not is_supported(value.dtype):
            decomposer.refusals[node] = f"{value.dtype} is not supported"
    steps = (step for operation in every_operation(main.operations) for step in operation.steps)
    seed = Value((), torch.int64) if any(find(randomness.RULES, step.op) for step in steps) else None
    arguments = (*main.arguments, *filter(None, [seed]))
    examples = {symbol: known.example for symbol, known in symbols.items()}
    return StepGraph(
        arguments, len(program.weights), seed, main.operations, main.results, decomposer.refusals, examples
    )


class _Decomposer:
    def __init__(self, expander: Expander, replacements: Mapping[sympy.Symbol, sympy.Symbol]) -> None:
        self._expander = expander
        self._renamed = renaming(replacements)
        self._values: dict[fx.Node, Any] = {}
        self.refusals: dict[fx.Node, str] = {}

    def block(self, graph: fx.Graph) -> Block:
        values, operations = self._values, []
        for node in graph.nodes:
            if node.target is operator.getitem and isinstance(values[node.args[0]], list):
                values[node] = values[node.args[0]][node.args[1]]
                continue
            values[node] = map_leaves(self._describe, node.meta.get("val"))
            try:
                if node.op == "call_function":
                    with blaming(node):
                        operations += self._operations(node)
            except Unsupported as reason:
                self.refusals[node] = str(reason)
        arguments = tuple(values[node] for node in graph.nodes if node.op == "placeholder")
        results = tuple(self._described(graph.output_node().args[0]))
        # The operands of a refused operation stay live, so that their producers are checked too.
        feeding = [values[n] for node in graph.nodes if node in self.refusals for n in node.all_input_nodes]
        real = without_complex_values(Block(arguments, tuple(operations), results))
        live = _without_dead_steps(list(real.operations), (*real.results, *leaves(feeding)))
        return replace(real, operations=live)

    def _describe(self, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return Value(tuple(self._renamed(plain(size)) for size in leaf.shape), leaf.dtype)
        return self._renamed(plain(leaf))

    def _described(self, tree: Any) -> Any:
        return fx.map_arg(tree, self._values.__getitem__)

    def _operations(self, node: fx.Node) -> list[SourceOperation]:
        """The node as a list of one operation, or of none if it computes no tensor and checks nothing."""
        declared = self._values[node]
        args, kwargs = self._described((node.args, node.kwargs))
        tensors = [leaf for leaf in leaves([args]) if isinstance(leaf, Value)]
        if not all(is_supported(tensor.dtype) for tensor in tensors):
            return []  # the operation that made this tensor has been refused already
        if bodies := control.bodies_of(node):
            blocks = tuple(self.block(body.graph) for body in bodies)
            return [SourceOperation(node, (), ControlFlow(blocks, args[1], list(args[2]), declared))]
        step = _step_of(node.target, args, kwargs, declared)
        if step is None:
            return []
        steps, computed = self._expander.expand(_for_layout(step, node))
        self._values[node] = _with_results(declared, step, computed)
        return [SourceOperation(node, (*data_dependent.preconditions(step), *steps))]


def _for_layout(step: Step, node: fx.Node) -> Step:
    """Eager resizes a channels-last tensor of over three channels by a kernel that picks other pixels."""
    if "upsample_nearest" not in op_name(step.op) or "backward" in op_name(step.op):
        return step
    image, (x, _, *scales) = node.all_input_nodes[0].meta["val"], step.args.values()
    if x.rank < 4 or not statically_known_true(image.stride(1) == 1) or optimization_hint(image.shape[1]) < 4:
        return step
    if step.op is step.op.overloadpacket.vec:
        scales = scales[0] or [None] * (x.rank - 2)
    return make_step(NEAREST_CHANNELS_LAST, x, "exact" in op_name(step.op), scales, results=step.results)


def _with_results(described: Any, step: Step, results: list[Value | None]) -> Any:
    computed = dict(zip(step.results, results, strict=False))
    return map_leaves(
        lambda leaf: (computed.get(leaf) or leaf) if isinstance(leaf, Value) else leaf, described
    )


def _symbols(graph: fx.Graph) -> dict[sympy.Symbol, SymbolInfo]:
    """The symbols of the inputs' dynamic sizes."""
    found = {}
    for node in control.every_node(graph):
        for number in numbers_in(node.meta.get("val")) if node.op == "placeholder" else ():
            known = number.node.shape_env
            for symbol in (symbol for symbol in number.node.expr.free_symbols if not from_data(symbol)):
                found[symbol] = SymbolInfo(int(known.backed_var_to_val[symbol]), known.var_to_range[symbol])
    return found


def _step_of(op: Any, args: Sequence[Any], kwargs: dict[str, Any], declared: Any) -> Step | None:
    results = tuple(leaf for leaf in leaves(declared) if isinstance(leaf, Value))
    if op is control.require:
        return data_dependent.required(args[0], without_braces(args[1]))
    if op is control.renamed or op in ITEMS:
        return data_dependent.equated(declared, args[0])
    if op in MUTATION_WRAPPERS:
        raise Unsupported(UNTRACED_CUSTOM_OPERATOR)
    if isinstance(op, HigherOrderOperator):
        raise Unsupported("it is a higher-order operation other than a branch, loop, map or scan")
    if not isinstance(op, OpOverload):
        if results:
            raise Unsupported("it is not an ATen operation")
        return None
    named = map_leaves(plain, bind(op, args, kwargs))
    if op is aten._assert_scalar.default:
        return check_step(*named.values())
    if torch.Tag.data_dependent_output in op.tags and not results:
        raise Unsupported("it gives a Python number that depends on the data")
    if op.overloadpacket in _ANNOTATIONS or (not results and schema_of(op).returns):
        return None
    return Step(op, named, results)


def _without_dead_steps(
    operations: list[SourceOperation], results: tuple[Any, ...]
) -> tuple[SourceOperation, ...]:
    """Drop the steps that feed nothing, such as the indices of a pooling whose values alone are used."""
    needed, kept = {result for result in results if isinstance(result, Value)}, []
    for operation in reversed(operations):
        steps = []
        if flow := operation.flow:
            needed.update(leaf for leaf in leaves([flow.head, flow.operands]) if isinstance(leaf, Value))
        for step in reversed(operation.steps):
            if not step.results or not needed.isdisjoint(step.results):
                needed.update(step.operands)
                steps.append(step)
        kept.append(replace(operation, steps=tuple(reversed(steps))))
    return tuple(reversed(kept))

"""Runs a Program's graph with PyTorch, as it is or in float64: to judge results, and for `fallback`."""

import collections
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch import pytree
from torchkiln._torch.ops import OpOverload, op_name, schema_of
from torchkiln.frontend.program import control, structure
from torchkiln.frontend.program.program import Origin, Program, origin_of
from torchkiln.frontend.program.symbols import from_data, symbols_in
from torchkiln.frontend.program.views import arguments_by_name

aten = torch.ops.aten
RunNode = Callable[[fx.Node, Mapping[fx.Node, Any]], Any]
Decide = Callable[[Any], bool]
_NUMBER_TYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


def reason(error: BaseException) -> str:
    """An exception in one line. TorchScript puts the cause last, after its tracebacks."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    if "TorchScript" in lines[0]:
        return lines[-1][:500]
    return f"{type(error).__name__}: {' '.join(lines[:2])[:500]}"


def leaves(result: Any) -> list[torch.Tensor]:
    """A result's tensors in order, without None and text; a number is a 0-d tensor."""
    values = (
        v for v in structure.flatten(result)[0] if isinstance(v, torch.Tensor) or type(v) in _NUMBER_TYPES
    )
    return [
        v if isinstance(v, torch.Tensor) else torch.tensor(v, dtype=_NUMBER_TYPES[type(v)]) for v in values
    ]


def random_operations(program: Program) -> list[Origin]:
    nodes = control.every_node(program.graph)
    return [origin_of(node) for node in nodes if not control.bodies_of(node) and is_random(node)]


def follows_data(program: Program) -> bool:
    """Whether a branch, a loop or a size depends on the values in a tensor."""
    return any(
        control.bodies_of(node) or any(map(from_data, symbols_in(node.meta.get("val"))))
        for node in program.graph.nodes
    )


def is_random(node: fx.Node) -> bool:
    if bodies := control.bodies_of(node):
        return any(is_random(inner) for body in bodies for inner in body.graph.nodes)
    if not isinstance(node.target, OpOverload) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    given = arguments_by_name(node)
    if given.get("train") is False or given.get("training") is False:
        return False
    rate = "p" if "dropout" in op_name(node.target) else "dropout_p" if "dropout_p" in given else "dropout"
    return bool(given.get(rate, 1) != 0)


def evaluate(
    program: Program, tensors: Sequence[torch.Tensor], *, float64: bool = False
) -> list[torch.Tensor]:
    """The graph's flat results for `tensors`, which are the inputs and then the state."""
    results = dict.fromkeys(program.results, torch.empty(0))
    for node, value in walk(program, tensors, float64=float64):
        if node in results:
            results[node] = value
    return [results[node] for node in program.results]


def walk(
    program: Program, tensors: Sequence[torch.Tensor], *, float64: bool = False
) -> Iterator[tuple[fx.Node, Any]]:
    """Each node with its value, in order. Weights are widened as they are used, and dead values dropped."""
    operands = [*(weight.read().detach() for weight in program.weights), *(t.detach() for t in tensors)]
    # Rounding must not send the wide run down another path, nor keep it in a loop.
    taken = iter(decisions(program.graph, operands) if float64 else ())
    run = functools.partial(run_node, float64=float64, decide=(lambda _: next(taken)) if float64 else bool)
    for node, value in walk_graph(program.graph, operands, run):
        yield node, _widened(value) if float64 and node.op == "placeholder" else value


def decisions(graph: fx.Graph, operands: Sequence[Any]) -> list[bool]:
    """How each branch, and each test of a loop, comes out."""
    taken: list[bool] = []

    def decide(condition: Any) -> bool:
        taken.append(bool(condition))
        return taken[-1]

    if any(map(control.bodies_of, graph.nodes)):
        collections.deque(walk_graph(graph, operands, functools.partial(run_node, decide=decide)), maxlen=0)
    return taken


def walk_graph(graph: fx.Graph, operands: Sequence[Any], run: RunNode) -> Iterator[tuple[fx.Node, Any]]:
    values = dict(zip((node for node in graph.nodes if node.op == "placeholder"), operands, strict=True))
    last_use = {operand: node for node in graph.nodes for operand in node.all_input_nodes}
    for node in graph.nodes:
        if node.op == "call_function":
            values[node] = run(node, values)
        if node.op != "output":
            yield node, values[node]
        for operand in node.all_input_nodes:
            if last_use[operand] is node:
                del values[operand]


def run_control(node: fx.Node, values: Mapping[fx.Node, Any], run: RunNode, decide: Decide) -> list[Any]:
    """A branch or loop, with `run` for each node of its bodies and `decide` for each condition."""

    def call(body: control.Body, *operands: Any) -> Any:
        wanted = set(body.graph.output_node().all_input_nodes)
        results = {each: value for each, value in walk_graph(body.graph, operands, run) if each in wanted}
        return fx.map_arg(body.results, results.__getitem__)

    first, second = (functools.partial(call, body) for body in control.bodies_of(node))
    head: Any
    operands: Any
    head, operands = fx.map_arg(node.args[1:], values.__getitem__)
    if node.target is control.branch:
        return list(control.branch((first, second), decide(head), operands))
    return list(control.loop((lambda *given: [decide(first(*given)[0])], second), head, operands))


def run_node(
    node: fx.Node, values: Mapping[fx.Node, Any], *, float64: bool = False, decide: Decide = bool
) -> Any:
    if torch.is_autocast_enabled("cpu"):  # The graph has its casts already.
        with torch.autocast("cpu", enabled=False):
            return run_node(node, values, float64=float64, decide=decide)
    if control.bodies_of(node):
        results = run_control(
            node, values, functools.partial(run_node, float64=float64, decide=decide), decide
        )
        return _widened(results) if float64 else results
    args: Any
    kwargs: Any
    args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
    # An operation that was made out of place may have left other strides than a view needs.
    op: Any = (
        aten.reshape.default if node.target in (aten.view.default, aten._unsafe_view.default) else node.target
    )
    if not float64 or op is operator.getitem:
        return op(*args, **kwargs)
    with _needing_float64(node):
        return _widened(_run_wide(node, op, _widened(args), _widened(dict(kwargs))))


def _run_wide(node: fx.Node, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op is aten.view.dtype:
        raise TypeError("it reads the bits of a number")
    if op is aten._softmax.default or op is aten._log_softmax.default:
        args = [*args[:2], False]  # half_to_float
    result = node.meta.get("val")
    has_floats = any(torch.is_tensor(a) and a.is_floating_point() for a in pytree.tree_leaves((args, kwargs)))
    if (
        isinstance(op, OpOverload)
        and torch.is_tensor(result)
        and result.is_floating_point()
        and not has_floats
    ):
        # Left alone, a factory or a function of integers would compute in the default type.
        if any(a.name == "dtype" and a.kwarg_only for a in schema_of(op).arguments):
            kwargs["dtype"] = torch.float64
        elif op.overloadpacket is aten.where:
            args = [a if torch.is_tensor(a) else torch.tensor(a, dtype=torch.float64) for a in args]
            op = aten.where.self
        elif torch.Tag.pointwise in op.tags:
            args = [a.double() if torch.is_tensor(a) else a for a in args]
    return op(*args, **kwargs)


def _widened(tree: Any) -> Any:
    if isinstance(tree, torch.Tensor):
        return tree.double() if tree.is_floating_point() else tree
    if isinstance(tree, torch.dtype):
        return torch.float64 if tree.is_floating_point else tree
    if isinstance(tree, dict):
        return {key: _widened(value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return (tuple if isinstance(tree, tuple) else list)(map(_widened, tree))
    return tree


@contextmanager
def _needing_float64(node: fx.Node) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        message = f"{origin_of(node)} cannot run in float64: {reason(error)}"
        raise TorchKilnError(message, code=Code.NO_FLOAT64) from error

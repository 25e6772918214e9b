"""Copies an exported graph, with origins, without gradient scopes, and with our own branches and loops."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx

from torchkiln._torch.custom_ops import MUTATION_WRAPPERS, called_by
from torchkiln._torch.ops import HigherOrderOperator, set_grad_enabled
from torchkiln.frontend.program import control, vision
from torchkiln.frontend.program.control import Body
from torchkiln.frontend.program.origins import recorded_origin
from torchkiln.frontend.program.program import Origin
from torchkiln.frontend.program.symbols import number_node

aten = torch.ops.aten
higher_order = torch.ops.higher_order

_IDENTITIES = (aten.detach_.default, aten.requires_grad_.default)
_NO_EFFECT = (aten._assert_tensor_metadata.default, set_grad_enabled)


def varies(value: Any) -> bool:
    return isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat | torch.SymBool)


@dataclass(frozen=True)
class Copier:
    """Appends to `graph`. `unresolved` gathers what only tracing again turns into ATen: autocast and vmap.

    `constants` has a placeholder, by id, for each tensor that export left inside a body.
    """

    graph: fx.Graph
    prefix: str
    unresolved: list[fx.Node] = field(default_factory=list)
    constants: dict[int, fx.Node] = field(default_factory=dict)

    def add(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> fx.Node:
        args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
        new = self.graph.create_node(node.op, vision.our_version(node.target), args, kwargs, node.name)
        origin = recorded_origin(node, self.prefix)
        if node.target in MUTATION_WRAPPERS:
            origin = replace(origin, op=str(called_by(node)))
        new.meta = {"val": node.meta.get("val"), "origin": replace(origin, op=vision.public_name(origin.op))}
        return new

    def call(self, origin: Origin, value: Any, target: Any, *args: Any) -> fx.Node:
        node = self.graph.call_function(target, args)
        node.meta = {"val": value, "origin": origin}
        return node

    def placeholder(self, value: Any) -> fx.Node:
        node = self.graph.placeholder("operand")
        node.meta = {"val": value}
        return node

    def inner(self) -> "Copier":
        return replace(self, graph=Body.within(self.graph).graph, constants={})

    def take_constants(self, parent: "Copier") -> None:
        """They are the last operands of every branch and loop."""
        self.constants.update(
            {key: self.placeholder(node.meta["val"]) for key, node in parent.constants.items()}
        )

    def close(self, results: Sequence[Any]) -> Body:
        self.graph.output(tuple(results))
        return Body(self.graph)

    def inline(self, module: fx.GraphModule, operands: Sequence[Any]) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in module.graph.nodes:
            if node.op == "output":
                return fx.map_arg(node.args[0], values.__getitem__)
            if node.op == "get_attr":
                attribute = operator.attrgetter(str(node.target))(module)
                values[node] = self.constants.get(id(attribute), attribute)
            elif node.op != "placeholder" and node.target not in _NO_EFFECT:
                values[node] = self._value(node, values)
        raise AssertionError("a graph ends with its output")

    def _value(self, node: fx.Node, values: Mapping[fx.Node, Any]) -> Any:
        args: Any = fx.map_arg(node.args, values.__getitem__)
        if node.target is higher_order.wrap_with_set_grad_enabled:
            return self.inline(args[1], args[2:])
        if node.target is higher_order.wrap_with_autocast:
            if args[0] == "cpu" and args[2]:
                self.unresolved.append(node)
            return self.inline(args[4], args[5:])
        if node.target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if node.target is aten._to_copy.default and not torch.is_tensor(_value_of(args[0])):
            number = self.add(node, values)  # vmap casts a Python number as if it were a tensor.
            number.target, number.kwargs = aten.scalar_tensor.default, {"dtype": node.meta["val"].dtype}
            return number
        if node.target in _IDENTITIES:
            return args[0]
        if isinstance(node.target, HigherOrderOperator) and node.target.name() in _CONTROL_FLOW:
            return _CONTROL_FLOW[node.target.name()](self, node, *args)
        if getattr(node.target, "__name__", "") == "_add_batch_dim":
            self.unresolved.append(node)
        return self.add(node, values)


def inner_constants(root: fx.GraphModule) -> list[tuple[torch.Tensor, Any]]:
    """Each tensor that a body holds as an attribute, with its fake."""
    nodes = [
        (m, n)
        for m in root.modules()
        if isinstance(m, fx.GraphModule)
        for n in m.graph.find_nodes(op="get_attr", sort=False)
    ]
    found = [(operator.attrgetter(str(node.target))(module), node.meta.get("val")) for module, node in nodes]
    return [(tensor, fake) for tensor, fake in found if isinstance(tensor, torch.Tensor)]


def _examples(module: fx.GraphModule) -> list[Any]:
    return [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, list | tuple) else [results]


def _body(parent: Copier, module: fx.GraphModule) -> Body:
    copier = parent.inner()
    operands = [*map(copier.placeholder, _examples(module))]
    copier.take_constants(parent)
    return copier.close(_listed(copier.inline(module, operands)))


def _control(copier: Copier, node: fx.Node, target: Any, values: Any, *args: Any) -> fx.Node:
    args = (*args[:-1], (*args[-1], *copier.constants.values()))
    new = copier.graph.create_node("call_function", target, args, name=node.name)
    new.meta = {"val": _listed(values), "origin": recorded_origin(node, copier.prefix)}
    return new


def _results(copier: Copier, node: fx.Node) -> list[fx.Node]:
    origin, values = node.meta["origin"], node.meta["val"]
    return [copier.call(origin, value, operator.getitem, node, n) for n, value in enumerate(values)]


def _cond(copier: Copier, node: fx.Node, condition: Any, *rest: Any) -> Any:
    *sides, operands = rest
    bodies = tuple(_body(copier, side) for side in sides)
    return _control(copier, node, control.branch, node.meta["val"], bodies, condition, tuple(operands))


def _while_loop(copier: Copier, node: fx.Node, test: Any, step: Any, carried: Any, operands: Any) -> Any:
    bodies = _body(copier, test), _body(copier, step)
    return _control(copier, node, control.loop, node.meta["val"], bodies, tuple(carried), tuple(operands))


def _over_rows(
    copier: Copier,
    node: fx.Node,
    module: fx.GraphModule,
    state: Sequence[Any],
    sequences: Sequence[fx.Node],
    operands: Sequence[Any],
    *,
    first: int = 0,
) -> list[fx.Node]:
    """`module(*state, *rows, *operands)` gives the next state, then rows of the results.

    From `first` = 1, its results are both, and row 0 is the sequences' own.
    """
    origin, examples = recorded_origin(node, copier.prefix), _examples(module)
    mode = sequences[0].meta["val"].fake_mode
    whole = _listed(node.meta["val"])[0 if first else len(state) :]
    stacks = sequences if first else [_zeros(copier, origin, value) for value in whole]
    outer = (*sequences, *operands)

    def begin() -> tuple[Copier, fx.Node, list[fx.Node], list[fx.Node], list[fx.Node]]:
        inner = copier.inner()
        with mode.shape_env.ignore_fresh_unbacked_symbols():
            counter = inner.placeholder(mode.shape_env.create_unbacked_symint())
        groups = examples[: len(state)], whole, [_value_of(each) for each in outer]
        carried, filled, given = ([*map(inner.placeholder, group)] for group in groups)
        inner.take_constants(copier)
        return inner, counter, carried, filled, given

    test, counter, _, _, given = begin()
    length = test.call(origin, sequences[0].meta["val"].shape[0], aten.sym_size.int, given[0], 0)
    more = test.call(origin, counter.meta["val"] < length.meta["val"], operator.lt, counter, length)

    step, counter, carried, filled, given = begin()
    rows = [
        step.call(origin, example, aten.select.int, sequence, 0, counter)
        for sequence, example in zip(given[: len(sequences)], examples[len(state) :], strict=False)
    ]
    results = _listed(step.inline(module, [*carried, *rows, *given[len(sequences) :]]))
    filled = [
        step.call(origin, stack.meta["val"], aten.select_scatter.default, stack, row, 0, counter)
        for stack, row in zip(filled, results[len(results) - len(filled) :], strict=True)
    ]
    following = step.call(origin, counter.meta["val"] + 1, operator.add, counter, 1)
    bodies = test.close([more]), step.close([following, *results[: len(state)], *filled])
    values = [None, *examples[: len(state)], *whole]
    return _results(
        copier, _control(copier, node, control.loop, values, bodies, (first, *state, *stacks), outer)
    )[1:]


def _value_of(operand: Any) -> Any:
    return operand.meta["val"] if isinstance(operand, fx.Node) else operand


def _zeros(copier: Copier, origin: Origin, like: torch.Tensor) -> fx.Node:
    sizes = [number_node(copier.graph, size) for size in like.shape]
    node = copier.call(origin, like, aten.zeros.default, sizes)
    node.kwargs = {"dtype": like.dtype}
    return node


def _associative_scan(copier: Copier, node: fx.Node, module: Any, sequences: Any, operands: Any) -> Any:
    origin = recorded_origin(node, copier.prefix)
    pairs = zip(sequences, _examples(module), strict=False)
    state = [copier.call(origin, example, aten.select.int, sequence, 0, 0) for sequence, example in pairs]
    return _over_rows(copier, node, module, state, sequences, operands, first=1)[len(state) :]


_CONTROL_FLOW: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _over_rows,
    "map_impl": lambda copier, node, module, *rest: _over_rows(copier, node, module, (), *rest),
    "associative_scan": _associative_scan,
    "invoke_subgraph": lambda copier, node, module, name, *operands: copier.inline(module, operands),
}

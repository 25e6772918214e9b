"""Make PyTorch choose as compiled code did, wherever it leaves an operation's result unspecified."""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from torchkiln._bound import BoundModel
from torchkiln._errors import TorchKilnError
from torchkiln._parity.subgraph import Subgraph, ancestors, extract
from torchkiln._parity.tie_breaking import Hint, TieRule, rule_for
from torchkiln._parity.unroll import unrolled
from torchkiln._torch.ops import OpOverload, schema_of
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.program.control import every_node
from torchkiln.frontend.program.evaluation import walk
from torchkiln.frontend.program.program import Origin, Program, origin_of
from torchkiln.frontend.program.views import arguments_by_name


def unspecified_operations(program: Program) -> list[Origin]:
    return [origin_of(node) for node in every_node(program.graph) if _rule(node)]


class TieFollower:
    """Finds the choices of compiled code. Those that its results do not show take a second, partial build."""

    def __init__(self, program: Program, options: CompileOptions, threads: int) -> None:
        self._program, self._options, self._threads = program, options, threads
        self._last_build: tuple[object, BoundModel] | None = None

    def program_for(
        self, tensors: Sequence[torch.Tensor], results: Mapping[int, torch.Tensor] | None = None
    ) -> Program:
        """The program, unrolled for `tensors`, in which PyTorch breaks each tie as compiled code does.

        `results` are compiled results that are already known, by their position.
        """
        program = unrolled(self._program, tensors)
        if not unspecified_operations(program):
            return program
        graph = fx.Graph()
        graph.output(graph.graph_copy(program.graph, {}))
        program = replace(program, graph=graph)
        rules = {node: rule for node in graph.nodes if (rule := _rule(node))}
        parts = {node: _parts(node, rule) for node, rule in rules.items()}
        known = {program.results[position]: value for position, value in (results or {}).items()}
        if missing := [part for each in parts.values() for part in each.values() if part not in known]:
            with contextlib.suppress(TorchKilnError):  # Without hints, only eager's own choices pass.
                values = dict(walk(program, tensors))
                nodes = [n for n in values if n.op == "call_function" and torch.is_tensor(values[n])]
                known |= self._run(extract(program, values, ancestors(nodes, missing, nodes), missing))
        for node, rule in rules.items():
            hint = {position: known[part] for position, part in parts[node].items() if part in known}
            node.meta["operator"], node.target = node.target, _following(node, rule, hint)
        return program

    def _run(self, subgraph: Subgraph) -> dict[fx.Node, torch.Tensor]:
        """The samples of a dataset mostly need the same subgraph, so the last one's code is kept."""
        key = str(subgraph.program.graph), subgraph.program.signature.inputs
        if self._last_build is None or self._last_build[0] != key:
            self._last_build = key, subgraph.compiled(self._options, self._threads)
        return dict(zip(subgraph.results, self._last_build[1](*subgraph.inputs), strict=True))


def _rule(node: fx.Node) -> TieRule | None:
    return rule_for(node.target, arguments_by_name(node)) if isinstance(node.target, OpOverload) else None


def _parts(node: fx.Node, rule: TieRule) -> dict[int, fx.Node]:
    """The nodes that hold the parts of the result that the rule reads. If there is none, they are added."""
    if torch.is_tensor(node.meta["val"]):
        return {0: node}
    used: dict[Any, fx.Node] = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    parts = {position: used[position] for position in rule.parts if position in used}
    for position in () if parts else rule.parts:
        with node.graph.inserting_after(node):
            parts[position] = node.graph.call_function(operator.getitem, (node, position))
        parts[position].meta = node.meta | {"val": node.meta["val"][position]}
    return parts


def _following(node: fx.Node, rule: TieRule, hint: Hint) -> Callable[..., Any]:
    op = node.target
    assert isinstance(op, OpOverload)
    declared, names = arguments_by_name(node), [argument.name for argument in schema_of(op).arguments]

    def run(*args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        parts = [result] if torch.is_tensor(result) else result
        fits = all(value.shape == parts[position].shape and value.numel() for position, value in hint.items())
        if not hint or not fits or not args[0].dim():
            return result
        return rule.follow(declared | dict(zip(names, args, strict=False)) | kwargs, result, hint)

    return run

"""Dynamo's graph as a module that the frontend can capture like any other."""

import contextlib
import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torchkiln._dynamo.interpreting import interpret, origin_of
from torchkiln._dynamo.operands import Operand
from torchkiln._dynamo.outputs import CompiledResult
from torchkiln._torch.modules import buffers_of
from torchkiln.frontend.program.origins import attributed_to
from torchkiln.frontend.program.program import autocast_dtype


@dataclasses.dataclass(frozen=True)
class ReplayPlan:
    """How each operand reaches the code: packed, passed in each call, or as a constant by its index."""

    packed: tuple[Operand, ...]
    passed: tuple[Operand, ...]
    constants: Mapping[int, int | float]

    def tensors(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        """An integer travels as the size of an empty tensor, so that shapes may depend on it."""
        return [
            torch.empty(arguments[each.index], 0, device="cpu")
            if each.kind == "int"
            else arguments[each.index]
            for each in self.passed
        ]

    def dynamic_axes(self, arguments: Sequence[Any]) -> dict[str, list[int]]:
        """Of each passed tensor, by name. Capture takes a dynamic size to be at least 2."""
        return {
            each.node.name: [
                axis for axis in ((0,) if each.kind == "int" else each.dynamic_axes) if tensor.size(axis) > 1
            ]
            for each, tensor in zip(self.passed, self.tensors(arguments), strict=True)
        }


@dataclasses.dataclass(frozen=True)
class Replay:
    """A graph as a function that takes the tensors of `plan.passed`, and gives the values of `computed`."""

    graph_module: fx.GraphModule
    operands: Sequence[Operand]
    plan: ReplayPlan
    computed: Sequence[CompiledResult]


class ReplayModule(torch.nn.Module):
    def __init__(self, replay: Replay) -> None:
        super().__init__()
        module, operands, plan, computed = replay.graph_module, replay.operands, replay.plan, replay.computed
        autocast = autocast_dtype()

        def run(*tensors: torch.Tensor) -> tuple[Any, ...]:
            given: dict[int, Any] = {each.index: getattr(self, each.node.name) for each in plan.packed}
            for each, tensor in zip(plan.passed, tensors, strict=True):
                given[each.index] = tensor.size(0) if each.kind == "int" else tensor
            values = dict.fromkeys(module.graph.find_nodes(op="placeholder"))
            for each in operands:
                if each.kind == "size":
                    values[each.node] = given[each.size_of[0]].size(each.size_of[1])
                elif each.index not in plan.constants:
                    values[each.node] = given[each.index]
                else:
                    readers = each.node.users if each.kind == "float" else [each.node]
                    values |= dict.fromkeys(readers, plan.constants[each.index])
            with torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext():
                interpret(module, values)
            return tuple(_result(each, values) for each in computed)

        # Errors then call each input what Dynamo does.
        names = [inspect.Parameter(each.node.name, inspect.Parameter.POSITIONAL_ONLY) for each in plan.passed]
        run.__signature__ = inspect.Signature(names)  # type: ignore[attr-defined]
        self.forward = run

    @contextlib.contextmanager
    def holding(self, packed: Sequence[Operand], arguments: Sequence[Any]) -> Iterator[None]:
        """One graph serves every instance of a module's class, so it keeps no instance's weights."""
        buffers_of(self).update({each.node.name: arguments[each.index].detach() for each in packed})
        try:
            yield
        finally:
            buffers_of(self).clear()


def _result(computed: CompiledResult, values: Mapping[fx.Node, Any]) -> Any:
    value: Any = fx.map_arg(computed.value, values.__getitem__)
    if computed.order is None:
        return value
    with attributed_to(origin_of(computed.value)):
        # A copy, or two outputs that are equal could be taken for one.
        in_order = list(computed.order) == sorted(computed.order)
        return (value if in_order else value.permute(computed.order)).clone()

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


def passed_tensor(operand: Operand, argument: Any) -> torch.Tensor:
    """An integer travels as the size of an empty tensor, so that shapes may depend on it."""
    tensor: torch.Tensor = torch.empty(argument, 0, device="cpu") if operand.kind == "int" else argument
    return tensor


class ReplayModule(torch.nn.Module):
    """Takes the tensors of `plan.passed`, and gives the values of `computed`."""

    def __init__(
        self,
        module: fx.GraphModule,
        operands: Sequence[Operand],
        plan: ReplayPlan,
        computed: Sequence[CompiledResult],
    ) -> None:
        super().__init__()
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

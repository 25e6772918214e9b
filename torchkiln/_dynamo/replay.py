"""Dynamo's graph as a module that the frontend can capture like any other."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torchkiln._dynamo.modes import SWITCHES
from torchkiln._dynamo.operands import Operand
from torchkiln._dynamo.outputs import Computed
from torchkiln._dynamo.values import base_of, is_written, value_of
from torchkiln._errors import TorchKilnError
from torchkiln.frontend.origins import attributed_to, recorded_origin
from torchkiln.frontend.program import Origin

_LAYOUT_READERS = ("as_strided", "stride", "storage_offset")
_VARIABLE = re.compile(r"^(?:\w+\()*[LG]\['\w+'\]\.?")


@dataclasses.dataclass(frozen=True)
class Plan:
    """How each operand reaches the code: packed, passed in each call, or as a constant by its index."""

    packed: tuple[Operand, ...]
    passed: tuple[Operand, ...]
    constants: Mapping[int, int | float]


def passed_tensor(operand: Operand, argument: Any) -> torch.Tensor:
    """An integer travels as the size of an empty tensor, so that shapes may depend on it."""
    tensor: torch.Tensor = torch.empty(argument, 0, device="cpu") if operand.kind == "int" else argument
    return tensor


class Replay(torch.nn.Module):
    """Takes the tensors of `plan.passed`, and gives the values of `computed`."""

    def __init__(
        self, module: fx.GraphModule, operands: Sequence[Operand], plan: Plan, computed: Sequence[Computed]
    ) -> None:
        super().__init__()
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None

        def run(tensors: Sequence[torch.Tensor]) -> tuple[Any, ...]:
            given: dict[int, Any] = {each.index: getattr(self, weight_name(each)) for each in plan.packed}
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
                _Interpreter(module, garbage_collect_values=False).run(initial_env=values)
            return tuple(_result(each, values) for each in computed)

        self._run = run

    def forward(self, *tensors: torch.Tensor) -> tuple[Any, ...]:
        return self._run(tensors)

    @contextlib.contextmanager
    def holding(self, packed: Sequence[Operand], arguments: Sequence[Any]) -> Iterator[None]:
        """One graph serves every instance of a module's class, so it keeps no instance's weights."""
        self._buffers.update({weight_name(each): arguments[each.index].detach() for each in packed})
        try:
            yield
        finally:
            self._buffers.clear()


def weight_name(operand: Operand) -> str:
    return operand.node.name


def _result(computed: Computed, values: Mapping[fx.Node, Any]) -> Any:
    value: Any = fx.map_arg(computed.value, values.__getitem__)
    if computed.order is None:
        return value
    with attributed_to(_origin(computed.value)):
        # A copy, or two outputs that are equal could be taken for one.
        in_order = list(computed.order) == sorted(computed.order)
        return (value if in_order else value.permute(computed.order)).clone()


class _Interpreter(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, garbage_collect_values: bool) -> None:
        super().__init__(module, garbage_collect_values)
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "output" or node.target in SWITCHES:
            return None
        _check_layout_is_not_read(node)
        with attributed_to(_origin(node)):
            # Not through the base class, which would put Dynamo's record in the origin's place.
            value = getattr(self, node.op)(node.target, *self.fetch_args_kwargs_from_env(node))
            # `contiguous` or `reshape` may copy the caller's tensor, yet only view the one that is traced.
            is_copy = node.op != "get_attr" and is_written(node) and base_of(node) is node
            return value.clone() if is_copy else value


def _origin(node: fx.Node) -> Origin:
    origin = recorded_origin(node)
    return dataclasses.replace(origin, module=_VARIABLE.sub("", origin.module))


def _check_layout_is_not_read(node: fx.Node) -> None:
    name = getattr(node.target, "__name__", str(node.target))
    if node.users and name.startswith(_LAYOUT_READERS) and node.all_input_nodes:
        base = base_of(node.all_input_nodes[0])
        if base.op == "placeholder" and not torch._prims_common.is_contiguous_or_false(value_of(base)):
            raise TorchKilnError(
                f"{_origin(node)} reads the layout of an input that is not contiguous.",
                code="unsupported_operation",
                stage="import",
                hint="Call .contiguous() on the input first.",
            )

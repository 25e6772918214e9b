"""The callable that replaces one of Dynamo's graphs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from torchkiln._dynamo.modes import Gradients, gradients_refused
from torchkiln._dynamo.operands import Operand, read_operands
from torchkiln._dynamo.outputs import Outputs
from torchkiln._dynamo.replay import Replay, ReplayPlan
from torchkiln._dynamo.variant import Variant
from torchkiln._errors import TorchKilnError
from torchkiln._schemas.options import BackendOptions, parse_into
from torchkiln._torch.dynamo import compile_lock
from torchkiln._torch.graphs import EXPORT_LOCK
from torchkiln.frontend.program.binding import check_plain_tensor

_KEPT_VARIANTS = 32
_CHANGES_IN_A_ROW = 3


class CompiledGraph:
    """Compiles on the first call, and again for a size or a number that the code so far cannot serve."""

    def __init__(self, module: fx.GraphModule, examples: Sequence[Any], options: Mapping[str, Any]) -> None:
        self._module, self._options = module, dict(options)
        self._operands = read_operands(module.graph, examples)
        self._outputs = Outputs(module.graph, examples)
        self._gradients = Gradients.of(module.graph)
        self._numbers = [each for each in self._operands if each.kind in ("int", "float")]
        self._variants: list[Variant] = []
        self._unpacked: set[Operand] = set()
        self._changes: Counter[Operand] = Counter()
        self._numbers_may_vary = True

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        if self._gradients.needed:
            raise gradients_refused()
        found = self._find(arguments)
        if found is None:
            # Export patches `nn.Module` while it traces, which Dynamo must not see from another thread.
            with EXPORT_LOCK, compile_lock:
                found = self._find(arguments) or self._compile(arguments)
        variant, tensors = found
        model, changed = variant.bound(arguments)
        if changed or self._changes:
            self._count(changed)
        outputs = self._outputs.rebuild(model(*tensors), arguments)
        if self._gradients.enabled_after is not None:
            torch.set_grad_enabled(self._gradients.enabled_after)
        return outputs

    def _find(self, arguments: Sequence[Any]) -> tuple[Variant, list[torch.Tensor]] | None:
        for variant in self._variants:
            if all(_fits(each, arguments[each.index], variant.plan) for each in self._numbers):
                tensors = variant.plan.tensors(arguments)
                if variant.accepts(tensors):
                    return variant, tensors
        return None

    def _compile(self, arguments: Sequence[Any]) -> tuple[Variant, list[torch.Tensor]]:
        options = parse_into(BackendOptions, self._options)
        for each in self._operands:
            if each.kind == "tensor":
                check_plain_tensor(each.node.name, arguments[each.index])
        while True:
            plan = self._plan(arguments, options.pack_weights)
            replay = Replay(self._module, self._operands, plan, self._outputs.computed)
            try:
                variant = Variant(replay, arguments, options)
            except TorchKilnError:
                if len(plan.constants) == len(self._numbers):
                    raise
                self._numbers_may_vary = False
                continue
            if not variant.written_weights:
                self._variants = [variant, *self._variants][:_KEPT_VARIANTS]
                return variant, variant.plan.tensors(arguments)
            self._unpacked.update(variant.written_weights)

    def _plan(self, arguments: Sequence[Any], pack_weights: bool) -> ReplayPlan:
        constants = {
            each.index: _number(arguments[each.index])
            for each in self._numbers
            if not self._varies(each, arguments[each.index])
        }
        packed = [each for each in self._operands if each.is_weight and each not in self._unpacked]
        apart = {each.index for each in packed if pack_weights} | constants.keys()
        passed = [each for each in self._operands if each.kind != "size" and each.index not in apart]
        return ReplayPlan(tuple(packed if pack_weights else ()), tuple(passed), constants)

    def _varies(self, operand: Operand, argument: Any) -> bool:
        """A setting is built into the code until it is seen to change."""
        plans = [variant.plan for variant in self._variants]
        has_changed = any(operand in plan.passed or not _fits(operand, argument, plan) for plan in plans)
        return (
            self._numbers_may_vary
            and _can_be_passed(operand, argument)
            and (has_changed or not operand.is_setting)
        )

    def _count(self, changed: Sequence[Operand]) -> None:
        """A buffer that changes on every call is state, and packing all the weights for it is a waste."""
        is_update = any(each.is_parameter for each in changed)
        self._changes = Counter({} if is_update else {each: self._changes[each] + 1 for each in changed})
        if volatile := [each for each, count in self._changes.items() if count >= _CHANGES_IN_A_ROW]:
            with EXPORT_LOCK:
                self._unpacked.update(volatile)
                self._variants = []


def _number(argument: Any) -> int | float:
    number: int | float = argument.item() if isinstance(argument, torch.Tensor) else argument
    return number


def _can_be_passed(operand: Operand, argument: Any) -> bool:
    """Capture takes a dynamic size to be at least 2."""
    return operand.kind == "float" or 2 <= argument < 2**62


def _fits(operand: Operand, argument: Any, plan: ReplayPlan) -> bool:
    if operand.index not in plan.constants:
        return _can_be_passed(operand, argument)
    # By text, so that NaN equals itself and -0.0 differs from 0.0.
    return repr(_number(argument)) == repr(plan.constants[operand.index])

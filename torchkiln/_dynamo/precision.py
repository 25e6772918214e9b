"""Builds one of Dynamo's graphs at the precision that `torch.compile`'s options ask for."""

from collections.abc import Sequence

from torchkiln._bound import BoundModel
from torchkiln._build import Build, BuildSource
from torchkiln._dynamo.operands import Operand
from torchkiln._errors import Code, TorchKilnError
from torchkiln._parity.check import ParityChecker
from torchkiln._planning.planned_build import planned_build
from torchkiln._schemas.options import BackendOptions, RunOptions
from torchkiln._schemas.precision import PrecisionPlan
from torchkiln.frontend.program.structure import Call


def build_graph(source: BuildSource, call: Call, given: BackendOptions, weights: Sequence[Operand]) -> Build:
    """There is no dataset, so `max_error` is checked on the call that compiles the graph."""
    plan = given.plan and _renamed(given.plan, weights)
    built, _ = planned_build(source, call, RunOptions(precision=given.precision, plan=plan), None)
    if given.max_error is not None and built.precision != "exact":
        parity = ParityChecker(source.model, BoundModel(built, 1), None, given.max_error).check(call)
        if parity.verdict == "fail":
            raise TorchKilnError(
                f"The graph is not within max_error at {built.precision}. {parity.reason}",
                code=Code.PARITY_FAILED,
                hint='torchkiln.compile with precision="auto" makes a plan that is, which you can give here.',
            )
    return built


def _renamed(plan: PrecisionPlan, weights: Sequence[Operand]) -> PrecisionPlan:
    """A plan names a layer by its weight's path in the model, and Dynamo by the code that reads it."""
    names = {each.path: each.node.name for each in weights}
    layers = []
    for layer in plan.layers:
        path, mark, use = layer.name.partition("#")
        layers.append(layer.model_copy(update={"name": names.get(path, path) + mark + use}))
    return plan.model_copy(update={"layers": layers})

"""Capture a model and take it as far as MLIR, noting each operation's route and every refusal."""

import collections
import operator
from pathlib import Path

import torch
from torch import fx

from torchkiln._build import OnStage
from torchkiln._check.report import Check, Operation, Route, RouteCounts
from torchkiln._errors import Code, TorchKilnError
from torchkiln._run import RunRequest, open_job
from torchkiln._schemas.options import Limits, RunOptions
from torchkiln._system.memory import gc_paused
from torchkiln._torch import pytree
from torchkiln.frontend.capture.capture import capture
from torchkiln.frontend.lowering.decompose.program import decompose
from torchkiln.frontend.lowering.emit.module import EmittedModule, emit_module
from torchkiln.frontend.lowering.steps.dtypes import DTYPES
from torchkiln.frontend.program.control import every_node
from torchkiln.frontend.program.program import origin_of

_NO_RULE = "there is no rule for it, and PyTorch does not decompose it"


def check_files(
    model: Path,
    inputs: Path | None,
    options: RunOptions,
    *,
    model_name: str = "",
    limits: Limits | None = None,
    on_stage: OnStage = lambda stage: None,
) -> Check:
    job = open_job(model, inputs, options, limits or Limits(), model_name, on_stage)
    return check_job(job, limits, on_stage)


def check_job(job: RunRequest, limits: Limits | None = None, on_stage: OnStage = lambda stage: None) -> Check:
    """Check a loaded model. As a run would, it fixes dynamic sizes if only that lets it compile."""
    limits = limits or Limits()
    check, is_dynamic = _check(job, limits, on_stage, static=False)
    if check.supported or not is_dynamic:
        return check
    fixed, _ = _check(job, limits, on_stage, static=True)
    if not fixed.supported:
        return check
    first = check.unsupported[0]
    note = f"The dynamic sizes would be fixed at those of these inputs, for {first.op}: {first.reason}."
    return fixed.model_copy(update={"notes": [*fixed.notes, note]})


@gc_paused()
def _check(job: RunRequest, limits: Limits, on_stage: OnStage, static: bool) -> tuple[Check, bool]:
    """One check, and whether any input has a dynamic size."""
    on_stage("capture")
    try:
        program = capture(job.model, job.call.args, job.call.kwargs, job.dynamic_shapes, static=static)
    except TorchKilnError as error:
        if error.code not in (Code.UNSUPPORTED_OPERATION, Code.UNSUPPORTED_MODEL):
            raise
        whole = Operation(
            node="", op="capture", module="", source="", route="unsupported", reason=error.message
        )
        return _report(
            job, [whole], ("Nothing else was checked, because the model could not be captured.",)
        ), False
    nodes = list(every_node(program.graph))
    limits.check_graph(sum(node.op == "call_function" for node in nodes))
    on_stage("import")
    emitted = emit_module(decompose(program))
    operations = [
        _operation(node, emitted)
        for node in nodes
        if node in emitted.refusals or (node.op == "call_function" and node.target is not operator.getitem)
    ]
    is_dynamic = any(isinstance(size, str) for spec in program.signature.inputs for size in spec.shape)
    return _report(job, operations, program.notes), is_dynamic


def _operation(node: fx.Node, emitted: EmittedModule) -> Operation:
    reason = (emitted.refusals[node] or _NO_RULE) if node in emitted.refusals else _unsupported_operand(node)
    route: Route = "unsupported" if reason else emitted.routes.get(node.name, "none")  # type: ignore[assignment]
    origin = origin_of(node)
    return Operation(
        node=node.name, op=origin.op, module=origin.module, source=origin.source, route=route, reason=reason
    )


def _unsupported_operand(node: fx.Node) -> str:
    """The reason to refuse an operation whose operand has an unsupported dtype, or nothing."""
    values = pytree.tree_leaves([operand.meta.get("val") for operand in node.all_input_nodes])
    foreign = [
        value.dtype for value in values if isinstance(value, torch.Tensor) and value.dtype not in DTYPES
    ]
    return f"{foreign[0]} is not supported" if foreign else ""


def _report(job: RunRequest, operations: list[Operation], notes: tuple[str, ...]) -> Check:
    counts = collections.Counter(operation.route for operation in operations)
    return Check(
        model=job.info,
        supported=not counts["unsupported"],
        lowering=RouteCounts(tosa=counts["tosa"], direct=counts["direct"], unsupported=counts["unsupported"]),
        unsupported=[operation for operation in operations if operation.route == "unsupported"],
        operations=operations,
        notes=list(dict.fromkeys((*job.model.notes, *job.notes, *notes))),
    )

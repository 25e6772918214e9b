"""Applies one pass, or a transform schedule, to a module."""

import re

from torch_mlir import ir
from torch_mlir.dialects import bufferization
from torch_mlir.dialects.transform import interpreter
from torch_mlir.passmanager import PassManager

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend import mlir
from torchkiln.backend.workbench.catalogue import DECOMPOSE, INTERPRETER, STABLEHLO_TO_SCF
from torchkiln.backend.workbench.context import first_diagnostic
from torchkiln.backend.workbench.passes.parsing import Pass, pipeline_text
from torchkiln.backend.workbench.passes.stablehlo_to_scf import stablehlo_to_scf

_MAIN = "__transform_main"
_DECOMPOSITION = """
transform.named_sequence @__transform_main(%root: !transform.any_op {transform.readonly}) {
  %found = transform.structured.match ops{["linalg.softmax"]} in %root
    : (!transform.any_op) -> !transform.any_op
  transform.foreach %found : !transform.any_op {
  ^bb0(%one: !transform.any_op):
    %parts = transform.structured.decompose_interface %one : (!transform.any_op) -> !transform.any_op
  }
  transform.yield
}
"""


def is_schedule(text: str) -> bool:
    return bool(re.search(r"\btransform\.(named_)?sequence\b", text))


def apply_pass(each: Pass, module: ir.Module, schedule: str | None = None) -> None:
    try:
        if each.name == DECOMPOSE:
            _softmax_on_tensors(module)
            _interpret(_DECOMPOSITION, _MAIN, module)
        elif each.name == STABLEHLO_TO_SCF:
            stablehlo_to_scf(module)
        elif each.name == INTERPRETER and schedule:
            settings = dict(setting.partition("=")[::2] for setting in each.options.split())
            _interpret(schedule, settings.get("entry-point", _MAIN), module)
        else:
            PassManager.parse(pipeline_text([each]), module.context).run(module.operation)
    except ir.MLIRError as error:
        raise lowering_failed(f"The step {each.name} failed: {first_diagnostic(error)}") from None
    except ValueError as error:
        raise lowering_failed(f"The step {each.name} failed: {' '.join(str(error).split())[:800]}") from None


def _softmax_on_tensors(module: ir.Module) -> None:
    """Rewrites a softmax on memrefs as one on tensors: upstream's decomposition takes no other."""
    for op in list(mlir.descendants(module.operation)):
        if op.operation.name == "linalg.softmax" and not len(op.results):
            source, target = op.operands
            with module.context, op.location, ir.InsertionPoint(op):
                kind = ir.RankedTensorType.get(source.type.shape, source.type.element_type)
                values = bufferization.to_tensor(kind, source, restrict=True)
                result = ir.Operation.create(
                    op.operation.name, [kind], [values] * 2, {"dimension": op.dimension}
                )
                bufferization.materialize_in_destination(None, result.result, target, writable=True)
            op.erase()


def _interpret(schedule: str, entry: str, module: ir.Module) -> None:
    schedule = schedule.removeprefix("\ufeff")
    if "transform.with_named_sequence" not in schedule:
        schedule = f"module attributes {{transform.with_named_sequence}} {{ {schedule}\n}}"
    try:
        script = ir.Module.parse(schedule, module.context)
    except ir.MLIRError as error:
        raise lowering_failed(f"The schedule does not parse at {first_diagnostic(error)}") from None
    sequences = [op for op in script.body.operations if op.operation.name.endswith("sequence")]
    named = [
        op for op in sequences if "sym_name" in op.attributes and op.attributes["sym_name"].value == entry
    ]
    if not named and len(sequences) != 1:
        raise lowering_failed(f"The schedule has no transform.named_sequence @{entry}")
    interpreter.apply_named_sequence(module, (named or sequences)[0], script)
    module.operation.verify()


def lowering_failed(message: str) -> TorchKilnError:
    return TorchKilnError(f"{message.rstrip('.')}.", code=Code.LOWERING_FAILED)

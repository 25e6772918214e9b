"""Fits a plan to a program's layers."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchkiln._errors import Code, TorchKilnError
from torchkiln._precision.layers import WeightedLayer, find_layers
from torchkiln._precision.narrowing import LayerChoice
from torchkiln._precision.rewrite import with_narrow_layers
from torchkiln._schemas.precision import InputPlan, LayerPlan, LayerReport, Precision, PrecisionPlan
from torchkiln.frontend.program.program import Program, origin_of


@dataclass(frozen=True)
class AppliedPlan:
    """`plan` lists every layer of `program`, at the precision that it has there."""

    program: Program
    plan: PrecisionPlan
    layers: tuple[LayerReport, ...]


def apply_plan(program: Program, plan: PrecisionPlan) -> AppliedPlan:
    """Another version of a model may have other layers. One that the plan lacks is not calibrated."""
    listed = {each.name: each for each in plan.layers}
    choices, reports = [], []
    for layer in find_layers(program):
        entry = listed.get(layer.name)
        asked = entry.precision if entry else "exact" if plan.precision == "auto" else plan.precision
        precision, reason = layer.nearest(asked)
        calibrated = plan.inputs[entry.input] if entry and entry.input is not None else None
        choice = LayerChoice(layer, precision, calibrated if _takes(layer, calibrated) else None)
        choices.append(choice)
        reports.append(_report(choice, reason))
    fitted = plan_of(plan.precision, choices)
    return AppliedPlan(
        program if fitted.is_exact else with_narrow_layers(program, choices), fitted, (*reports,)
    )


def plan_of(precision: Precision, choices: Sequence[LayerChoice]) -> PrecisionPlan:
    inputs: list[InputPlan] = []
    layers = []
    for choice in choices:
        calibrated = None if choice.precision in ("exact", "bfloat16") else choice.input
        if calibrated and calibrated not in inputs:
            inputs.append(calibrated)
        place = inputs.index(calibrated) if calibrated else None
        layer = choice.layer
        layers.append(LayerPlan(name=layer.name, shape=layer.shape, precision=choice.precision, input=place))
    return PrecisionPlan(precision=precision, layers=layers, inputs=inputs)


def check_plan_fits(program: Program, plan: PrecisionPlan) -> None:
    """A plan that lists layers must list exactly the model's."""
    if not plan.layers:
        return
    layers = {layer.name: layer for layer in find_layers(program)}
    for entry in plan.layers:
        layer = layers.pop(entry.name, None)
        if layer is None:
            raise _misfit(f"It has a layer {entry.name!r}, which the model lacks.")
        if entry.shape != layer.shape:
            raise _misfit(f"Its layer {entry.name!r} has the shape {entry.shape}, not {layer.shape}.")
        if entry.input is not None and not _takes(layer, plan.inputs[entry.input]):
            raise _misfit(f"Its input {entry.input} was not calibrated for the layer {entry.name!r}.")
    if layers:
        raise _misfit(f"It lacks the model's layer {next(iter(layers))!r}.")


def _takes(layer: WeightedLayer, calibrated: InputPlan | None) -> bool:
    if calibrated is None or not layer.can_be_calibrated or len(calibrated.mean) != layer.channels:
        return False
    return layer.kind == "linear" or not calibrated.centred  # A convolution's padding would not be.


def _report(choice: LayerChoice, reason: str) -> LayerReport:
    origin = origin_of(choice.layer.node)
    return LayerReport(
        name=choice.layer.name,
        op=origin.op,
        module=origin.module,
        precision=choice.precision,
        scales=None if choice.precision != "int8" else "dataset" if choice.is_static else "call",
        reason=reason,
    )


def _misfit(finding: str) -> TorchKilnError:
    return TorchKilnError(
        f"The precision plan does not fit this model. {finding}",
        code=Code.BAD_PLAN,
        hint="Make a plan for this model, by giving precision and a dataset in place of the plan.",
    )

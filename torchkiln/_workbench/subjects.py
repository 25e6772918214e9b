"""Loads what is to be lowered, from MLIR or a model, with the tensors to call it on."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch_mlir import ir

from torchkiln._errors import Code, TorchKilnError
from torchkiln._inputs.binding import bind, choose_call
from torchkiln._inputs.files import read_inputs
from torchkiln._inputs.generated import from_specs
from torchkiln._precision.plans import apply_plan, check_plan_fits
from torchkiln._run import open_model
from torchkiln._schemas.options import Limits, RunOptions
from torchkiln._schemas.precision import PrecisionPlan
from torchkiln._workbench.options import LoweringOptions
from torchkiln._workbench.report import SourceLine
from torchkiln.backend import mlir
from torchkiln.backend.workbench.context import new_context
from torchkiln.backend.workbench.native.interface import EntryInterface, mark_weights, read_interface
from torchkiln.backend.workbench.resuming import embedded_interface, embedded_names
from torchkiln.backend.workbench.source.reading import MlirSource, line_node, read_source
from torchkiln.frontend.capture.capture import capture
from torchkiln.frontend.loading.model import Argument, Model
from torchkiln.frontend.lowering.pipeline import lower
from torchkiln.frontend.program.program import Program, origin_of
from torchkiln.frontend.program.structure import Call

_LINE_CHARS = 120
_TRIAL_SIZE = 4
_MOST_TRIAL_ELEMENTS = 2**24


@dataclass(frozen=True)
class CallValues:
    """The tensors of one call, and the `dtypes` of its outputs."""

    weights: list[torch.Tensor]
    inputs: list[torch.Tensor]
    dtypes: list[torch.dtype]


@dataclass(frozen=True)
class LoadedSource:
    """A source ready to lower. A model's was imported from `torch_dialect`, in `import_s` seconds."""

    source: MlirSource
    interface: EntryInterface | None
    values: CallValues | None
    lines: list[SourceLine]
    torch_dialect: ir.Module | None = None
    import_s: float = 0.0


@dataclass(frozen=True)
class SourceFiles:
    """The files of a lowering. `model` holds the weights if `source` is that model's IR."""

    source: Path
    inputs: Path | None = None
    model: Path | None = None


def is_model(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) in (b"PK", b"\x80\x02")


def load_source(
    files: SourceFiles, options: LoweringOptions, limits: Limits, notes: list[str]
) -> LoadedSource:
    if is_model(files.source):
        return _from_model(files, options, limits, notes)
    if not files.model and (options.plan or options.precision != "exact"):
        raise TorchKilnError(
            "A precision or a plan applies to a model, but the source is MLIR.",
            code=Code.INVALID_OPTIONS,
            hint="Leave it out: MLIR states its own types.",
        )
    source = read_source(files.source.read_bytes(), notes, options.entry)
    source = replace(source, names=embedded_names(source.module) or source.names)
    entry = source.function
    limits.check_graph(len(entry.regions[0].blocks[0].operations))
    values = _captured(files.model, files.inputs, options, limits, notes)[1] if files.model else None
    if values:
        mark_weights(entry, len(values.weights), len(values.inputs))
    wanted = bool(values or files.inputs or options.input_specs is not None)
    try:
        interface = embedded_interface(source.module) or read_interface(entry)
    except TorchKilnError as error:
        if wanted:
            raise
        notes.append(error.message)
        return LoadedSource(source, None, None, _mlir_lines(source))
    if values:
        values = replace(values, dtypes=_output_dtypes(interface, values.dtypes))
    elif wanted or not interface.arguments:
        values = _bind_inputs(source, interface, files.inputs, options, limits, notes)
    if values and source.has_elided_constants:
        raise TorchKilnError(
            "The source has elided constants, so it cannot be run.",
            code=Code.ELIDED_CONSTANTS,
            hint="Stop with the option `to`, and edit the resumable text, in which constants are whole.",
        )
    return LoadedSource(source, interface, values, _mlir_lines(source))


def _from_model(
    files: SourceFiles, options: LoweringOptions, limits: Limits, notes: list[str]
) -> LoadedSource:
    program, values = _captured(files.source, files.inputs, options, limits, notes)
    started = time.perf_counter()
    lowered = lower(program)
    source = MlirSource(mlir.parse(lowered.mlir, new_context()), mlir.ENTRY)
    seconds = time.perf_counter() - started
    interface = read_interface(source.function)
    torch_dialect = mlir.parse(lowered.ir("torch"), new_context())
    return LoadedSource(source, interface, values, _model_lines(program), torch_dialect, seconds)


def _captured(
    path: Path, inputs: Path | None, options: LoweringOptions, limits: Limits, notes: list[str]
) -> tuple[Program, CallValues]:
    model, _ = open_model(path, limits)
    call, remarks = choose_call(
        model, inputs, RunOptions(input_specs=options.input_specs, seed=options.seed), limits
    )
    program = capture(model, call.args, call.kwargs, options.dynamic_shapes)
    limits.check_graph(sum(node.op == "call_function" for node in program.graph.nodes))
    notes += [*model.notes, *remarks, *program.notes]
    if options.plan or options.precision != "exact":
        program = _at_precision(program, options.plan or PrecisionPlan(precision=options.precision), notes)
    tensors = [*program.signature.flatten(call.args, call.kwargs), *(each.read() for each in program.state)]
    dtypes = [node.meta["val"].dtype for node in program.results]
    return program, CallValues([weight.read() for weight in program.weights], tensors, dtypes)


def _at_precision(program: Program, plan: PrecisionPlan, notes: list[str]) -> Program:
    check_plan_fits(program, plan)
    applied = apply_plan(program, plan)
    lowered = sum(layer.precision != "exact" for layer in applied.layers)
    notes.append(
        f"The precision is {plan.precision}: {lowered} of {len(applied.layers)} layers were lowered."
    )
    return applied.program


def _output_dtypes(interface: EntryInterface, models: list[torch.dtype]) -> list[torch.dtype]:
    """The outputs' dtypes. MLIR's i8 has no sign, so the model's dtypes say which are uint8."""
    own = [getattr(torch, each.dtype) for each in interface.outputs]
    unsigned = {index for index, dtype in enumerate(models) if dtype == torch.uint8}
    return [torch.uint8 if n in unsigned and dtype == torch.int8 else dtype for n, dtype in enumerate(own)]


def _bind_inputs(
    source: MlirSource,
    interface: EntryInterface,
    path: Path | None,
    options: LoweringOptions,
    limits: Limits,
    notes: list[str],
) -> CallValues:
    """Binds inputs as a run does. A static memref that is written to may be left out, and is zeros."""
    types = interface.arguments
    names = source.names if len(source.names) == len(types) else [f"arg{n}" for n in range(len(types))]
    arguments = tuple(
        Argument(
            name, "tensor", getattr(torch, each.dtype), each.shape, not each.written or None in each.shape
        )
        for name, each in zip(names, types, strict=True)
    )
    function = Model("fx", torch.nn.Module(), torch.nn.Module(), arguments, lambda named: Call(kwargs=named))
    supplied = (
        read_inputs(path, limits)
        if path
        else from_specs(function, options.input_specs or [], options.seed, limits)
    )
    try:
        call, remarks = bind(function, supplied)
    except TorchKilnError as error:
        if any(each.weight for each in types):
            error.hint = "The first arguments are a model's weights: give the option `resume`, or --weights."
        elif error.code == Code.WRONG_SHAPE:
            error.hint = (
                "A size that may vary is written `?` in MLIR. In JSON the outer list holds the inputs."
            )
        error.message = error.message.replace("The model", f"@{source.entry}")
        raise
    notes += remarks
    tensors = []
    for argument in arguments:
        given = call.kwargs.get(argument.name)
        if given is None:
            shape = [size or 0 for size in argument.shape or ()]
            limits.check_tensor(argument.name, torch.empty(shape, dtype=argument.dtype, device="meta").nbytes)
            given = torch.zeros(shape, dtype=argument.dtype)
        tensors.append(given)
    return _split(interface, tensors)


def random_values(loaded: LoadedSource) -> CallValues | None:
    """Random inputs to try a pipeline on when none came. Integers are small, and none is zero."""
    if loaded.interface is None or loaded.source.has_elided_constants:
        return None
    types = loaded.interface.arguments
    shapes = [[_TRIAL_SIZE if size is None else size for size in each.shape] for each in types]
    if sum(map(math.prod, shapes)) > _MOST_TRIAL_ELEMENTS:
        return None
    random = torch.Generator().manual_seed(0)
    tensors = [
        (torch.rand(shape, generator=random) * 2 + 1).to(getattr(torch, each.dtype))
        for each, shape in zip(types, shapes, strict=True)
    ]
    return _split(loaded.interface, tensors)


def _split(interface: EntryInterface, tensors: list[torch.Tensor]) -> CallValues:
    weights = sum(each.weight for each in interface.arguments)
    return CallValues(tensors[:weights], tensors[weights:], _output_dtypes(interface, []))


def _mlir_lines(source: MlirSource) -> list[SourceLine]:
    named = {
        node for op in mlir.descendants(source.module.operation) for node in mlir.node_names(op.location)
    }
    return [
        SourceLine(location=str(number), text=text.strip()[:_LINE_CHARS], nodes=[line_node(number)])
        for number, text in enumerate(source.text.split("\n"), 1)
        if line_node(number) in named
    ]


def _model_lines(program: Program) -> list[SourceLine]:
    nodes: dict[tuple[str, int, str], list[str]] = {}
    for node in program.graph.nodes:
        if node.op == "call_function" and (origin := origin_of(node)).line:
            nodes.setdefault((Path(origin.file).name, origin.line, origin.text), []).append(node.name)
    return [
        SourceLine(location=f"{file}:{line}", text=text.strip()[:_LINE_CHARS], nodes=names)
        for (file, line, text), names in sorted(nodes.items())
    ]

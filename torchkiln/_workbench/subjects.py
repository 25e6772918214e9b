"""What is to be lowered, from MLIR or from a model, with the values to call it on."""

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
from torchkiln._run import open_model
from torchkiln._schemas.options import Limits, RunOptions
from torchkiln._workbench.options import LoweringOptions
from torchkiln._workbench.report import SourceLine
from torchkiln.backend import mlir
from torchkiln.backend.workbench.context import new_context
from torchkiln.backend.workbench.interface import Interface, mark_weights, read_interface
from torchkiln.backend.workbench.source import Source, line_node, read_source
from torchkiln.backend.workbench.stages import carried_interface
from torchkiln.frontend.capture.capture import capture
from torchkiln.frontend.loading.model import Argument, Model
from torchkiln.frontend.lowering import lower
from torchkiln.frontend.program.program import Program, origin_of
from torchkiln.frontend.program.structure import Call

_LINE_CHARS = 120
_TRIAL_SIZE = 4
_MOST_TRIAL_ELEMENTS = 2**24


@dataclass(frozen=True)
class Values:
    """`dtypes` are the outputs'."""

    weights: list[torch.Tensor]
    inputs: list[torch.Tensor]
    dtypes: list[torch.dtype]


@dataclass(frozen=True)
class Subject:
    """A model also has `torch_dialect`, which its import, taking `import_s`, turned into `source`."""

    source: Source
    interface: Interface | None
    values: Values | None
    lines: list[SourceLine]
    torch_dialect: ir.Module | None = None
    import_s: float = 0.0


@dataclass(frozen=True)
class SourceFiles:
    """`model` holds the weights for a `source` that is that model's IR, perhaps edited."""

    source: Path
    inputs: Path | None = None
    model: Path | None = None


def is_model(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) in (b"PK", b"\x80\x02")


def open_subject(files: SourceFiles, options: LoweringOptions, limits: Limits, notes: list[str]) -> Subject:
    if is_model(files.source):
        return _from_model(files, options, limits, notes)
    source = read_source(files.source.read_bytes(), notes, options.entry)
    limits.check_graph(len(mlir.functions(source.module)[source.entry].regions[0].blocks[0].operations))
    entry = mlir.functions(source.module)[source.entry]
    values = _captured(files.model, files.inputs, options, limits, notes)[1] if files.model else None
    if values:
        mark_weights(entry, len(values.weights), len(values.inputs))
    wanted = bool(values or files.inputs or options.input_specs is not None)
    try:
        interface = carried_interface(source.module) or read_interface(entry)
    except TorchKilnError as error:
        if wanted:
            raise
        notes.append(error.message)
        return Subject(source, None, None, _mlir_lines(source))
    if values:
        values = replace(values, dtypes=_output_dtypes(interface, values.dtypes))
    elif wanted or not interface.arguments:
        values = _bound(source, interface, files.inputs, options, limits, notes)
    if values and source.has_elided_constants:
        raise TorchKilnError(
            "The source has elided constants, so it cannot be run.",
            code=Code.ELIDED_CONSTANTS,
            hint="Stop with the option `to`, and edit the resumable text, in which constants are whole.",
        )
    return Subject(source, interface, values, _mlir_lines(source))


def _from_model(files: SourceFiles, options: LoweringOptions, limits: Limits, notes: list[str]) -> Subject:
    program, values = _captured(files.source, files.inputs, options, limits, notes)
    started = time.perf_counter()
    lowered = lower(program)
    source = Source(mlir.parse(lowered.mlir, new_context()), mlir.ENTRY)
    seconds = time.perf_counter() - started
    interface = read_interface(mlir.entry_function(source.module))
    torch_dialect = mlir.parse(lowered.ir("torch"), new_context())
    return Subject(source, interface, values, _model_lines(program), torch_dialect, seconds)


def _captured(
    path: Path, inputs: Path | None, options: LoweringOptions, limits: Limits, notes: list[str]
) -> tuple[Program, Values]:
    model, _ = open_model(path, limits)
    call, remarks = choose_call(
        model, inputs, RunOptions(input_specs=options.input_specs, seed=options.seed), limits
    )
    program = capture(model, call.args, call.kwargs, options.dynamic_shapes)
    limits.check_graph(sum(node.op == "call_function" for node in program.graph.nodes))
    notes += [*model.notes, *remarks, *program.notes]
    tensors = [*program.signature.flatten(call.args, call.kwargs), *(each.read() for each in program.state)]
    dtypes = [node.meta["val"].dtype for node in program.results]
    return program, Values([weight.read() for weight in program.weights], tensors, dtypes)


def _output_dtypes(interface: Interface, models: list[torch.dtype]) -> list[torch.dtype]:
    """MLIR's i8 has no sign, so the model says where it is uint8."""
    own = [getattr(torch, slot.dtype) for slot in interface.outputs]
    unsigned = {index for index, dtype in enumerate(models) if dtype == torch.uint8}
    return [torch.uint8 if n in unsigned and dtype == torch.int8 else dtype for n, dtype in enumerate(own)]


def _bound(
    source: Source,
    interface: Interface,
    path: Path | None,
    options: LoweringOptions,
    limits: Limits,
    notes: list[str],
) -> Values:
    """By the rules of a run. A static memref that is written to may be left out, and starts as zeros."""
    slots = interface.arguments
    names = source.names if len(source.names) == len(slots) else [f"arg{n}" for n in range(len(slots))]
    arguments = tuple(
        Argument(
            name, "tensor", getattr(torch, slot.dtype), slot.shape, not slot.written or None in slot.shape
        )
        for name, slot in zip(names, slots, strict=True)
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
        if any(slot.weight for slot in slots):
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


def trial_values(subject: Subject) -> Values | None:
    """Made-up values, to try a pipeline on where none came. Integers are small, and no divisor is zero."""
    if subject.interface is None or subject.source.has_elided_constants:
        return None
    slots = subject.interface.arguments
    shapes = [[_TRIAL_SIZE if size is None else size for size in slot.shape] for slot in slots]
    if sum(map(math.prod, shapes)) > _MOST_TRIAL_ELEMENTS:
        return None
    random = torch.Generator().manual_seed(0)
    tensors = [
        (torch.rand(shape, generator=random) * 2 + 1).to(getattr(torch, slot.dtype))
        for slot, shape in zip(slots, shapes, strict=True)
    ]
    return _split(subject.interface, tensors)


def _split(interface: Interface, tensors: list[torch.Tensor]) -> Values:
    weights = sum(slot.weight for slot in interface.arguments)
    return Values(tensors[:weights], tensors[weights:], _output_dtypes(interface, []))


def _mlir_lines(source: Source) -> list[SourceLine]:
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

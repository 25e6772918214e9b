"""Puts a scheduled program together as one MLIR module, with the manifest that describes it."""

from collections.abc import Hashable, Sequence

from torch_mlir import ir

from torchkiln.backend import mlir
from torchkiln.backend.codegen.barriers import place_barriers
from torchkiln.backend.codegen.entry import EntryPhase, EntryWriter, KernelCall
from torchkiln.backend.codegen.fingerprint import fingerprint
from torchkiln.backend.codegen.kernel import write_kernel
from torchkiln.backend.codegen.memory import place_constants, plan_workspace
from torchkiln.backend.codegen.probes import probes
from torchkiln.backend.codegen.threads import BARRIER, CLAIM, write_launcher
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.program import Kernel, LoopProgram
from torchkiln.backend.runtime.frame import PREPARE, RUN, FrameLayout
from torchkiln.backend.runtime.manifest import EntrySignature, KernelInfo, Manifest
from torchkiln.backend.schedules.instructions import extensions_used


def write_module(
    program: LoopProgram,
    signature: EntrySignature,
    literals: Sequence[ir.Attribute],
    loops: ir.Module,
    messages: list[str],
) -> tuple[ir.Module, Manifest]:
    """Write the kernels and entry points of a program.

    `loops` holds the functions in plain loops, already in the LLVM dialect. They are moved out of it.
    """
    kept = _kept_buffers(program)
    constants, constant_bytes, cuts = place_constants(kept)
    written: dict[Hashable, tuple[str, list[int], list[int]]] = {}
    parts = [BARRIER, CLAIM]
    declarations: set[str] = set()

    def function(kernel: Kernel) -> KernelCall | None:
        if kernel.nests[0].call:
            return None
        own = fingerprint(kernel)
        if own.shape not in written:
            name, code = f"{_kind(kernel)}_{len(written)}", write_kernel(kernel, messages)
            parts.append(f"func.func private @{name}{code.text} loc({_location(kernel)})")
            declarations.update(code.declarations)
            written[own.shape] = (
                name,
                [own.buffers.index(b) for b in code.buffers],
                [own.sizes.index(s) for s in code.sizes],
            )
        name, buffers, sizes = written[own.shape]
        return KernelCall(name, tuple(own.buffers[n] for n in buffers), tuple(own.sizes[n] for n in sizes))

    def phase(kernels: list[Kernel]) -> EntryPhase:
        slots = place_barriers(kernels, program.target)
        return EntryPhase(slots, [function(kernel) for kernel in kernels], plan_workspace(slots))

    run, prepare = phase(program.kernels), phase(program.prepare_kernels)
    layout = FrameLayout.of(signature)
    parts.append(EntryWriter(program, layout, constants, cuts).plan(prepare, run, messages))
    for name, kernels in ((PREPARE, prepare), (RUN, run)):
        entry = EntryWriter(program, layout, constants, cuts)
        parts += [
            entry.team_body(name, kernels),
            write_launcher(name, any(slot.shared for slot in kernels.slots)),
        ]
        declarations.update(entry.declarations)

    module = _link([*sorted(declarations), *parts], literals, loops)
    return module, Manifest(
        "frame",
        program.target.level,
        signature,
        tuple(map(_describe, program.kernels, run.functions)),
        tuple(messages),
        constant_bytes=constant_bytes,
        constant_cuts=cuts,
        copied_weights=tuple((b.number, constants[b].offset) for b in kept if b.role is Role.WEIGHT),
        preparation_kernels=len(prepare.slots),
        in_place=tuple((each.number, each.updates.number) for each in program.results if each.updates),
        probes=probes(program, run.workspace),
        extensions=extensions_used(program.prepare + program.nests, program.target),
    )


def _kept_buffers(program: LoopProgram) -> list[Buffer]:
    """The constant buffers that calls read, in the order of use, which prefetching relies on."""
    read = dict.fromkeys(buffer for kernel in program.kernels for buffer in kernel.reads)
    kept = [buffer for buffer in read if buffer.is_constant and buffer.role is not Role.LITERAL]
    for buffer in kept:
        if buffer.role is Role.TEMPORARY:
            buffer.role = Role.CONSTANT
    return kept


def _kind(kernel: Kernel) -> str:
    kinds = [nest.kind or ("check" if nest.check else "loops") for nest in kernel.nests]
    if kernel.recurrence:
        return "recurrence"
    if len(kinds) == 1:
        return kinds[0]
    if "winograd" in kinds:
        return "winograd"
    return "chain" if any(nest.panel for nest in kernel.nests) else "rows"


def _location(kernel: Kernel) -> str:
    quoted = (
        '"' + "".join(c if c.isalnum() and c.isascii() else "_" for c in node) + '"' for node in kernel.nodes
    )
    return f"fused[{', '.join(quoted)}]"


def _describe(kernel: Kernel, function: KernelCall | None) -> KernelInfo:
    call = kernel.nests[0].call
    name = function.name if function else call.function if call else ""
    return KernelInfo(name, _kind(kernel), kernel.nodes, plain_loops=_kind(kernel) == "loops")


def _link(parts: list[str], literals: Sequence[ir.Attribute], loops: ir.Module) -> ir.Module:
    defined = mlir.functions(loops)
    # The parser verifies each call, so it is shown the signature of every function that will join it.
    signatures = [
        _declaration(name, function) for name, function in defined.items() if name.startswith("loops_")
    ]
    # Constants may be large, so their values are set after parsing, not printed.
    globals_ = [
        f"llvm.mlir.global private constant @literal_{number}(dense<false> : tensor<1xi1>)"
        f" : {_array_type(value.type)}"
        for number, value in enumerate(literals)
    ]
    module = mlir.parse("\n".join([*globals_, *signatures, *parts]), loops.context)
    for op, value in zip(module.body.operations, literals, strict=False):
        op.attributes["value"] = value
    present = mlir.functions(module)
    for op in list(loops.body.operations):
        name = op.attributes["sym_name"].value
        if name in present:
            present[name].erase()
        module.body.append(op)
    return module


def _declaration(name: str, function: ir.OpView) -> str:
    types = ", ".join(str(argument.type) for argument in function.regions[0].blocks[0].arguments)
    return f"llvm.func @{name}({types})"


def _array_type(tensor: ir.RankedTensorType) -> str:
    kind = str(tensor.element_type).replace("index", "i64")
    for size in reversed(tensor.shape):
        kind = f"!llvm.array<{size} x {kind}>"
    return kind

"""Updates a list of passes for the installed MLIR, with a note for each change."""

import re
from dataclasses import dataclass, replace

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from torchkiln.backend.workbench.catalogue import (
    ANY,
    FUNCTION,
    INTERPRETER,
    MODULE,
    available_passes,
    nearest,
)
from torchkiln.backend.workbench.passes.parsing import Pass

BUFFERIZE = Pass(
    "one-shot-bufferize",
    "bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map "
    "allow-return-allocs-from-loops",
)
_PARTIAL_BUFFERIZERS = re.compile(
    r"(linalg|func|tensor|arith|scf|std|vector|shape|finalizing|bufferization|tensor-constant|"
    r"linalg-comprehensive-module)-bufferize"
)
_SUCCESSORS = {
    "buffer-deallocation": ("buffer-deallocation-pipeline",),
    "convert-memref-to-llvm": ("finalize-memref-to-llvm",),
    "convert-scf-to-std": ("convert-scf-to-cf",),
    "convert-std-to-llvm": ("convert-arith-to-llvm", "convert-cf-to-llvm", "convert-func-to-llvm"),
    "std-expand": ("arith-expand", "memref-expand"),
    "linalg-init-tensor-to-alloc-tensor": ("empty-tensor-to-alloc-tensor",),
    "linalg-fusion-for-tensor-ops": ("linalg-fuse-elementwise-ops",),
    "linalg-named-op-conversion": ("simplify-depthwise-conv",),
    "memref-dataflow-opt": ("affine-scalrep",),
    "affine-vectorize": ("affine-super-vectorize",),
    "tosa-to-standard": ("tosa-to-arith", "tosa-to-tensor"),
    "hlo-legalize-to-linalg": ("stablehlo-legalize-to-linalg",),
    "test-transform-dialect-interpreter": (INTERPRETER,),
}
_NO_OPENMP = "it needs LLVM's OpenMP library, which is absent, so parallel loops run on one thread"
_DROPPED = {
    "convert-scf-to-openmp": _NO_OPENMP,
    "convert-openmp-to-llvm": _NO_OPENMP,
    "convert-linalg-to-llvm": "it was removed, and Linalg now reaches LLVM through loops",
    "test-transform-dialect-erase-schedule": "a schedule is kept apart from the program here",
    "mhlo-legalize-to-stablehlo": "mhlo is read as StableHLO",
    "hlo-legalize-to-stablehlo": "mhlo is read as StableHLO",
}


@dataclass(frozen=True)
class RepairedPasses:
    """Passes after repair. If there are `faults`, they hold guesses: suggest them, never run them."""

    passes: tuple[Pass, ...]
    faults: tuple[str, ...]


def repair(passes: list[Pass], context: ir.Context, notes: list[str]) -> RepairedPasses:
    faults: list[str] = []
    known = filter(None, (_known(each, faults) for each in _modernised(passes, notes)))
    repaired = tuple(_with_valid_options(nested(each, notes), context, faults) for each in known)
    return RepairedPasses(repaired, tuple(faults))


def nested(each: Pass, notes: list[str]) -> Pass:
    """The pass, nested in the operation that it runs on."""
    anchor = available_passes()[each.name].anchor
    written = tuple(FUNCTION if name in ("func", "builtin.func") else name for name in each.nesting or ())
    if anchor == ANY or (anchor == FUNCTION and written[-1:] == ("llvm.func",)):
        wanted = written
    else:
        wanted = () if anchor == MODULE else (anchor,)
    if each.nesting not in (None, wanted):
        home, came = (nesting[-1] if nesting else MODULE for nesting in (wanted, each.nesting))
        verb = "nested in" if wanted else "moved out to"
        notes.append(f"{each.name} was {verb} {home}(...): it runs on {home}, but was scheduled on {came}.")
    return replace(each, nesting=wanted)


def _modernised(passes: list[Pass], notes: list[str]) -> list[Pass]:
    partial = [each.name for each in passes if _PARTIAL_BUFFERIZERS.fullmatch(each.name)]
    if partial:
        notes.append(
            f"Removed from MLIR: {', '.join(dict.fromkeys(partial))}. {BUFFERIZE.name} does their work, "
            f"and runs in place of {partial[0]}."
        )
    result: list[Pass] = []
    for each in passes:
        if each.name in partial:
            result += [] if BUFFERIZE in result else [BUFFERIZE]
        elif each.name in _SUCCESSORS:
            notes.append(
                f"{each.name} was removed from MLIR. Its successor ran: {', '.join(_SUCCESSORS[each.name])}."
            )
            result += map(Pass, _SUCCESSORS[each.name])
        elif each.name in _DROPPED:
            notes.append(f"{each.name} was dropped: {_DROPPED[each.name]}.")
        else:
            result.append(each)
    return result


def _known(each: Pass, faults: list[str]) -> Pass | None:
    if each.name in available_passes():
        return each
    if each.name.startswith("test-"):
        faults.append(f"There is no pass {each.name}: MLIR's test passes are not in this build.")
        return None
    guess = nearest(each.name, available_passes())
    faults.append(f"There is no pass {each.name}." + (f" Did you mean {guess}?" if guess else ""))
    return replace(each, name=guess) if guess else None


def _with_valid_options(each: Pass, context: ir.Context, faults: list[str]) -> Pass:
    def accepts(options: str) -> bool:
        return not parse_error(f"any({replace(each, options=options)})", context)

    if not each.options or accepts(each.options):
        return each
    options, kept = available_passes()[each.name].options, []
    for setting in re.findall(r"(?:[^\s{]|\{[^{}]*\})+", each.options):
        name, equals, value = setting.partition("=")
        if accepts(setting):
            kept.append(setting)
        elif name in options:
            faults.append(f"{each.name} cannot take {setting}: the default is {options[name] or 'empty'}.")
        else:
            guess = nearest(name, options)
            advice = f"Did you mean {guess}?" if guess else f"It takes {', '.join(options) or 'none'}."
            faults.append(f"{each.name} has no option {name}. {advice}")
            if guess and accepts(guess + equals + value):
                kept.append(guess + equals + value)
    return replace(each, options=" ".join(kept))


def parse_error(pipeline: str, context: ir.Context) -> str:
    """Why MLIR refuses a pipeline's text, or "" if it accepts it."""
    try:
        PassManager.parse(pipeline, context)
    except ValueError as error:
        return str(error)
    return ""

"""The instructions that compute a contraction, and the choice among them."""

from collections.abc import Iterable
from dataclasses import replace

from torchkiln.backend.loop_ir.contraction import Contraction, contraction_of
from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.loop_ir.scalar_ops import MULTIPLY_ADD, PMADDWD, VDPBF16PS, VPDPBUSD
from torchkiln.backend.loop_ir.schedule import Instruction
from torchkiln.backend.target import Target

_BYTES = Instruction("vpdpbusd", ("i8", "i8"), "i32", VPDPBUSD, widenings=("arith.extui", "arith.extsi"))
_SHORTS = Instruction("pmaddwd", ("i16", "i16"), "i32", PMADDWD, widenings=("arith.extsi", "arith.extsi"))
_HALVES = Instruction("vdpbf16ps", ("bf16", "bf16"), "f32", VDPBF16PS, widenings=("arith.extf", "arith.extf"))

# Best first. A contraction that no row fits, such as one of int64, is scheduled like any other reduction.
INSTRUCTIONS = (
    replace(_BYTES, features=("avx512vnni",)),
    replace(_BYTES, features=("avxvnni",)),
    # Without VNNI, bytes are widened for this one, since pmaddubsw would saturate.
    replace(_SHORTS, scratch_registers=2, latency=2),
    replace(_HALVES, features=("avx512bf16",), latency=6),
    Instruction("fma", ("f32", "f32"), "f32", MULTIPLY_ADD, features=("fma",)),
    Instruction("fma", ("f64", "f64"), "f64", MULTIPLY_ADD, features=("fma",)),
    # LLVM computes these two in float32.
    Instruction("fma", ("f16", "f16"), "f16", MULTIPLY_ADD, features=("fma",)),
    Instruction("fma", ("bf16", "bf16"), "bf16", MULTIPLY_ADD, features=("fma",)),
    # Without FMA the product needs a register too.
    *(
        Instruction("mul-add", (dtype, dtype), dtype, MULTIPLY_ADD, scratch_registers=2)
        for dtype in ("f32", "f64", "f16", "bf16", "i32")
    ),
)


def fitting_instructions(contraction: Contraction, target: Target) -> list[Instruction]:
    """The rows that the target has and whose types fit, best first."""
    return [row for row in INSTRUCTIONS if target.supports(row.features) and contraction.inputs_for(row)]


def choose_instruction(contraction: Contraction, target: Target) -> Instruction | None:
    return next(iter(fitting_instructions(contraction, target)), None)


def has_vnni(target: Target) -> bool:
    return any(row.op == VPDPBUSD and target.supports(row.features) for row in INSTRUCTIONS)


def extensions_used(nests: Iterable[Nest], target: Target) -> tuple[str, ...]:
    """The target's extensions that these nests cannot run without."""
    dots = (found for nest in nests if (found := contraction_of(nest)) and found.dot)
    needed = {feature for dot in dots for feature in fitting_instructions(dot, target)[0].features}
    return tuple(feature for feature in target.extensions if feature in needed)

"""The instructions that compute a contraction, and the choice among them."""

from torchkiln.backend.loop_ir.contraction import Contraction
from torchkiln.backend.loop_ir.scalar_ops import MULTIPLY_ADD
from torchkiln.backend.loop_ir.schedule import Instruction
from torchkiln.backend.target import Target

# Best first. A contraction that no row fits, such as one of integers, is scheduled like any other reduction.
INSTRUCTIONS = (
    Instruction("fma", ("f32", "f32"), "f32", MULTIPLY_ADD, features=("fma",)),
    Instruction("fma", ("f64", "f64"), "f64", MULTIPLY_ADD, features=("fma",)),
    # LLVM computes these two in float32.
    Instruction("fma", ("f16", "f16"), "f16", MULTIPLY_ADD, features=("fma",)),
    Instruction("fma", ("bf16", "bf16"), "bf16", MULTIPLY_ADD, features=("fma",)),
    # Without FMA the product needs a register too.
    *(
        Instruction("mul-add", (dtype, dtype), dtype, MULTIPLY_ADD, scratch_registers=2)
        for dtype in ("f32", "f64", "f16", "bf16")
    ),
)


def choose_instruction(contraction: Contraction, target: Target) -> Instruction | None:
    """The first row that the target has and whose types fit."""
    usable = (row for row in INSTRUCTIONS if target.supports(row.features))
    return next((row for row in usable if contraction.inputs_for(row)), None)

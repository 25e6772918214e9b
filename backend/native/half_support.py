"""Conversions to 16-bit floats that LLVM calls by name, and that older libgcc builds lack."""

from torch_mlir import ir

from torchkiln.backend import mlir

_CONVERSIONS = """
llvm.func @__truncsfbf2(%x: f32) -> bf16 {
  %one = llvm.mlir.constant(1 : i32) : i32
  %sixteen = llvm.mlir.constant(16 : i32) : i32
  %below_half = llvm.mlir.constant(32767 : i32) : i32
  %nan = llvm.mlir.constant(32704 : i32) : i32
  %bits = llvm.bitcast %x : f32 to i32
  %high = llvm.lshr %bits, %sixteen : i32
  %odd = llvm.and %high, %one : i32
  %bias = llvm.add %below_half, %odd : i32
  %biased = llvm.add %bits, %bias : i32
  %rounded = llvm.lshr %biased, %sixteen : i32
  %unordered = llvm.fcmp "uno" %x, %x : f32
  %chosen = llvm.select %unordered, %nan, %rounded : i1, i32
  %short = llvm.trunc %chosen : i32 to i16
  %result = llvm.bitcast %short : i16 to bf16
  llvm.return %result : bf16
}
llvm.func @__truncdfbf2(%x: f64) -> bf16 {
  %single = llvm.fptrunc %x : f64 to f32
  %result = llvm.call @__truncsfbf2(%single) : (f32) -> bf16
  llvm.return %result : bf16
}
"""


def add_bfloat16_conversions(module: ir.Module) -> None:
    if "__truncsfbf2" in mlir.functions(module):  # It is being built for a second processor.
        return
    conversions = mlir.parse(_CONVERSIONS, module.context)
    for function in list(conversions.body.operations):
        module.body.append(function)

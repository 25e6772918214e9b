"""The native function that runs the call table of runtime/native_loop.py."""

from torch_mlir import ir

from torchkiln.backend import mlir
from torchkiln.backend.runtime.frame import REPEAT

_LOOP_DRIVER = f"""
!header = !llvm.struct<(i64, i64, i64, i64, ptr, ptr)>
!row = !llvm.struct<(ptr, i64, i64, i64, ptr, i64)>
llvm.func @{REPEAT}(%header: !llvm.ptr) {{
  %zero = llvm.mlir.constant(0 : i64) : i64
  %one = llvm.mlir.constant(1 : i64) : i64
  %false = llvm.mlir.constant(0 : i8) : i8
  %words = llvm.load %header : !llvm.ptr -> !header
  %first = llvm.extractvalue %words[0] : !header
  %stop = llvm.extractvalue %words[1] : !header
  %rows = llvm.extractvalue %words[3] : !header
  %table = llvm.extractvalue %words[4] : !header
  %condition = llvm.extractvalue %words[5] : !header
  llvm.br ^test(%first : i64)
^test(%count: i64):
  llvm.store %count, %header : i64, !llvm.ptr
  %flag = llvm.load %condition : !llvm.ptr -> i8
  %holds = llvm.icmp "ne" %flag, %false : i8
  %is_early = llvm.icmp "slt" %count, %stop : i64
  %goes_on = llvm.and %holds, %is_early : i1
  llvm.cond_br %goes_on, ^next(%zero : i64), ^leave(%rows : i64)
^next(%number: i64):
  %is_done = llvm.icmp "eq" %number, %rows : i64
  %following_count = llvm.add %count, %one : i64
  llvm.cond_br %is_done, ^test(%following_count : i64), ^call
^call:
  %row_at = llvm.getelementptr %table[%number] : (!llvm.ptr, i64) -> !llvm.ptr, !row
  %row = llvm.load %row_at : !llvm.ptr -> !row
  %function = llvm.extractvalue %row[0] : !row
  %a = llvm.extractvalue %row[1] : !row
  %b = llvm.extractvalue %row[2] : !row
  %c = llvm.extractvalue %row[3] : !row
  %watched = llvm.extractvalue %row[4] : !row
  %limit = llvm.extractvalue %row[5] : !row
  llvm.call %function(%a, %b, %c) : !llvm.ptr, (i64, i64, i64) -> ()
  %seen = llvm.load %watched : !llvm.ptr -> i64
  %has_failed = llvm.icmp "ugt" %seen, %limit : i64
  %following = llvm.add %number, %one : i64
  llvm.cond_br %has_failed, ^leave(%number : i64), ^next(%following : i64)
^leave(%ended_at: i64):
  %report = llvm.getelementptr %header[2] : (!llvm.ptr) -> !llvm.ptr, i64
  llvm.store %ended_at, %report : i64, !llvm.ptr
  llvm.return
}}
"""


def add_loop_driver(module: ir.Module) -> None:
    parsed = mlir.parse(_LOOP_DRIVER, module.context)
    module.body.append(parsed.body.operations[0])

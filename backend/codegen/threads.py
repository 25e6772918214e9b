"""Starting threads, and making them meet between kernels."""

from torchkiln.backend.runtime.frame import Word

_SPINS_BEFORE_YIELDING = 2000

# libgomp's own barrier makes a system call each time. This one spins, and yields if it has to wait long.
BARRIER = f"""
llvm.func @sched_yield() -> i32
llvm.func internal @barrier(%frame: !llvm.ptr, %threads: i64) attributes {{no_inline}} {{
  %zero = llvm.mlir.constant(0 : i64) : i64
  %one = llvm.mlir.constant(1 : i64) : i64
  %patience = llvm.mlir.constant({_SPINS_BEFORE_YIELDING} : i64) : i64
  %arrived = llvm.getelementptr %frame[{Word.ARRIVED}] : (!llvm.ptr) -> !llvm.ptr, i64
  %generation = llvm.getelementptr %frame[{Word.GENERATION}] : (!llvm.ptr) -> !llvm.ptr, i64
  %current = llvm.load %generation atomic acquire {{alignment = 8 : i64}} : !llvm.ptr -> i64
  %before = llvm.atomicrmw add %arrived, %one acq_rel : !llvm.ptr, i64
  %count = llvm.add %before, %one : i64
  %is_last = llvm.icmp "eq" %count, %threads : i64
  llvm.cond_br %is_last, ^release, ^wait(%zero : i64)
^release:
  llvm.store %zero, %arrived atomic monotonic {{alignment = 8 : i64}} : i64, !llvm.ptr
  %next = llvm.add %current, %one : i64
  llvm.store %next, %generation atomic release {{alignment = 8 : i64}} : i64, !llvm.ptr
  llvm.return
^wait(%spins: i64):
  %seen = llvm.load %generation atomic acquire {{alignment = 8 : i64}} : !llvm.ptr -> i64
  %is_open = llvm.icmp "ne" %seen, %current : i64
  llvm.cond_br %is_open, ^leave, ^spin
^spin:
  llvm.call_intrinsic "llvm.x86.sse2.pause"() : () -> ()
  %more = llvm.add %spins, %one : i64
  %is_long = llvm.icmp "ugt" %more, %patience : i64
  llvm.cond_br %is_long, ^yield, ^wait(%more : i64)
^yield:
  %ignored = llvm.call @sched_yield() : () -> i32
  llvm.br ^wait(%more : i64)
^leave:
  llvm.return
}}
"""


def write_launcher(name: str, threaded: bool) -> str:
    """The entry point itself. It runs the kernels in one parallel region of the caller's OpenMP pool."""
    return f"""
llvm.func internal @{name}_thread(%frame: !llvm.ptr) {{
  %number_at = llvm.getelementptr %frame[{Word.THREAD_NUMBER}] : (!llvm.ptr) -> !llvm.ptr, i64
  %size_at = llvm.getelementptr %frame[{Word.TEAM_SIZE}] : (!llvm.ptr) -> !llvm.ptr, i64
  %get_number = llvm.load %number_at : !llvm.ptr -> !llvm.ptr
  %get_size = llvm.load %size_at : !llvm.ptr -> !llvm.ptr
  %number = llvm.call %get_number() : !llvm.ptr, () -> i32
  %size = llvm.call %get_size() : !llvm.ptr, () -> i32
  %thread = llvm.sext %number : i32 to i64
  %threads = llvm.sext %size : i32 to i64
  func.call @{name}_kernels(%frame, %thread, %threads) : (!llvm.ptr, i64, i64) -> ()
  llvm.return
}}
llvm.func @{name}(%frame: !llvm.ptr) {{
  %zero = llvm.mlir.constant(0 : i64) : i64
  %one = llvm.mlir.constant(1 : i64) : i64
  %threads_at = llvm.getelementptr %frame[{Word.THREADS}] : (!llvm.ptr) -> !llvm.ptr, i64
  %threads = llvm.load %threads_at : !llvm.ptr -> i64
  %several = llvm.icmp "sgt" %threads, %one : i64
  %worthwhile = llvm.mlir.constant({str(threaded).lower()}) : i1
  %parallel = llvm.and %several, %worthwhile : i1
  llvm.cond_br %parallel, ^team, ^alone
^team:
  %launcher_at = llvm.getelementptr %frame[{Word.LAUNCHER}] : (!llvm.ptr) -> !llvm.ptr, i64
  %launcher = llvm.load %launcher_at : !llvm.ptr -> !llvm.ptr
  %body = llvm.mlir.addressof @{name}_thread : !llvm.ptr
  %count = llvm.trunc %threads : i64 to i32
  %flags = llvm.mlir.constant(0 : i32) : i32
  llvm.call %launcher(%body, %frame, %count, %flags) : !llvm.ptr, (!llvm.ptr, !llvm.ptr, i32, i32) -> ()
  llvm.return
^alone:
  func.call @{name}_kernels(%frame, %zero, %one) : (!llvm.ptr, i64, i64) -> ()
  llvm.return
}}"""

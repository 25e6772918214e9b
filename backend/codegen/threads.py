"""The parallel runtime, in the LLVM dialect: the launcher, the barrier and work stealing."""

from torchkiln.backend.runtime.frame import Word

_SPINS_BEFORE_YIELDING = 2000
_NEIGHBOURS = 4
_SYS_FUTEX, _FUTEX_WAIT_PRIVATE, _FUTEX_WAKE_PRIVATE = 202, 128, 129

# libgomp's own barrier makes a system call each time. This one spins, and yields if it has to wait long.
# Where threads outnumber cores it sleeps, since spinning would use up a quota that the others need.
BARRIER = f"""
llvm.func @sched_yield() -> i32
llvm.func @syscall(i64, ...) -> i64
llvm.func internal @barrier(%frame: !llvm.ptr, %threads: i64) attributes {{no_inline}} {{
  %zero = llvm.mlir.constant(0 : i64) : i64
  %one = llvm.mlir.constant(1 : i64) : i64
  %patience = llvm.mlir.constant({_SPINS_BEFORE_YIELDING} : i64) : i64
  %arrived = llvm.getelementptr %frame[{Word.ARRIVED}] : (!llvm.ptr) -> !llvm.ptr, i64
  %generation = llvm.getelementptr %frame[{Word.GENERATION}] : (!llvm.ptr) -> !llvm.ptr, i64
  %sleeps_at = llvm.getelementptr %frame[{Word.SLEEPS}] : (!llvm.ptr) -> !llvm.ptr, i64
  %sleeps_word = llvm.load %sleeps_at : !llvm.ptr -> i64
  %sleeps = llvm.icmp "ne" %sleeps_word, %zero : i64
  %futex = llvm.mlir.constant({_SYS_FUTEX} : i64) : i64
  %current = llvm.load %generation atomic acquire {{alignment = 8 : i64}} : !llvm.ptr -> i64
  %before = llvm.atomicrmw add %arrived, %one acq_rel : !llvm.ptr, i64
  %count = llvm.add %before, %one : i64
  %is_last = llvm.icmp "eq" %count, %threads : i64
  llvm.cond_br %is_last, ^release, ^wait(%zero : i64)
^release:
  llvm.store %zero, %arrived atomic monotonic {{alignment = 8 : i64}} : i64, !llvm.ptr
  %next = llvm.add %current, %one : i64
  llvm.store %next, %generation atomic release {{alignment = 8 : i64}} : i64, !llvm.ptr
  llvm.cond_br %sleeps, ^wake, ^leave
^wake:
  %wake = llvm.mlir.constant({_FUTEX_WAKE_PRIVATE} : i64) : i64
  %woken = llvm.call @syscall(%futex, %generation, %wake, %threads) vararg(!llvm.func<i64 (i64, ...)>)
    : (i64, !llvm.ptr, i64, i64) -> i64
  llvm.return
^wait(%spins: i64):
  %seen = llvm.load %generation atomic acquire {{alignment = 8 : i64}} : !llvm.ptr -> i64
  %is_open = llvm.icmp "ne" %seen, %current : i64
  llvm.cond_br %is_open, ^leave, ^closed
^closed:
  llvm.cond_br %sleeps, ^sleep, ^spin
^sleep:
  %wait = llvm.mlir.constant({_FUTEX_WAIT_PRIVATE} : i64) : i64
  %slept = llvm.call @syscall(%futex, %generation, %wait, %current, %zero) vararg(!llvm.func<i64 (i64, ...)>)
    : (i64, !llvm.ptr, i64, i64, i64) -> i64
  llvm.br ^wait(%zero : i64)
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

# Gives the next part of a kernel, or -1: the thread's own parts first, then what its neighbours have left.
# On shared machines cores run at different speeds, and an even split would wait for the slowest.
CLAIM = f"""
llvm.func internal @claim(%frame: !llvm.ptr, %kernel: i64, %thread: i64, %threads: i64, %each: i64) -> i64
    attributes {{no_inline}} {{
  %zero = llvm.mlir.constant(0 : i64) : i64
  %one = llvm.mlir.constant(1 : i64) : i64
  %none = llvm.mlir.constant(-1 : i64) : i64
  %reach = llvm.mlir.constant({_NEIGHBOURS} : i64) : i64
  %counters_at = llvm.getelementptr %frame[{Word.COUNTERS}] : (!llvm.ptr) -> !llvm.ptr, i64
  %stride_at = llvm.getelementptr %frame[{Word.COUNTER_STRIDE}] : (!llvm.ptr) -> !llvm.ptr, i64
  %counters = llvm.load %counters_at : !llvm.ptr -> !llvm.ptr
  %stride = llvm.load %stride_at : !llvm.ptr -> i64
  %tries = llvm.intr.umin(%threads, %reach) : (i64, i64) -> i64
  llvm.br ^next(%zero : i64)
^next(%try: i64):
  %is_done = llvm.icmp "eq" %try, %tries : i64
  llvm.cond_br %is_done, ^leave(%none : i64), ^ask
^ask:
  %ahead = llvm.add %thread, %try : i64
  %owner = llvm.urem %ahead, %threads : i64
  %row = llvm.mul %owner, %stride : i64
  %place = llvm.add %row, %kernel : i64
  %counter = llvm.getelementptr %counters[%place] : (!llvm.ptr, i64) -> !llvm.ptr, i64
  %taken = llvm.atomicrmw add %counter, %one monotonic : !llvm.ptr, i64
  %first = llvm.mul %owner, %each : i64
  %part = llvm.add %first, %taken : i64
  %is_free = llvm.icmp "ult" %taken, %each : i64
  %again = llvm.add %try, %one : i64
  llvm.cond_br %is_free, ^leave(%part : i64), ^next(%again : i64)
^leave(%result: i64):
  llvm.return %result : i64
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
  %counters_at = llvm.getelementptr %frame[{Word.COUNTERS}] : (!llvm.ptr) -> !llvm.ptr, i64
  %bytes_at = llvm.getelementptr %frame[{Word.COUNTER_BYTES}] : (!llvm.ptr) -> !llvm.ptr, i64
  %counters = llvm.load %counters_at : !llvm.ptr -> !llvm.ptr
  %bytes = llvm.load %bytes_at : !llvm.ptr -> i64
  %blank = llvm.mlir.constant(0 : i8) : i8
  "llvm.intr.memset"(%counters, %blank, %bytes) <{{isVolatile = false}}> : (!llvm.ptr, i8, i64) -> ()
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

"""The calling convention of tuned code: every entry point takes one array of 64-bit words, the frame."""

from dataclasses import dataclass
from enum import IntEnum

from torchkiln.backend.runtime.manifest import EntrySignature, Manifest

# Compiled code is stored. Raise this when code built to an older frame or manifest would be misread,
# and list the new version in executable.py beside the old ones.
LAYOUT_VERSION = 1

PLAN = "torchkiln_plan"  # checks the sizes, then writes the results' shapes and the workspace's size
PREPARE = "torchkiln_prepare"  # reads the weights and fills the constants
RUN = "torchkiln_run"
REPEAT = "torchkiln_repeat"  # in a staged program: see native_loop.py
C_INTERFACE = "_mlir_ciface_main"
FRAME_ENTRY_POINTS = (PLAN, PREPARE, RUN)


def stage_suffix(number: int) -> str:
    return f"_stage{number}"


def entry_points(manifest: Manifest) -> list[str]:
    if manifest.convention == "memref":
        return [C_INTERFACE]
    if manifest.convention == "frame":
        return list(FRAME_ENTRY_POINTS)
    suffixes = map(stage_suffix, range(len(manifest.stages)))
    return [REPEAT, *(name + suffix for suffix in suffixes for name in FRAME_ENTRY_POINTS)]


class Word(IntEnum):
    STATUS = 0  # 0, or the failed check's number; the two words after it hold the values that it names
    THREADS = 3
    LAUNCHER = 4  # the address of GOMP_parallel
    THREAD_NUMBER = 5  # of omp_get_thread_num
    TEAM_SIZE = 6  # of omp_get_num_threads, since a pool may give fewer threads than were asked for
    CONSTANTS = 7
    WORKSPACE = 8
    WORKSPACE_BYTES = 9
    PREPARE_BYTES = 10  # the workspace that preparing needs
    FIRST_KERNEL = 11
    END_KERNEL = 12
    CLOCKS = 13  # 0, or where to write the time at the start and after each kernel
    COSTS = 14  # 0, or where planning writes each kernel's operations and bytes
    WEIGHTS = 15  # the address of a table of the weights' addresses
    OWN_ADDRESS = 16  # the frame's; with the next word, which points here, it is the packed argument list
    ARGUMENT_TABLE = 17
    COUNTERS = 18  # the address of a word for each thread and kernel: the parts of its share taken so far
    COUNTER_STRIDE = 19  # words from one thread's counters to the next's
    COUNTER_BYTES = 20
    SLEEPS = 21  # not 0 if threads outnumber cores, so that one that waits must sleep
    PIECES = 22  # 0, or the address of a table that has what CONSTANTS would be for each piece between cuts
    # Threads spin on the barrier, so its words have cache lines of their own.
    ARRIVED = 24
    GENERATION = 32
    ARGUMENTS = 40


@dataclass(frozen=True)
class FrameLayout:
    """Where the parts that depend on the signature begin. Shapes are written out one after another."""

    inputs: int
    results: int
    input_shapes: int
    result_shapes: int
    words: int

    @classmethod
    def of(cls, signature: EntrySignature) -> "FrameLayout":
        results = Word.ARGUMENTS + len(signature.inputs)
        input_shapes = results + len(signature.results)
        result_shapes = input_shapes + sum(len(spec.shape) for spec in signature.inputs)
        words = result_shapes + sum(len(spec.shape) for spec in signature.results)
        return cls(int(Word.ARGUMENTS), results, input_shapes, result_shapes, words)

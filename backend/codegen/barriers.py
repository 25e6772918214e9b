"""Decides which kernels run in parallel, and places the barriers between them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torchkiln.backend.codegen.costs import work
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.program import COPY, Kernel
from torchkiln.backend.target import Target

# In cycles. Less work than this is done before a barrier has been passed, or a pool woken.
_WORTH_SHARING = 3_000
_WORTH_WAKING = 25_000
_SMALLEST_PART = 30_000
_MOST_PARTS = 8
# Checks set the status, and an update in place waits to see it.
_STATUS = Buffer("i64", ())


@dataclass(frozen=True)
class KernelSlot:
    """A kernel's place in a call. Threads meet at a barrier wherever `epoch` changes.

    Each thread's share of a `shared` kernel is cut into `parts`, which others take if they finish first.
    """

    kernel: Kernel
    shared: bool
    epoch: int
    parts: int


def place_barriers(kernels: Sequence[Kernel], target: Target) -> list[KernelSlot]:
    sizes = [work(kernel, target) for kernel in kernels]
    threaded = sum(sizes) >= _WORTH_WAKING or any(map(_is_dynamic, kernels))
    slots, epoch = [], 0
    # For each buffer used since the last barrier, whether any thread but the first has used it so.
    read: dict[Buffer, bool] = {}
    written: dict[Buffer, bool] = {}
    for kernel, size in zip(kernels, sizes, strict=True):
        divisible = all(nest.stores or (nest.call and nest.call.cycles) for nest in kernel.nests)
        # A recurrence passes a barrier after each nest.
        barriers = len(kernel.nests) * kernel.rounds.estimate() if kernel.recurrence else 1
        shared = threaded and divisible and (size >= _WORTH_SHARING * barriers or _is_dynamic(kernel))
        reads, writes = (
            [b for b in group if b.role is not Role.SCRATCH] for group in (kernel.reads, kernel.writes)
        )
        writes += [_STATUS] * any(nest.check or nest.call for nest in kernel.nests)
        reads += [_STATUS] * any(buffer.updates and kernel.nests[0].kind != COPY for buffer in writes)
        hazards = [written[b] for b in reads + writes if b in written] + [
            read[b] for b in writes if b in read
        ]
        # Without threads a barrier is free, and each one lets memory be reused.
        if hazards and (shared or any(hazards) or not threaded):
            epoch, read, written = epoch + 1, {}, {}
        read |= {buffer: shared or read.get(buffer, False) for buffer in reads}
        written |= {buffer: shared or written.get(buffer, False) for buffer in writes}
        parts = min(_MOST_PARTS, int(size / target.threads / _SMALLEST_PART))
        slots.append(
            KernelSlot(kernel, shared, epoch, max(1, parts) if shared and not kernel.recurrence else 1)
        )
    return slots


def _is_dynamic(kernel: Kernel) -> bool:
    loops = [var for nest in kernel.nests for var in nest.loops + nest.reduced]
    sizes = [var.extent for var in filter(None, [*loops, kernel.chunk])]
    sizes += [nest.call.elements for nest in kernel.nests if nest.call]
    return any(size.static is None for size in sizes)

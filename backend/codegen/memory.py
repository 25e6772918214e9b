"""Plans the workspace. Buffers whose live ranges do not overlap share memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torchkiln.backend.codegen.barriers import KernelSlot
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.index import ZERO, Index, maximum
from torchkiln.backend.runtime.cpu import CACHE_LINE, PAGE

_LARGE_CONSTANT_BYTES = 64 << 10


@dataclass(frozen=True)
class WorkspacePlan:
    """The workspace's layout: `shared_bytes` for all threads, then `scratch_bytes` for each.

    Offsets are within those parts.
    """

    offsets: dict[Buffer, Index]
    shared_bytes: Index
    scratch_bytes: Index


def _aligned(size: Index, alignment: int = CACHE_LINE) -> Index:
    return size.ceil_div(alignment) * alignment


def _largest(sizes: Iterable[Index]) -> Index:
    """A balanced tree over the distinct sizes. A chain would be as deep as the model has kernels."""
    level = list(dict.fromkeys(sizes))
    while len(level) > 1:
        level = [*map(maximum, level[::2], level[1::2]), *level[len(level) // 2 * 2 :]]
    return level[0]


def end_to_end(buffers: Iterable[Buffer]) -> tuple[dict[Buffer, Index], Index]:
    offsets, end = {}, ZERO
    for buffer in buffers:
        offsets[buffer], end = end, end + _aligned(buffer.bytes)
    return offsets, end


def place_constants(buffers: Iterable[Buffer]) -> tuple[dict[Buffer, Index], int, tuple[int, ...]]:
    """Each one's offset, the total size, and the cuts that give each large one pages of its own.

    An artifact can then store a buffer once, however many stages, versions or layers hold it.
    """
    offsets, end, cuts = {}, ZERO, set()
    for buffer in buffers:
        is_large = buffer.bytes.offset >= _LARGE_CONSTANT_BYTES
        alignment = PAGE if is_large else CACHE_LINE
        offsets[buffer] = _aligned(end, alignment)
        end = offsets[buffer] + _aligned(buffer.bytes, alignment)
        if is_large:
            cuts |= {offsets[buffer].offset, end.offset}
    return offsets, end.offset, tuple(sorted(cuts - {0, end.offset}))


def plan_workspace(slots: Sequence[KernelSlot]) -> WorkspacePlan:
    lives: dict[Buffer, tuple[int, int]] = {}
    offsets: dict[Buffer, Index] = {}
    scratch = [ZERO]
    for slot in slots:
        for buffer in slot.kernel.writes + slot.kernel.reads:
            if buffer.role is Role.TEMPORARY:
                lives[buffer] = lives.get(buffer, (slot.epoch,))[0], slot.epoch
        private, size = end_to_end(buffer for buffer in slot.kernel.writes if buffer.role is Role.SCRATCH)
        offsets |= private
        scratch.append(size)
    static = {buffer: life for buffer, life in lives.items() if buffer.bytes.static is not None}
    end = Index.of(_place_static(static, offsets))
    end = _place_dynamic(
        {buffer: life for buffer, life in lives.items() if buffer not in static}, end, offsets
    )
    # A page apart, so that one core's prefetcher does not take another's lines.
    return WorkspacePlan(offsets, _aligned(end, PAGE), _aligned(_largest(scratch), PAGE) + PAGE)


def _place_static(lives: dict[Buffer, tuple[int, int]], offsets: dict[Buffer, Index]) -> int:
    """Put each buffer in the lowest gap that fits, which is the most likely to be in a cache."""
    alive: list[tuple[int, int, int]] = []
    highest = 0
    for buffer, (first, last) in lives.items():
        alive = sorted(block for block in alive if block[2] >= first)
        size, start = _aligned(buffer.bytes).offset, 0
        for begin, end, _ in alive:
            if begin - start >= size:
                break
            start = max(start, end)
        alive.append((start, start + size, last))
        offsets[buffer] = Index.of(start)
        highest = max(highest, start + size)
    return highest


def _place_dynamic(lives: dict[Buffer, tuple[int, int]], start: Index, offsets: dict[Buffer, Index]) -> Index:
    """Put buffers of dynamic size in bins, each as large as its largest buffer turns out to be."""
    bins: list[list[Buffer]] = []
    for buffer, (first, _) in lives.items():
        free = [occupants for occupants in bins if lives[occupants[-1]][1] < first]
        size = buffer.bytes.estimate()
        if free:
            min(free, key=lambda occupants: abs(occupants[0].bytes.estimate() - size)).append(buffer)
        else:
            bins.append([buffer])
    for occupants in bins:
        offsets |= dict.fromkeys(occupants, start)
        start += _aligned(_largest(occupant.bytes for occupant in occupants))
    return start

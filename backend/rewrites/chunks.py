"""Runs a chain of nests chunk by chunk, so that what passes between them never leaves a core's cache.

Softmax and normalisation each become one kernel this way, with no pattern of their own.
"""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.expr import Expr, Load, Rewriter, load, loads, main_load
from torchkiln.backend.loop_ir.index import ONE, ZERO, Index, Var, product, total, unflatten
from torchkiln.backend.loop_ir.loops import digits, with_loops
from torchkiln.backend.loop_ir.program import Kernel, LoopProgram, Nest, Store, readers_of, writers_of
from torchkiln.backend.loop_ir.size_hints import in_case
from torchkiln.backend.loop_ir.windows import is_window
from torchkiln.backend.runtime.cpu import CACHE_LINE
from torchkiln.backend.schedules.estimates import cycles
from torchkiln.backend.schedules.panels import operands, row_loops
from torchkiln.backend.schedules.tilings import rounds_alike
from torchkiln.backend.target import Target

_Costs = Callable[[Nest, int], float]
_Users = dict[Buffer, list[Nest]]

_LOOKAHEAD = 16
_LONGEST_CHAIN = 9
_SMALL_BYTES = 16 << 10
# In cycles. Bytes are charged for being written and read back, beyond L1, L2 and L3.
_BARRIER = 1500
_CHUNK_OVERHEAD = 30
_PER_BYTE_IN_L2 = 1 / 48
_PER_BYTE_IN_L3 = 1 / 8
_PER_BYTE_IN_MEMORY = 1 / 4
_BEYOND_L3 = 12 << 20
_PER_WEIGHT_BYTE_REREAD = 1 / 40


@dataclass(frozen=True)
class _Chain:
    """Nests that may be fused into one kernel of `count` chunks.

    `intermediates` are the buffers that pass between them, and nothing else needs the `private` ones.
    `leading` holds each nest's loops over their rows. `gain` is the cycles that fusing should save.
    """

    nests: list[Nest]
    intermediates: list[Buffer]
    private: list[Buffer]
    leading: list[list[Var]]
    count: Index
    gain: float = 0


def form_kernels(program: LoopProgram) -> None:
    program.prepare_kernels = [Kernel((nest,)) for nest in program.prepare]
    pending, program.kernels = deque(program.nests), []
    while pending:
        program.kernels.append(_pop_kernel(pending))


def _pop_kernel(pending: deque[Nest]) -> Kernel:
    """Remove the first nest, or the whole recurrence that it starts, and return it as a kernel."""
    first = pending.popleft()
    if first.marker is None:
        return Kernel((first,))
    body = tuple(itertools.takewhile(lambda nest: nest.marker is None, iter(pending.popleft, None)))
    return Kernel(body, recurrence=first.marker)


def fuse_chunks(program: LoopProgram) -> None:
    readers, writers = readers_of(program.nests), writers_of(program.nests)
    cases = ("small", "large") if program.symbols else ("usual",)
    costs = {case: functools.cache(lambda nest, parts: cycles(nest, program.target, parts)) for case in cases}
    pending, program.kernels = deque(program.nests), []
    while pending:
        options, gains = [], []
        for longer, between in _chains(pending, readers, writers):
            cuts = _cuts(longer, costs, program.target)
            options += [(cut, between) for cut in cuts if cut.gain > 0]
            gains.append(max((cut.gain for cut in cuts), default=0))
            # One nest may lose what the next repays, as in Winograd's three steps. Two in a row seldom do.
            if len(gains) > 1 and max(gains[-2:]) <= 0:
                break
        for chain, skipped in sorted(options, key=lambda option: -option[0].gain):
            kernel = _chunked(chain)
            # The gain depends on the thread count, and results must not.
            if all(map(functools.partial(rounds_alike, program.target), chain.nests, kernel.nests)):
                # What was skipped needs nothing from the chain, so it can run first.
                program.kernels += [*(Kernel((nest,)) for nest in skipped), kernel]
                for _ in chain.nests + skipped:
                    pending.popleft()
                break
        else:
            program.kernels.append(_pop_kernel(pending))


def _chains(nests: Iterable[Nest], readers: _Users, writers: _Users) -> Iterator[tuple[_Chain, list[Nest]]]:
    """Ever longer chains from the first nest, each with the unrelated nests that lie between its own."""
    members: list[Nest] = []
    skipped: list[Nest] = []
    for nest in itertools.islice(nests, _LOOKAHEAD):
        # An update in place must stay after the reads of what it overwrites.
        if nest.marker or any(buffer.updates for buffer in nest.writes):
            return
        written = {buffer for member in members for buffer in member.writes}
        if members and written.isdisjoint(nest.reads + nest.writes):
            skipped.append(nest)
            continue
        members.append(nest)
        read = {buffer for member in members for buffer in member.reads}
        intermediates = [buffer for member in members for buffer in member.writes if buffer in read]
        if (
            len(members) > _LONGEST_CHAIN
            or not _may_join(nest)
            or any(intermediate.border or len(writers[intermediate]) > 1 for intermediate in intermediates)
        ):
            return
        if len(members) > 1:
            leading = [_leading_loops(member, intermediates) for member in members]
            private = [
                intermediate
                for intermediate in intermediates
                if intermediate.is_movable and set(readers[intermediate]) <= set(members)
            ]
            yield _Chain(members[:], intermediates, private, leading, ONE), skipped[:]
            if (
                not all(leading)
                and sum(intermediate.bytes.estimate() for intermediate in intermediates) > _SMALL_BYTES
            ):
                return


def _may_join(nest: Nest) -> bool:
    return bool(nest.stores) and nest.kind != "pack" and not (nest.condition or nest.attention)


def _cuts(chain: _Chain, costs: Mapping[str, _Costs], target: Target) -> list[_Chain]:
    """Each way to cut the chain into chunks, with its gain: for dynamic sizes, that of the worse case."""

    def gain(cut: _Chain) -> float:
        return min(in_case(case, functools.partial(_gain, cut, costs[case], target)) for case in costs)

    counts = _candidate_counts(chain.leading)
    if not all(nest.points.static for nest in chain.nests):
        counts.remove(ONE)  # one thread would do it all, however large it turned out to be
    cuts = [
        replace(chain, count=n) for n in counts if all(_cut(loops, n) is not None for loops in chain.leading)
    ]
    return [replace(cut, gain=gain(cut)) for cut in cuts]


def _gain(chain: _Chain, costs: _Costs, target: Target) -> float:
    count, threads = max(1, chain.count.estimate()), target.threads

    def transfer_cycles(size: float, working_set: float) -> float:
        beyond_l1 = _PER_BYTE_IN_L2 if working_set <= target.l2_bytes * 3 / 4 else _PER_BYTE_IN_L3
        return size * beyond_l1 if working_set > target.l1_bytes / 2 else 0

    size = sum(intermediate.bytes.estimate() for intermediate in chain.intermediates)
    # What others read too is still written out, so only its reading is saved.
    stored = sum(each.bytes.estimate() for each in chain.intermediates if each not in chain.private)
    # Between separate kernels, data often changes cores as well.
    large = sum(
        intermediate.bytes.estimate()
        for intermediate in chain.private
        if intermediate.bytes.estimate() > _BEYOND_L3
    )
    unfused = (
        (size - stored / 2) * _PER_BYTE_IN_L3
        + large * _PER_BYTE_IN_MEMORY
        + _BARRIER * threads * (len(chain.nests) - 1)
    )
    fused = transfer_cycles(size, size / count) + _CHUNK_OVERHEAD * count * len(chain.nests)
    for nest, loops in zip(chain.nests, chain.leading, strict=True):
        rows = row_loops(nest) if nest.panel else []
        cut = dict(_cut(loops, chain.count) or ())
        parts = max(1, product(part for var, part in cut.items() if var in rows).estimate())
        unfused += costs(nest, 1)
        fused += costs(nest, parts) + _wasted_bytes(nest, cut) * _PER_BYTE_IN_L3
        reread = sum(read.buffer.bytes.estimate() for read in loads(operands(nest)[1:])) if rows else 0
        if reread > target.l2_bytes / 4:
            fused += (parts - 1) * reread * _PER_WEIGHT_BYTE_REREAD
    # Cores idle while the last chunks are finished.
    return unfused - fused * (math.ceil(count / threads) * threads + 0.1 * (threads - 1)) / count


def _wasted_bytes(nest: Nest, cut: dict[Var, Index]) -> float:
    """The bytes fetched but not used, when a chunk is a narrow strip of columns."""
    loops = nest.loops + nest.reduced
    if len(loops) < 2 or not nest.loops or (last := nest.loops[-1]) not in cut:
        return 0
    source = main_load(nest.roots)
    if source is None or source.indices[0].stride(last) != 1 or all(var in cut for var in loops):
        return 0
    strip = max(1, (last.extent // cut[last]).estimate()) * BY_MLIR[source.dtype].size
    return source.buffer.bytes.estimate() * max(0, 2 * CACHE_LINE / strip - 1)


def _leading_loops(nest: Nest, intermediates: Sequence[Buffer]) -> list[Var]:
    """The loops that select a part of every intermediate, such that the other loops stay inside it."""
    # Tiles need their vector loop whole, and a window its row too.
    candidates = nest.loops[:-1] if nest.panel else nest.loops[:-2] if is_window(nest) else nest.loops
    common: list[Var] | None = None
    for access in (access for access in nest.accesses if access.buffer in intermediates):
        address = access.indices[0]
        found = digits(address, candidates, access.buffer.elements)
        while found and not (address - total(var.index * stride for var, stride in found)).is_below(
            found[-1][1]
        ):
            found.pop()
        loops = [var for var, _ in found]
        while common is not None and loops != common[: len(loops)]:
            loops.pop()
        common = loops
    return common or []


def _candidate_counts(leading: Sequence[Sequence[Var]]) -> list[Index]:
    counts = [product(var.extent for var in loops[:n]) for loops in leading for n in range(1, len(loops) + 1)]
    shared = math.gcd(*(product(var.extent for var in loops).static or 0 for loops in leading))
    small = [n for n in range(1, math.isqrt(shared) + 1) if shared % n == 0]
    return list(dict.fromkeys([ONE, *counts, *map(Index.of, small), *(Index.of(shared // n) for n in small)]))


def _cut(loops: Sequence[Var], count: Index) -> list[tuple[Var, Index]] | None:
    """Into how many parts each loop falls when the rows are cut into `count` chunks."""
    parts = []
    for var in loops:
        if count == 1:
            break
        if (rest := count.exact_div(var.extent)) is not None:
            parts.append((var, var.extent))
            count = rest
        elif var.extent.exact_div(count) is not None:
            return [*parts, (var, count)]
        else:
            return None
    return parts if count == 1 else None


def _chunked(chain: _Chain) -> Kernel:
    chunk = Var(chain.count)
    scratch = {}
    for intermediate in chain.private:
        if (size := intermediate.elements.exact_div(chain.count)) is not None:
            scratch[intermediate] = Buffer(intermediate.dtype, (size,), Role.SCRATCH)

    def private(place: Load) -> Load:
        small = scratch.get(place.buffer)
        start = chunk.index * small.elements if small and chain.count != 1 else ZERO
        return load(small, place.indices[0] - start) if small else place

    def redirect(expr: Expr) -> Expr:
        return private(expr) if isinstance(expr, Load) else expr

    nests = []
    for nest, loops in zip(chain.nests, chain.leading, strict=True):
        nest = _within(nest, _cut(loops, chain.count) or [], chunk).rewritten(Rewriter(after=redirect))
        nests.append(
            replace(nest, stores=tuple(Store(private(s.place), s.value, s.guard) for s in nest.stores))
        )
    return Kernel(tuple(nests), chunk)


def _within(nest: Nest, parts: list[tuple[Var, Index]], chunk: Var) -> Nest:
    values, successors = {}, {}
    for (var, count), digit in zip(parts, unflatten(chunk.index, [count for _, count in parts]), strict=True):
        inner = Var(var.extent // count)
        successors[var] = () if inner.extent == 1 else (inner,)
        values[var] = digit if inner.extent == 1 else digit * inner.extent + inner.index
    return with_loops(nest, values, successors)

"""Runs a chain of nests chunk by chunk, so that what passes between them never leaves a core's cache.

Softmax, normalisation and attention all become one kernel this way, with no pattern of their own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torchkiln.backend.graph.buffer import Buffer, Role
from torchkiln.backend.graph.expr import Expr, Load, Rewriter, load
from torchkiln.backend.graph.index import ONE, Index, Var, product, total, unflatten
from torchkiln.backend.graph.loops import digits, with_loops
from torchkiln.backend.graph.program import Kernel, Nest, Program, Store, readers_of, writers_of
from torchkiln.backend.schedules.panels import operands, row_loops
from torchkiln.backend.target import Target

_LOOKAHEAD = 6
_LONGEST_CHAIN = 12
_CHUNKS_PER_CORE = 4
_FEWEST_TILE_ROWS = 12


@dataclass(frozen=True)
class _Chain:
    """`links` are the buffers that pass between the nests, and `leading` each nest's loops over their rows."""

    nests: list[Nest]
    links: list[Buffer]
    leading: list[list[Var]]
    count: Index


def one_kernel_each(program: Program) -> None:
    program.prepare_kernels = [Kernel((nest,)) for nest in program.prepare]
    program.kernels = [Kernel((nest,)) for nest in program.nests]


def fuse_chunks(program: Program) -> None:
    readers, writers = readers_of(program.nests), writers_of(program.nests)
    pending, kernels = program.nests[::-1], []
    while pending:
        members, chain = [pending.pop()], None
        passed: list[Nest] = []
        while (
            pending and len(passed) < _LOOKAHEAD and len(members) < _LONGEST_CHAIN and _may_join(members[0])
        ):
            nest = pending[-1]
            written = {buffer for member in members for buffer in member.writes}
            if written.isdisjoint(nest.reads + nest.writes):
                passed.append(pending.pop())
                continue
            longer = _chain([*members, nest], writers, program.target) if _may_join(nest) else None
            if longer is None:
                break
            # What was passed over needs nothing from the chain, so it can run first.
            kernels += [Kernel((other,)) for other in passed]
            members, chain, passed = longer.nests, longer, []
            pending.pop()
        pending += reversed(passed)
        kernels.append(_chunked(chain, readers) if chain else Kernel(tuple(members)))
    program.kernels = kernels


def _may_join(nest: Nest) -> bool:
    if not nest.stores or nest.kind == "pack" or nest.condition:
        return False
    # Each chunk would read all of a layer's weights again.
    return not (nest.panel and any(isinstance(x, Load) and x.buffer.fixed for x in operands(nest)))


def _chain(nests: list[Nest], writers: dict[Buffer, list[Nest]], target: Target) -> _Chain | None:
    read = {buffer for nest in nests for buffer in nest.reads}
    links = [buffer for nest in nests for buffer in nest.writes if buffer in read]
    if any(link.border or len(writers[link]) > 1 for link in links):
        return None
    leading = [_leading_loops(nest, links) for nest in nests]
    counts = [
        count
        for count in _candidate_counts(leading)
        if all(_cut(loops, count) is not None for loops in leading) and _keeps_tiles(nests, leading, count)
    ]
    size = sum(link.bytes.estimate() for link in links)
    enough = [count for count in counts if count.estimate() >= target.cores]
    if not enough:
        is_small = all((nest.points * nest.depth).estimate() * 4 <= target.l1_bytes for nest in nests)
        return _Chain(nests, links, leading, ONE) if is_small else None
    budget = target.l2_bytes // 4 if any(nest.panel for nest in nests) else target.l1_bytes // 2
    wanted = max(_CHUNKS_PER_CORE * target.cores, size / budget)
    count = min(enough, key=lambda count: (count.estimate() < wanted, abs(count.estimate() - wanted)))
    return _Chain(nests, links, leading, count)


def _leading_loops(nest: Nest, links: Sequence[Buffer]) -> list[Var]:
    """The loops that pick a part of every link, such that the other loops stay inside that part."""
    candidates = nest.loops[:-1] if nest.panel else nest.loops
    common: list[Var] | None = None
    for access in (access for access in nest.accesses if access.buffer in links):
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
    return list(dict.fromkeys([*counts, *map(Index.of, small), *(Index.of(shared // n) for n in small)]))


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


def _keeps_tiles(nests: Sequence[Nest], leading: Sequence[Sequence[Var]], count: Index) -> bool:
    for nest, loops in zip(nests, leading, strict=True):
        rows = row_loops(nest) if nest.panel else []
        parts = product(part for var, part in _cut(loops, count) or () if var in rows).estimate()
        if parts > 1 and product(var.extent for var in rows).estimate() < _FEWEST_TILE_ROWS * parts:
            return False
    return True


def _chunked(chain: _Chain, readers: dict[Buffer, list[Nest]]) -> Kernel:
    chunk = Var(chain.count)
    scratch = {}
    for link in chain.links:
        size = link.elements.exact_div(chain.count)
        if size is not None and link.is_movable and all(reader in chain.nests for reader in readers[link]):
            scratch[link] = Buffer(link.dtype, (size,), Role.SCRATCH)

    def private(place: Load) -> Load:
        small = scratch.get(place.buffer)
        start = chunk.index * small.elements if small and chain.count != 1 else Index.of(0)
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

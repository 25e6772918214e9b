"""The blocks and tiles of an attention nest."""

import math
from dataclasses import replace

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.attention import AttentionTiling, fixed_parts
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.expr import Expr, loads
from torchkiln.backend.loop_ir.index import Index, Var, product
from torchkiln.backend.loop_ir.program import Nest
from torchkiln.backend.loop_ir.size_hints import in_case
from torchkiln.backend.target import Target

_KEYS = 64
_VECTORS = 3
_MOST_PANELS = 4
_LARGEST_GROUP = 4
_TASKS_PER_THREAD = 4


def tile_attention(nest: Nest, target: Target) -> Nest:
    attention = nest.attention
    assert attention is not None
    dtype = attention.score.dtype
    lanes = target.vector_bytes // BY_MLIR[dtype].size
    fewest = max(2, lanes // 2)
    *outer, query, column = nest.loops
    if 1 < (query.extent.static or 0) < fewest:
        # A few queries share their keys as the heads of a group do.
        outer, query = [*outer, query], Var(1)
    heads = max(1, in_case("small", product(var.extent for var in outer).estimate))
    panels = math.ceil(query.extent.estimate() / (lanes * _VECTORS))
    blocks = max(math.ceil(panels / _MOST_PANELS), math.ceil(_TASKS_PER_THREAD * target.threads / heads))
    span = _VECTORS * max(1, math.ceil(panels / blocks))

    is_shared = outer and outer[-1] not in attention.key.free | attention.value.free
    sharing = (outer[-1].extent.static or 1) if is_shared else 1
    groups = (n for n in range(_LARGEST_GROUP, 1, -1) if sharing % n == 0 and heads // n >= target.threads)
    group = next(groups, 1)

    # Queries and sums, a block of keys and values, and a block for the scores and each of their tables.
    width = sum(math.ceil((var.extent.static or 0) / lanes) * lanes for var in (attention.feature, column))
    tables = 1 + len(score_tables(nest))
    size = (span * lanes + _KEYS) * (width + 2) + _KEYS * lanes * _VECTORS * tables
    scratch = Buffer(dtype, (Index.of(size),), Role.SCRATCH)
    rows = min(target.registers // (_VECTORS + 1), lanes)
    tiling = AttentionTiling(lanes, rows, _VECTORS, span, _KEYS, group, fewest, scratch)
    return replace(nest, loops=(*outer, query, column), attention=replace(attention, tiling=tiling))


def score_tables(nest: Nest) -> list[Expr]:
    """The parts of the score that are read from squares in memory, which hold a query's keys side by side."""
    assert nest.attention is not None
    both = {nest.loops[-2], *nest.reduced}
    return [part for part in fixed_parts(nest.attention.score) if any(both <= r.free for r in loads([part]))]

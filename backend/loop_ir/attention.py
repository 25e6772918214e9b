"""Attention as one nest: an average of values, weighted by the softmax of the scores."""

from dataclasses import dataclass, replace

from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.expr import Accumulator, Apply, Constant, Expr, Rewriter, is_op, walk
from torchkiln.backend.loop_ir.index import Var

# A score that `is_gentle` multiplies its dot product by no more than this at each step.
_LARGEST_FACTOR = 100
_MOST_STEPS = 6


@dataclass(frozen=True)
class AttentionTiling:
    """How attention is cut up. `scratch` is a thread's working memory.

    From `fewest_queries` up, each lane of a vector is a query. A task is `span` such vectors, and a register
    tile is `rows` by `vectors` of them. With fewer queries the lanes run along a head, and a task is one
    query of each of `group` heads that share their keys. Both take `keys` keys at a time.
    """

    lanes: int
    rows: int
    vectors: int
    span: int
    keys: int
    group: int
    fewest_queries: int
    scratch: Buffer


@dataclass(frozen=True)
class Attention:
    """The body of a nest that reduces over keys. Its last two loops are the query and the value's column.

    `query` times `key` is summed over `feature`. In `score`, accumulator 0 is that dot product. With the
    powers exp(score - the row's maximum), the nest's stores get two accumulators: the sum of each power times
    `value`, and the sum of the powers. A row whose scores are all -inf has powers of zero.
    """

    query: Expr
    key: Expr
    score: Expr
    value: Expr
    feature: Var
    tiling: AttentionTiling | None = None

    @property
    def roots(self) -> list[Expr]:
        return [self.query, self.key, self.score, self.value]

    def rewritten(self, rewriter: Rewriter) -> "Attention":
        query, key, score, value = map(rewriter, self.roots)
        return replace(self, query=query, key=key, score=score, value=value)


def using_accumulator(root: Expr) -> set[Expr]:
    """The expressions under `root` that depend on an accumulator."""
    found: set[Expr] = set()
    for expr in walk([root]):
        if isinstance(expr, Accumulator) or not found.isdisjoint(expr.children):
            found.add(expr)
    return found


def fixed_parts(score: Expr) -> list[Expr]:
    """The largest parts of a score that the dot product has no say in: masks, biases and scales."""
    varying = using_accumulator(score)
    parts = (arg for expr in walk([score]) if expr in varying for arg in expr.args if arg not in varying)
    return list(dict.fromkeys(parts))


def is_gentle(score: Expr) -> bool:
    """Whether a moderate dot product moves the score only moderately, so that it cannot undo a mask."""
    varying = using_accumulator(score)

    def is_gentle_step(step: Apply) -> bool:
        if is_op(step, "arith.mulf", "arith.divf"):
            factor = step.args[1] if step.args[0] in varying or step.op == "arith.divf" else step.args[0]
            return (
                isinstance(factor, Constant) and 1 / _LARGEST_FACTOR <= abs(factor.value) <= _LARGEST_FACTOR
            )
        if is_op(step, "arith.select"):
            return step.args[0] not in varying
        return is_op(step, "arith.addf", "arith.subf", "arith.maximumf", "arith.minimumf", "math.tanh")

    steps = [expr for expr in varying if not isinstance(expr, Accumulator)]
    return len(steps) <= _MOST_STEPS and all(isinstance(s, Apply) and is_gentle_step(s) for s in steps)

"""Direct lowerings to Linalg, one rule for each primitive operation.

A rule is `rule(builder, out, *arguments)`. `out` has the shape and dtype of the first result, and the
arguments are the operation's own, with a `Tensor` for each tensor. It returns a Tensor or several, or raises
`Unsupported`. Tables are keyed by one overload, or by a whole operator where all its overloads fit.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torchkiln._torch.ops import OpOverload
from torchkiln.frontend.lowering.builder import Builder, Tensor
from torchkiln.frontend.lowering.rules import (
    contractions,
    data_sizes,
    factories,
    factorisations,
    gathers,
    grids,
    losses,
    pointwise,
    pooling,
    randomness,
    ranks,
    recurrent,
    reductions,
    resizing,
    scans,
    scatters,
    segments,
    special,
    spectra,
    views,
)
from torchkiln.frontend.lowering.steps import Step, Unsupported, leaves, unbind

Entry = TypeVar("Entry")

RULES: dict[Any, Callable[..., Any]] = {
    **contractions.RULES,
    **data_sizes.RULES,
    **factories.RULES,
    **factorisations.RULES,
    **gathers.RULES,
    **grids.RULES,
    **losses.RULES,
    **pointwise.RULES,
    **pooling.RULES,
    **randomness.RULES,
    **ranks.RULES,
    **recurrent.RULES,
    **reductions.RULES,
    **resizing.RULES,
    **scans.RULES,
    **scatters.RULES,
    **special.RULES,
    **spectra.RULES,
    **segments.RULES,
    **views.RULES,
}

# `out` already has the dtype, and values have no place or layout in memory until the backend gives them one.
_STORAGE_KEYWORDS = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


def find(table: Mapping[Any, Entry], op: OpOverload) -> Entry | None:
    return table.get(op) or table.get(op.overloadpacket)


def rule_for(op: OpOverload) -> Callable[..., Any] | None:
    return find(RULES, op)


def apply_rule(builder: Builder, step: Step, args: dict[str, Any]) -> list[Tensor]:
    """`args` is `step.args` with a Tensor for each value."""
    rule = rule_for(step.op)
    assert rule is not None
    positional, keywords = unbind(step.op, args)
    keywords = {name: value for name, value in keywords.items() if name not in _STORAGE_KEYWORDS}
    returned = rule(builder, step.results[0] if step.results else None, *positional, **keywords)
    results = []
    for found, wanted in zip(leaves(returned), step.results, strict=True):
        sizes = zip(found.shape, wanted.shape, strict=True)
        if any(isinstance(one, int) and isinstance(other, int) and one != other for one, other in sizes):
            raise Unsupported(f"its rule gives shape {found.shape}, not {wanted.shape}")
        results.append(builder.retype(builder.cast(found, wanted.dtype), wanted.shape))
    return results

"""Direct lowerings to Linalg, one rule for each primitive operation.

A rule is `rule(builder, out, *arguments)`. `out` has the shape and dtype of the first result, and the
arguments are the operation's own, with a `Tensor` for each tensor. It returns a Tensor or several, or raises
`Unsupported`. Tables are keyed by one overload, or by a whole operator where all its overloads fit.
"""

from collections.abc import Callable
from typing import Any

from torchkiln._torch.ops import OpOverload
from torchkiln.frontend.lowering.builder.tensors import Builder, Tensor
from torchkiln.frontend.lowering.rules import (
    contractions,
    data_sizes,
    detection,
    factories,
    factorisations,
    finiteness,
    fourier,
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
from torchkiln.frontend.lowering.steps.graph import Step, leaves
from torchkiln.frontend.lowering.steps.operators import find, unbind

_MODULES = (
    *(contractions, data_sizes, factories, factorisations, gathers, grids, losses, pointwise, pooling),
    *(randomness, ranks, recurrent, reductions, resizing, scans, scatters, special, spectra, segments),
    *(detection, finiteness, fourier, views),
)
RULES: dict[Any, Callable[..., Any]] = {
    op: entry for module in _MODULES for op, entry in module.RULES.items()
}

# `out` already has the dtype, and values have no place or layout in memory until the backend gives them one.
_STORAGE_KEYWORDS = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")


def rule_for(op: OpOverload) -> Callable[..., Any] | None:
    return find(RULES, op)


def apply_rule(builder: Builder, step: Step, args: dict[str, Any]) -> list[Tensor]:
    """Emits the step by its direct rule. `args` is `step.args` with a Tensor for each value."""
    rule = rule_for(step.op)
    assert rule is not None
    positional, keywords = unbind(step.op, args)
    keywords = {name: value for name, value in keywords.items() if name not in _STORAGE_KEYWORDS}
    returned = rule(builder, step.results[0] if step.results else None, *positional, **keywords)
    results = []
    for found, wanted in zip(leaves(returned), step.results, strict=True):
        sizes = zip(found.shape, wanted.shape, strict=True)
        differs = any(
            isinstance(one, int) and isinstance(other, int) and one != other for one, other in sizes
        )
        assert not differs, f"the rule of {step.op} gives shape {found.shape}, not {wanted.shape}"
        results.append(builder.retype(builder.cast(found, wanted.dtype), wanted.shape))
    return results

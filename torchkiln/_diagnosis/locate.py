"""Pick the first operation that diverges, and find the cause."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import fx

from torchkiln._diagnosis.minimise import Minimiser, blame
from torchkiln._diagnosis.observe import Observations
from torchkiln._diagnosis.reference import nearer
from torchkiln._diagnosis.report import Blame, Divergence, Error, Place
from torchkiln._parity.subgraph import Subgraph, producer
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.program.program import origin_of

KERNELS_TRIED = 3


@dataclass(frozen=True)
class Finding:
    """A divergence, and the smallest subgraph that reproduces it, if there is one."""

    divergence: Divergence
    subgraph: Subgraph | None = None
    only_when_fused: bool = False


@dataclass(frozen=True)
class _Candidate:
    """A node that may be at fault: the last of `span`.

    It diverges when compiled by itself, as the result of a kernel, or only by accumulated error (drift).
    """

    kind: Literal["isolated", "kernel", "drift"]
    span: Sequence[fx.Node]
    value: torch.Tensor
    error: Error


def location_of(node: fx.Node) -> Place:
    origin = origin_of(producer(node))
    known = {"module": origin.module, "source": origin.source, "file": origin.file, "text": origin.text}
    return Place(node=node.name, op=origin.op, line=origin.line, **known)


def locate(
    observed: Observations, minimiser: Minimiser, model_fails: Callable[[CompileOptions], bool]
) -> Finding | None:
    """Find the first divergence. `model_fails` judges the whole model, where no subgraph reproduces it."""
    reference, candidates = minimiser.reference, _candidates(observed, minimiser)
    if not candidates:
        return None
    # The earliest that fails again when compiled by itself. If none does, the earliest of all.
    reproduced = ((candidate, _reproduce(candidate, minimiser)) for candidate in candidates)
    candidate, smallest = next((found for found in reproduced if found[1]), (candidates[0], []))
    node, value, error = candidate.span[-1], candidate.value, candidate.error
    if smallest and candidate.kind == "kernel":
        node = smallest[-1]
        value = minimiser.run(smallest)[node]
        error = reference.local_error(reference.ancestors([node], smallest), value, minimiser.tolerance)
    computed_from = reference.ancestors([node], smallest or reference.nodes)

    cause: Blame = "rounding"
    step = None
    # A value that passes the default rules, and fails only the user's tolerance, is rounding.
    if candidate.kind != "drift" and reference.local_error(computed_from, value, None).diverges:
        default_rules = dataclasses.replace(minimiser, tolerance=None)
        fails = (lambda options: default_rules.fails(smallest, options)) if smallest else model_fails
        cause, step = blame(fails, minimiser.options)
    divergence = Divergence(
        **dict(location_of(node)),
        error=error,
        nearer_float64=nearer(value, reference.eager[node], reference.exact(computed_from))[2],
        blame=cause,
        step=step,
        kernel=observed.kernels.get(node),
        subgraph=[member.name for member in smallest],
    )
    only_when_fused = (
        candidate.kind != "isolated" and not observed.unfused.errors[candidate.span[-1]].diverges
    )
    return Finding(divergence, minimiser.subgraph(smallest) if smallest else None, only_when_fused)


def _reproduce(candidate: _Candidate, minimiser: Minimiser) -> list[fx.Node]:
    if candidate.kind == "drift":  # No one node is at fault, so the subgraph cannot shrink.
        return list(candidate.span) if minimiser.fails(candidate.span) else []
    return minimiser.smallest(candidate.span)


def _candidates(observed: Observations, minimiser: Minimiser) -> list[_Candidate]:
    """The candidates in graph order. Drift is one only if there is no other, or the user set a tolerance."""
    reference, fused = minimiser.reference, observed.fused.values
    candidates = []
    if node := observed.isolated.first_diverging:
        candidates.append(
            _Candidate("isolated", [node], observed.isolated.values[node], observed.isolated.errors[node])
        )
    for span, error in itertools.islice(reference.wrong_kernels(fused, minimiser.tolerance), KERNELS_TRIED):
        candidates.append(_Candidate("kernel", span, fused[span[-1]], error))
    if minimiser.tolerance or not candidates:
        for compiled in (observed.unfused, observed.fused):
            if node := compiled.first_diverging:
                before = reference.ancestors([node], reference.nodes)
                candidates.append(_Candidate("drift", before, compiled.values[node], compiled.errors[node]))
    return sorted(candidates, key=lambda candidate: reference.nodes.index(candidate.span[-1]))

"""Picks the first operation that diverges, and says why it does."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import fx

from torchkiln._diagnosis.narrowing import Narrower, blame
from torchkiln._diagnosis.observing import Observed
from torchkiln._diagnosis.pieces import Piece, producer
from torchkiln._diagnosis.reference import nearer
from torchkiln._diagnosis.report import Blame, Divergence, Error, Place
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.program.program import origin_of

KERNELS_TRIED = 3


@dataclass(frozen=True)
class Finding:
    """`piece` fails by itself. `hidden` means that exposing every node made the divergence go away."""

    divergence: Divergence
    piece: Piece | None = None
    hidden: bool = False


@dataclass(frozen=True)
class _Suspect:
    """The last of `span` diverges: alone, as the end of a kernel, or only by what it inherits."""

    kind: Literal["alone", "kernel", "drift"]
    span: Sequence[fx.Node]
    value: torch.Tensor
    error: Error


def place_of(node: fx.Node) -> Place:
    origin = origin_of(producer(node))
    known = {"module": origin.module, "source": origin.source, "file": origin.file, "text": origin.text}
    return Place(node=node.name, op=origin.op, line=origin.line, **known)


def locate(
    seen: Observed, narrower: Narrower, whole_fails: Callable[[CompileOptions], bool]
) -> Finding | None:
    """`whole_fails` compiles and judges the whole model, for a fault that no piece of it repeats."""
    reference, suspects = narrower.reference, _suspects(seen, narrower)
    if not suspects:
        return None
    # The earliest that fails again when compiled by itself. If none does, the earliest of all.
    repeated = ((suspect, _repeat(suspect, narrower)) for suspect in suspects)
    suspect, smallest = next((found for found in repeated if found[1]), (suspects[0], []))
    node, value, error = suspect.span[-1], suspect.value, suspect.error
    if smallest and suspect.kind == "kernel":
        node = smallest[-1]
        value = narrower.run(smallest)[node]
        error = reference.added(reference.cone([node], smallest), value, narrower.tolerance)
    computed_from = reference.cone([node], smallest or reference.nodes)

    cause: Blame = "rounding"
    step = None
    # What only the run's own tolerance fails is not wrong.
    if suspect.kind != "drift" and reference.added(computed_from, value, None).diverges:
        usual = dataclasses.replace(narrower, tolerance=None)
        fails = (lambda options: usual.fails(smallest, options)) if smallest else whole_fails
        cause, step = blame(fails, narrower.options)
    divergence = Divergence(
        **dict(place_of(node)),
        error=error,
        nearer_float64=nearer(value, reference.eager[node], reference.exact(computed_from))[2],
        blame=cause,
        step=step,
        kernel=seen.kernels.get(node),
        subgraph=[member.name for member in smallest],
    )
    hidden = suspect.kind != "alone" and not seen.exposed.errors[suspect.span[-1]].diverges
    return Finding(divergence, narrower.piece(smallest) if smallest else None, hidden)


def _repeat(suspect: _Suspect, narrower: Narrower) -> list[fx.Node]:
    if suspect.kind == "drift":  # It has no culprit to narrow down to, and needs all that came before.
        return list(suspect.span) if narrower.fails(suspect.span) else []
    return narrower.smallest(suspect.span)


def _suspects(seen: Observed, narrower: Narrower) -> list[_Suspect]:
    """In the model's order. Mere drift counts if nothing is wrong, or if the run set its own tolerance."""
    reference, stored = narrower.reference, seen.stored.values
    suspects = []
    if node := seen.alone.first_diverging:
        suspects.append(_Suspect("alone", [node], seen.alone.values[node], seen.alone.errors[node]))
    for span, error in itertools.islice(
        reference.wrong_at_boundaries(stored, narrower.tolerance), KERNELS_TRIED
    ):
        suspects.append(_Suspect("kernel", span, stored[span[-1]], error))
    if narrower.tolerance or not suspects:
        for compiled in (seen.exposed, seen.stored):
            if node := compiled.first_diverging:
                before = reference.cone([node], reference.nodes)
                suspects.append(_Suspect("drift", before, compiled.values[node], compiled.errors[node]))
    return sorted(suspects, key=lambda suspect: reference.nodes.index(suspect.span[-1]))

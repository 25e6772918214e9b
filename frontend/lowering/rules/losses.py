"""Connectionist temporal classification, whose loss is a recurrence over time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from torchkiln.frontend.lowering.builder.routine import Routine
from torchkiln.frontend.lowering.builder.scalars import Scalar, where
from torchkiln.frontend.lowering.builder.sizes import require_equal
from torchkiln.frontend.lowering.builder.tensors import Builder, Tensor
from torchkiln.frontend.lowering.rules.gathers import checked_position
from torchkiln.frontend.lowering.rules.scans import log_add_exp
from torchkiln.frontend.lowering.steps.graph import Value

aten = torch.ops.aten


def _ctc_loss(
    b: Builder,
    out: Value,
    scores: Tensor,
    targets: Tensor,
    frames: Tensor,
    lengths: Tensor,
    blank: int,
    *_: Any,
) -> Tensor:
    """One loss for each sample. A state is a place in the target, with blanks around each label."""
    assert out.rank == 1, "its decomposition reduces the losses"
    (longest, samples, classes), room = scores.shape, targets.shape[-1]
    for given in (frames, lengths, targets) if targets.rank == 2 else (frames, lengths):
        require_equal(b, given.shape[0], samples, "ctc_loss got lengths or targets for {0} of {1} samples")
    r, targets = Routine(b), b.never_empty(targets, -1)
    losses, paths = r.zeros([samples], torch.float64), r.scratch([2 * room + 1], torch.float64)
    start = r.variable(0)  # of a sample's labels, where all lie in one row
    with r.kernel(samples) as n:
        length = checked_position(b.load(lengths, [n]), b.scalar(room + 1) - start, "target length")
        duration = checked_position(b.load(frames, [n]), b.scalar(longest + 1), "input length")

        def label(state: Scalar) -> Scalar:
            place = (start + state.maximum(0) / 2).minimum(b.scalar(targets.shape[-1] - 1))
            given = b.load(targets, [n, place][-targets.rank :]).to(torch.int64)
            return checked_position(where((state % 2).eq(1), given, blank), b.scalar(classes), "label")

        def earlier(state: Scalar, allowed: Scalar) -> Scalar:
            return where(allowed & (state >= 0), paths[state.maximum(0)], -math.inf)

        last = length * 2
        with r.for_(0, last + 1) as state:
            paths[state] = where(state.eq(0), b.scalar(0, torch.float64), -math.inf)
        with r.for_(0, duration) as time, r.for_(0, last + 1, backwards=True) as state:
            ways = (
                paths[state],
                earlier(state - 1, state > 0),
                earlier(state - 2, label(state).ne(label(state - 2))),
            )
            score = b.load(scores, [time, n, label(state)]).to(torch.float64)
            paths[state] = functools.reduce(log_add_exp, ways) + score
        losses[n] = -log_add_exp(paths[last], earlier(last - 1, last > 0))
        if targets.rank == 1:
            start.set(start + length)
    return losses.tensor


RULES: dict[Any, Callable[..., Any]] = {aten.ctc_loss.Tensor: _ctc_loss}

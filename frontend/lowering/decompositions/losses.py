"""Losses that PyTorch does not decompose, or decomposes without checking their targets."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchkiln._torch.ops import decomposition_table
from torchkiln.frontend.lowering.decompositions.precision import in_float32

aten = torch.ops.aten

_NONE, _MEAN, _SUM = range(3)


def _ctc_loss(scores: Tensor, targets: Tensor, frames: Any, lengths: Any, *options: Any) -> Any:
    blank, reduction, zero_infinity = options
    if (
        scores.dim() == 3
        and reduction == _NONE
        and not zero_infinity
        and torch.is_tensor(frames)
        and frames.dim() == 1
    ):
        return NotImplemented
    batched, frames, lengths = (
        scores if scores.dim() == 3 else scores[:, None],
        _vector(frames),
        _vector(lengths),
    )
    losses = aten.ctc_loss.Tensor(batched, targets, frames, lengths, blank, _NONE, False)
    if zero_infinity:
        losses = torch.where(losses == torch.inf, 0, losses)
    if reduction == _NONE:
        return losses.reshape(scores.shape[1:-1])
    return losses.sum() if reduction == _SUM else (losses / lengths.clamp(min=1)).mean()


def _vector(numbers: Tensor | Sequence[int]) -> Tensor:
    if isinstance(numbers, Tensor):
        return numbers.flatten()
    return torch.cat([torch.full((1,), number) for number in numbers])


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.sum() if reduction == _SUM else losses.mean()


@in_float32
def _multilabel_margin(x: Tensor, targets: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A row of targets ends at its first -1. PyTorch's decomposition goes on counting after it."""
    scores, rows = torch.atleast_1d(x), torch.atleast_1d(targets)
    ended = (rows == -1).cumsum(-1) > 0
    chosen = scores.gather(-1, torch.where(rows == -1, 0, rows))
    is_target = ((rows[..., None] == torch.arange(scores.shape[-1])) & ~ended[..., None]).any(-2)
    margins = (1 - chosen[..., None] + scores[..., None, :]).relu()
    losses = (
        torch.where(ended[..., None] | is_target[..., None, :], 0, margins).sum((-2, -1)) / scores.shape[-1]
    )
    return _reduced(losses, reduction), is_target.to(x.dtype).reshape(targets.shape)


@in_float32
def _multi_margin(
    x: Tensor, targets: Tensor, power: int, margin: float, weight: Tensor | None, reduction: int
) -> Tensor:
    """Eager leaves out a margin that is NaN, and PyTorch's decomposition does not."""
    scores, chosen = torch.atleast_2d(x), targets.reshape(-1, 1)
    margins = margin - scores.gather(1, chosen) + scores
    terms = margins if power == 1 else margins * margins
    terms = terms if weight is None else terms * weight.flatten()[chosen]
    counted = (margins > 0) & (torch.arange(scores.shape[1]) != chosen)
    return _reduced(torch.where(counted, terms, 0).mean(1).reshape(targets.shape), reduction)


@in_float32
def _hinge_embedding(x: Tensor, target: Tensor, margin: float, reduction: int) -> Tensor:
    """With dynamic sizes PyTorch turns to a decomposition that cannot read `reduction`."""
    losses = torch.where(target != 1, (margin - x).clamp(min=0), 0) + torch.where(target != -1, x, 0)
    return _reduced(losses, reduction)


def _binary_cross_entropy(x: Tensor, target: Tensor, *options: Any) -> Any:
    for name, numbers in (("input", x), ("target", target)):
        valid = ((numbers >= 0) & (numbers <= 1)).all()
        aten._assert_async.msg(valid, f"binary_cross_entropy needs its {name} to lie between 0 and 1")
    return decomposition_table[aten.binary_cross_entropy.default](x, target, *options)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.ctc_loss: _ctc_loss,
    aten.multilabel_margin_loss_forward: _multilabel_margin,
    aten.multilabel_margin_loss: lambda *args: _multilabel_margin(*args)[0],
    aten.hinge_embedding_loss: _hinge_embedding,
    aten.multi_margin_loss: _multi_margin,
    aten.binary_cross_entropy: _binary_cross_entropy,
}

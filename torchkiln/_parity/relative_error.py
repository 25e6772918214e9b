"""The relative L2 error of a call, which a budget bounds."""

import math
from collections.abc import Sequence

import torch

from torchkiln._parity.errors import as_real


def largest_relative_error(compiled: Sequence[torch.Tensor], eager: Sequence[torch.Tensor]) -> float:
    return max((_relative_error(*pair) for pair in float_outputs(compiled, eager)), default=0.0)


def _relative_error(compiled: torch.Tensor | None, eager: torch.Tensor) -> float:
    """As `distance` gives it. A search needs hundreds of large ones, so ordinary float32 takes few passes."""
    if compiled is not None and eager.dtype == torch.float32:
        error, size = (float(each.detach().double().norm()) for each in (compiled - eager, eager))
        if math.isfinite(error) and size:
            return error / size
    return distance(compiled, eager)[0]


def float_outputs(
    compiled: Sequence[torch.Tensor], eager: Sequence[torch.Tensor]
) -> list[tuple[torch.Tensor | None, torch.Tensor]]:
    """Each of eager's float outputs, after the compiled one if that has the same shape and dtype."""
    pairs = []
    for index, theirs in enumerate(eager):
        if as_real(theirs).is_floating_point() and theirs.numel():
            ours = compiled[index] if index < len(compiled) else None
            fits = ours is not None and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            pairs.append((ours if fits else None, theirs))
    return pairs


def distance(compiled: torch.Tensor | None, eager: torch.Tensor) -> tuple[float, float]:
    """The relative L2 error and the cosine similarity. Outputs that cannot be compared give 1 and 0."""
    if compiled is None:
        return 1.0, 0.0
    ours, theirs = (as_real(each.detach()).double().flatten() for each in (compiled, eager))
    finite = ours.isfinite() & theirs.isfinite()
    if not finite.all():
        if not torch.allclose(ours[~finite], theirs[~finite], equal_nan=True):
            return 1.0, 0.0
        ours, theirs = ours[finite], theirs[finite]
    if torch.equal(ours, theirs):
        return 0.0, 1.0
    scale = max(ours.abs().max(), theirs.abs().max())  # so that no square overflows
    ours, theirs = ours / scale, theirs / scale
    if not (ours.norm() and theirs.norm()):
        return 1.0, 0.0
    cosine = (ours / ours.norm()) @ (theirs / theirs.norm())
    return float((ours - theirs).norm() / theirs.norm()), float(cosine.clamp(-1, 1))

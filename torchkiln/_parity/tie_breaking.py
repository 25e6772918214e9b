"""Rules that pick, among the results that PyTorch allows an operation, the one that compiled code gave.

A rule takes the operation's arguments by name, PyTorch's result, and the compiled result (`hint`, by
position in the result). Whatever the hint holds, what a rule returns is a valid result. So a wrong hint
is not followed, and the compiled code then fails parity.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

Arguments = Mapping[str, Any]
Hint = Mapping[int, Tensor]

EQUAL_WITHIN_ULPS = 16  # of the largest eigenvalue or singular value, times the root of their number
ORTHONORMAL_WITHIN = 1e-2


@dataclass(frozen=True)
class TieRule:
    """`parts` are the positions in the result that `follow` reads. A lone tensor is at 0."""

    parts: tuple[int, ...]
    follow: Callable[[Arguments, Any, Hint], Any]


def _ranking(x: Tensor, axis: int, descending: bool, first: Tensor) -> tuple[Tensor, Tensor]:
    """The indices that sort `x`, with ties in the order of `first`, and each element's place in `first`."""
    size = x.shape[axis]
    places = torch.arange(first.shape[axis]).view(-1, *[1] * (x.dim() - axis % x.dim() - 1))
    priority = torch.full(x.shape, size).scatter(axis, first.clamp(0, size - 1), places.expand_as(first))
    order = priority.argsort(dim=axis, stable=True)
    ranks = x.gather(axis, order).argsort(dim=axis, descending=descending, stable=True)
    return order.gather(axis, ranks), priority


def _argsort(given: Arguments, result: Tensor, hint: Hint) -> Tensor:
    return _ranking(given["self"], given["dim"], given["descending"], hint[0])[0]


def _sort(given: Arguments, result: Any, hint: Hint) -> Any:
    indices = _argsort(given, result[1], {0: hint[1]})
    return given["self"].gather(given["dim"], indices), indices


def _topk(given: Arguments, result: Any, hint: Hint) -> Any:
    x, axis = given["self"], given["dim"]
    order, priority = _ranking(x, axis, given["largest"], hint[1])
    indices = order.narrow(axis, 0, given["k"])
    if not given["sorted"]:
        indices = indices.gather(axis, priority.gather(axis, indices).argsort(dim=axis, stable=True))
    return x.gather(axis, indices), indices


def _same(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def _one_element(is_as_good: Callable[[Tensor, int, Tensor, Tensor], Tensor]) -> TieRule:
    """The rule of a reduction that gives one element and its index."""

    def follow(given: Arguments, result: Any, hint: Hint) -> Any:
        x, axis = given["self"], given["dim"]
        values, indices, hinted = (t if given["keepdim"] else t.unsqueeze(axis) for t in (*result, hint[1]))
        hinted = hinted.clamp(0, x.shape[axis] - 1)
        indices = hinted.where(is_as_good(x, axis, x.gather(axis, hinted), values), indices)
        return x.gather(axis, indices).view_as(result[0]), indices.view_as(result[1])

    return TieRule((1,), follow)


def _is_equal(x: Tensor, axis: int, hinted: Tensor, value: Tensor) -> Tensor:
    return _same(hinted, value)


def _is_as_frequent(x: Tensor, axis: int, hinted: Tensor, value: Tensor) -> Tensor:
    counts = [(x == each).sum(axis, keepdim=True) for each in (hinted, value)]
    return _same(hinted, value) | (counts[0] == counts[1])


def _overwrite(writes: Callable[[Arguments, Tensor], tuple[Tensor, Any]]) -> TieRule:
    """The rule of a write through indices: of the values sent to one element, any may stay.

    `writes` takes each element's flat position, and gives those that are written and their values.
    """

    def follow(given: Arguments, result: Tensor, hint: Hint) -> Tensor:
        targets, values = writes(given, torch.arange(result.numel()).view(result.shape))
        values = values.reshape(values.shape[max(0, values.dim() - targets.dim()) :])
        targets, values = targets.flatten(), values.expand(targets.shape).flatten().to(result.dtype)
        hinted = hint[0].take(targets)
        wide = torch.promote_types(result.dtype, torch.float64)
        distance = (values.to(wide) - hinted.to(wide)).abs().nan_to_num(math.inf)
        distance[_same(values, hinted)] = -1
        least = distance.new_full([result.numel()], math.inf).scatter_reduce(0, targets, distance, "amin")
        stays = distance == least[targets]
        return result.flatten().index_put([targets[stays]], values[stays]).view_as(result)

    return TieRule((0,), follow)


def _index_put(given: Arguments, positions: Tensor) -> tuple[Tensor, Tensor]:
    return aten.index(positions, given["indices"]), given["values"]


def _scatter(given: Arguments, positions: Tensor) -> tuple[Tensor, Tensor]:
    index = given["index"]
    return positions.gather(given["dim"], index), given["src"][tuple(map(slice, index.shape))]


def _index_copy(given: Arguments, positions: Tensor) -> tuple[Tensor, Tensor]:
    return positions.index_select(given["dim"], given["index"].view(-1)), given["source"]


def _put(given: Arguments, positions: Tensor) -> tuple[Tensor, Tensor]:
    return positions.take(given["index"]).flatten(), given["source"].flatten()


def _wide(matrix: Tensor) -> Tensor:
    return matrix.to(torch.promote_types(matrix.dtype, torch.float64))


def _resolution(values: Tensor, hint: Hint) -> Tensor:
    """The difference below which two eigenvalues or singular values count as equal."""
    epsilon = torch.finfo(next(iter(hint.values())).dtype).eps
    return EQUAL_WITHIN_ULPS * epsilon * math.sqrt(values.shape[-1]) * values.abs().amax(-1, keepdim=True)


def _are_equal(values: Tensor, hint: Hint) -> Tensor:
    return (values[..., :, None] - values[..., None, :]).abs() <= _resolution(values, hint)[..., None]


def _orthonormalised(candidates: list[Tensor], defaults: list[Tensor]) -> list[Tensor]:
    """Each matrix made exactly orthonormal if all nearly are, and else the defaults."""
    errors = [(each.mH @ each - torch.eye(each.shape[-1])).abs().amax((-2, -1), True) for each in candidates]
    is_valid = (torch.stack(errors) < ORTHONORMAL_WITHIN).all(0)
    chosen = [each.where(is_valid, _wide(other)) for each, other in zip(candidates, defaults, strict=True)]
    factors = [torch.linalg.svd(each, full_matrices=False) for each in chosen]
    return [
        (left @ right).to(other.dtype).where(is_valid, other)
        for (left, _, right), other in zip(factors, defaults, strict=True)
    ]


def _eigh(given: Arguments, result: Any, hint: Hint) -> Any:
    """Project each hinted vector onto the eigenspace of its value."""
    values, vectors = result
    basis = _wide(vectors)
    projected = basis @ (basis.mH @ _wide(hint[1]) * _are_equal(values, hint))
    return values, *_orthonormalised([projected], [vectors])


def _svd(given: Arguments, result: Any, hint: Hint) -> Any:
    """Rotate both bases alike within equal singular values. Vectors outside the range are free."""
    values, count = result[1], result[1].shape[-1]
    bases = {0: result[0], 2: result[2]}
    hinted = {part: _wide(hint[part]) for part in hint}
    in_range = (values > _resolution(values, hint))[..., None, :]
    ranges = {part: _wide(basis[..., :count]) * in_range for part, basis in bases.items()}
    overlaps = torch.stack([ranges[part].mH @ hinted[part][..., :count] for part in hinted])
    rotation = overlaps.mean(0) * _are_equal(values, hint)
    candidates = []
    for part, span in ranges.items():
        vectors, padding = hinted.get(part, _wide(bases[part])), (0, bases[part].shape[-1] - count)
        inside = torch.nn.functional.pad(span @ rotation, padding)
        outside = vectors - span @ (span.mH @ vectors)
        candidates.append(inside.where(torch.nn.functional.pad(in_range, padding), outside))
    left, right = _orthonormalised(candidates, list(bases.values()))
    return left, values, right


def _linalg_svd(given: Arguments, result: Any, hint: Hint) -> Any:
    """The same, for a result that holds V transposed."""
    untransposed = {part: each.mH if part == 2 else each for part, each in hint.items()}
    left, values, right = _svd(given, (*result[:2], result[2].mH), untransposed)
    return left, values, right.mH.resolve_conj()


# max, min, argmax and argmin are absent: PyTorch promises the first index.
RULES: dict[Any, TieRule] = {
    aten.argsort: TieRule((0,), _argsort),
    aten.sort: TieRule((1,), _sort),
    aten.topk: TieRule((1,), _topk),
    **dict.fromkeys((aten.kthvalue, aten.median.dim, aten.nanmedian.dim), _one_element(_is_equal)),
    aten.mode: _one_element(_is_as_frequent),
    aten.index_put: _overwrite(_index_put),
    aten.scatter.src: _overwrite(_scatter),
    aten.index_copy: _overwrite(_index_copy),
    aten.put: _overwrite(_put),
    **dict.fromkeys((aten.linalg_eigh, aten._linalg_eigh), TieRule((1,), _eigh)),
    **dict.fromkeys((aten.linalg_svd, aten._linalg_svd), TieRule((0, 2), _linalg_svd)),
    aten.svd: TieRule((0, 2), _svd),
}


def rule_for(op: Any, given: Arguments) -> TieRule | None:
    """None if PyTorch allows only one result for these arguments."""
    is_specified = given.get("stable") or given.get("accumulate")
    has_no_vectors = given.get("compute_uv") is False or given.get("compute_v") is False
    return None if is_specified or has_no_vectors else RULES.get(op) or RULES.get(op.overloadpacket)

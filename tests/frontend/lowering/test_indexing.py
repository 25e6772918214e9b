import pytest
import torch
import torch.nn.functional as F

from tests.frontend.lowering.against_eager import outcome_of, randint, randn

X = randn(3, 4, 5)
ROWS = torch.tensor([2, 0, 2, -1])
PLACES = randint(0, 4, 2, 6, 5)
IDS, OFFSETS = torch.tensor([1, 3, 3, 0, 2, 1]), torch.tensor([0, 2, 2, 5])


def written(x, rows):
    x = x.clone()
    x[:, 1::2] = 7
    x[0, :, -1] *= 2
    x[x < -1] = 0.5
    x[rows[:2], 1] = x[0, 0].clone()
    x.diagonal(1, 1, 2).zero_()
    return x


def reduced(x, places, source):
    return [
        x.scatter_reduce(1, places, source, how, include_self=own)
        for how, own in (("sum", True), ("prod", False), ("mean", False), ("amax", False), ("amin", True))
    ]


def bags(table, ids, offsets):
    weighted = F.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=ids * 0.5, padding_idx=3)
    return weighted, [F.embedding_bag(ids, table, offsets, mode=mode) for mode in ("mean", "max")]


CASES = {
    "reshapes": (lambda x: (x.flatten(1), x.mT.reshape(6, -1), x[:1, :1, :1].view(()), x[None].squeeze()), X),
    "slices": (lambda x: (x[1], x[:, -3:9], x[..., ::2], x[2:1], x[-1, 1:, -2], x.narrow(2, -2, 2)), X),
    "other_types": (lambda n: (n.mT[1:], n.bool().flatten()[2:9], n.byte().mT, n.half().mT[0]), PLACES),
    "splits": (lambda x: (x.split(3, 2), x.chunk(3, 1), x.unbind(), x.split([1, 3], 1)), X),
    "joins": (
        lambda x, n: (torch.cat([x, x[:0], x]), torch.stack([x, x], -1), torch.cat([x[0, 0], n])),
        X,
        ROWS,
    ),
    "repeats": (lambda x: (x.repeat(2, 1, 2, 3), x[:, :1].expand(2, 3, 4, 5), x.repeat_interleave(2, 1)), X),
    "turns": (lambda x: (x.flip(0, 2), x.roll((1, -7), (0, 2)), x.roll(4), x.diagonal(-1, 2, 0)), X),
    "windows": (
        lambda x: (x.unfold(2, 3, 2), F.unfold(x[None], 2), F.pixel_shuffle(x.transpose(0, 1), 2)),
        X,
    ),
    "pads": (lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("reflect", "replicate", "circular")], X),
    "constant_pads": (lambda x: (F.pad(x, (1, -2, -1, 3), value=2.5), F.pad(x > 0, (1, 0))), X),
    "advanced": (lambda x, i: (x[i], x[:, i[:, None], i], x[i, :, i], x[..., i[:1]]), X, ROWS),
    "gathers": (lambda x, p: (x.gather(1, p), x.index_select(2, p[0, 0]), F.embedding(p, x[0])), X, PLACES),
    "flat_positions": (lambda x, i: (x.take(i), x.put(i, x[0, :, 0], accumulate=True)), X, ROWS),
    "one_hot": (lambda p: F.one_hot(p, 5), PLACES),
    "search": (
        lambda x, e: (torch.bucketize(x, e), torch.searchsorted(e, e, right=True)),
        X,
        X[0, 0].sort()[0],
    ),
    "writes": (written, X, ROWS),
    "repeated_writes": (lambda x, i: x.index_put((i,), x[:1], accumulate=True), X, ROWS),
    "scatters": (
        lambda x, p, s: (x.scatter(1, p, s), x.scatter(1, p, 2), x.scatter_add(1, p, s)),
        X,
        PLACES,
        randn(3, 6, 5),
    ),
    "reducing_scatters": (reduced, X, PLACES, randn(2, 6, 5)),
    "by_index": (lambda x, i: (x.index_add(1, i, x, alpha=2), x.index_fill(2, i, 9)), X, ROWS.abs()),
    "masked_scatter": (lambda x: x.masked_scatter(x > 0, x * 2), X),
    "bags": (bags, X[0], IDS, OFFSETS),
}
outcome = outcome_of(CASES)


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(outcome, name):
    outcome.check(name)

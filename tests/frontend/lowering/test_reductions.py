import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.frontend.lowering.against_eager import INF, NAN, outcome_of, randint, randn

X = randn(2, 6, 5)
TIES = torch.tensor([[1.0, 7, 7, 1, 0], [2, NAN, 9, NAN, 2], [-INF] * 5, [INF, 0, -INF, INF, 3]])
BYTES = randint(0, 256, 3, 7, dtype=torch.uint8)


def with_statistics(layer):
    layer.running_mean.copy_(randn(6))
    layer.running_var.copy_(randn(6).abs() + 0.5)
    return layer


CASES = {
    "sums": (lambda x: (x.sum(), x.sum(1), x.sum((0, -1), keepdim=True), x.prod(2), x.mean((1, 2))), X),
    "long_sum": (lambda x: (x.sum(), x.mean()), torch.full((3_000_000,), 0.1)),
    "half_sums": (lambda x: (x.mean(1), x.sum(1, dtype=torch.float32)), torch.full((2, 9), 1e4).half()),
    "integer_sums": (lambda n: (n.sum(1), n.sum(dtype=torch.uint8), (n > 99).sum(), n.prod(0)), BYTES),
    "empty_sums": (lambda x: (x.sum(0), x.sum(1), x.mean(0), x.prod(), x.any(), x.all(0)), randn(0, 3)),
    "zero_dimensions": (lambda s: (s.sum(-1), s.prod(0), s.argmax(), s.softmax(0), s.cumsum(0)), X[0, 0, 0]),
    "extremes": (lambda x: (x.amax(1), x.amin(0), x.max(), x.max(1), x.min(1, keepdim=True)), TIES),
    "places": (lambda x: (x.argmax(1), x.argmin(1), x.argmax(), x[2:].argmin()), TIES),
    "unsigned_extremes": (lambda n: (n.max(1), n.amin(), (n > 99).amax(0)), BYTES),
    "logic": (lambda x: ((x > 1).any(1), (x > -1).all((0, 2)), x.any()), X),
    "spread": (lambda x: (x.var(1), x.std(), torch.var_mean(x, (0, 2), correction=0)), X + 10),
    "norms": (lambda x: (x.norm(), x.norm(1, 1), F.normalize(x), x.logsumexp(-1)), X),
    "softmax": (lambda x: (x.softmax(-1), x.log_softmax(1), x.softmax(0, torch.float64)), X * 9),
    "softmax_edges": (lambda x: x.softmax(1), TIES),
    "layer_norm": (nn.LayerNorm((6, 5)), X),
    "rms_norm": (nn.RMSNorm(5), X),
    "group_norm": (nn.GroupNorm(2, 6), X),
    "instance_norm": (nn.InstanceNorm1d(6, affine=True), X),
    "batch_norm": (with_statistics(nn.BatchNorm1d(6)), X),
    "batch_statistics": (nn.BatchNorm1d(6, track_running_stats=False), X),
    "weight_norm": (
        lambda v: [torch._weight_norm(v[0, 0], v[1, 0]), torch._weight_norm(v, v[:1, :1], 2)],
        X,
    ),
    "margins": (
        lambda x, y: [F.multi_margin_loss(x, y, 2, 0.5, x[0], reduction=how) for how in ("none", "mean")],
        TIES[:2],
        torch.tensor([1, 2]),
    ),
    "half_norm": (nn.LayerNorm(5).half(), (X * 1000).half()),
    "running": (lambda x: (x.cumsum(1), x.cumprod(-1), (x > 0).cumsum(0), x.logcumsumexp(2)), X),
    "running_extremes": (lambda x: (x.cummax(1), x.cummin(0)), TIES),
    "sort": (lambda x: (x.sort(stable=True), x.sort(dim=0, descending=True, stable=True)), TIES),
    "long_sort": (lambda n: n.sort(stable=True), randint(0, 50, 2, 333)),
    "ranks": (lambda x: (x.topk(2, 1), x.argsort(), x.kthvalue(2), x.median(1), x.median()), X),
}
outcome = outcome_of(CASES)


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(outcome, name):
    outcome.check(name)

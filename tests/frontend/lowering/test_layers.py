import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.frontend.lowering.against_eager import INF, NAN, outcome_of, randint, randn

IMAGE, LINE, VOLUME = randn(2, 4, 9, 8), randn(2, 4, 11), randn(1, 2, 4, 5, 6)
HOLES = torch.tensor([[[[NAN, 1, -INF, -INF], [2, NAN, -INF, -INF], [3, 3, INF, 0], [3, 3, 1, 0]]]])
QUERY, KEY = randn(2, 4, 3, 8), randn(2, 4, 5, 8)
MASK = torch.tensor([[1, 1, 0, 1, 0], [0, 0, 0, 0, 0], [1, 0, 1, 1, 1]], dtype=torch.bool)
attend = F.scaled_dot_product_attention


def resized(mode, **options):
    return lambda x: [
        F.interpolate(x, mode=mode, **size, **options) for size in ({"size": 7}, {"scale_factor": 1.7})
    ]


def sampled(x, grid):
    choices = ("bilinear", "zeros", False), ("nearest", "border", True), ("bicubic", "reflection", False)
    return [F.grid_sample(x, grid, *choice) for choice in choices]


def cases():
    return {
        "products": (
            lambda a, b: (a @ b, a[0] @ b, a @ b[0], a[0, 0] @ b, a @ b[0, :, 0]),
            LINE,
            randn(2, 11, 3),
        ),
        "broadcast_batch": (torch.matmul, randn(2, 1, 3, 4), randn(3, 4, 5)),
        "integer_product": (torch.mm, randint(-(2**30), 2**30, 3, 4), randint(-99, 99, 4, 2)),
        "empty_product": (lambda a: (a @ a.T, a.T @ a), randn(0, 3)),
        "added_products": (
            lambda c, a: (c.addmm(a, a.T, beta=0), a[0, 0].addmm(a, a.T, alpha=2)),
            HOLES[0, 0],
            LINE[0],
        ),
        "pairs_of_rows": (lambda a: (torch.cdist(a, a[0] + 1, 1), a[0, 0, :4].addbmm(a, a.mT)), LINE),
        "bilinear_layer": (nn.Bilinear(11, 8, 3), LINE, IMAGE[:, :, 0]),
        "einsum": (lambda q, k: torch.einsum("bhqd,bhkd->bqhk", q, k), QUERY, KEY),
        "half_linear": (nn.Linear(11, 3).bfloat16(), LINE.bfloat16()),
        "convolution": (nn.Conv2d(4, 5, (3, 2), (2, 3), (1, 2), (2, 1)), IMAGE),
        "uneven_stride": (nn.Conv2d(4, 3, 1, 3, bias=False), IMAGE),
        "same_padding": (nn.Conv2d(4, 3, 3, padding="same", padding_mode="reflect"), IMAGE[0]),
        "grouped": (nn.Conv2d(4, 6, 3, padding=1, groups=2), IMAGE),
        "depthwise": (nn.Conv2d(4, 4, 7, padding=3, groups=4), IMAGE),
        "depth_multiplier": (nn.Conv2d(4, 8, 3, 2, groups=4), IMAGE),
        "line": (nn.Sequential(nn.Conv1d(4, 4, 3, 2, 2), nn.Conv1d(4, 4, 3, groups=4)), LINE),
        "volume": (nn.Conv3d(2, 3, 2, (1, 2, 1), 1), VOLUME),
        "float64_convolution": (nn.Conv1d(4, 2, 3).double(), LINE.double()),
        "transposed": (nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), IMAGE),
        "sparse_transposed": (nn.ConvTranspose1d(4, 2, 2, 4, 3, 1, dilation=2), LINE),
        "max_pool": (lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True), IMAGE),
        "max_pool_edges": (
            lambda x: (F.max_pool2d(x, 2, return_indices=True), F.max_pool2d(x, 3, 2, 1)),
            HOLES,
        ),
        "window_larger_than_the_input": (nn.AvgPool2d(1280, ceil_mode=True), IMAGE),
        "fractional_pools": (
            lambda a, b, draws: (
                F.fractional_max_pool2d(a, (2, 3), (3, 2), None, True, draws[: a.shape[0], : a.shape[1], :2]),
                F.fractional_max_pool3d(b, 2, 2, None, True, draws[: b.shape[0], : b.shape[1]]),
            ),
            IMAGE,
            VOLUME,
            randn(9, 9, 3).sigmoid(),
        ),
        "lanczos": (lambda x: F.interpolate(x, (4, 19), mode="lanczos", antialias=True), IMAGE),
        "other_max_pools": (lambda a, b: (F.max_pool1d(a, 2, dilation=2), F.max_pool3d(b, 2)), LINE, VOLUME),
        "average_pool": (nn.AvgPool2d((3, 2), 2, (1, 0), ceil_mode=True, count_include_pad=False), IMAGE),
        "padded_average": (
            lambda x: (F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 2, divisor_override=3)),
            IMAGE,
        ),
        "adaptive_average": (
            lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (3, 4), (4, 11))],
            IMAGE,
        ),
        "adaptive_max": (nn.AdaptiveMaxPool2d((4, 3), return_indices=True), IMAGE),
        "nearest": (resized("nearest"), IMAGE),
        "doubled": (nn.Upsample(scale_factor=2), IMAGE),
        "nearest_exact": (resized("nearest-exact"), LINE),
        "bilinear": (resized("bilinear"), IMAGE),
        "trilinear": (resized("trilinear", align_corners=True), VOLUME),
        "bicubic": (resized("bicubic"), IMAGE),
        "antialiased": (lambda x: F.interpolate(x, (3, 11), mode="bicubic", antialias=True), IMAGE),
        "grid": (sampled, IMAGE, randn(2, 3, 5, 2)),
        "masked_attention": (attend, QUERY, KEY, KEY.flip(0), MASK),
        "causal_attention": (lambda q, k: attend(q, k, k, is_causal=True, scale=0.3), QUERY, KEY),
        "long_causal_attention": (
            lambda q, k: attend(q, k, -k, is_causal=True),
            randn(1, 400, 2),
            randn(1, 390, 2),
        ),
        "grouped_attention": (lambda q, k: attend(q, k, k, enable_gqa=True), QUERY, KEY[:, :2]),
        "encoder": (nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), KEY[0]),
        "lstm": (nn.LSTM(11, 4, 2, bidirectional=True, proj_size=3), LINE),
        "gru": (nn.GRU(11, 3, batch_first=True, bias=False), LINE[:, :2]),
        "rnn": (nn.RNN(11, 3, nonlinearity="relu"), LINE),
    }


with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    CASES = cases()
outcome = outcome_of(CASES)


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(outcome, name):
    outcome.check(name)

"""Each family of operations at a realistic size: `function, *inputs = OPERATIONS[name]()`."""

import torch
from torch import linalg, nn, rand, randint, randn, special
from torch.nn import functional


def _on(function, *shapes, dtype=torch.float32):
    return lambda: (function, *(randn(shape, dtype=dtype) for shape in shapes))


def _layer(kind, shape, *args, **options):
    return lambda: (kind(*args, **options), randn(shape))


def _resize(shape, **options):
    return _on(lambda x: functional.interpolate(x, **options), shape)


def _edges(function):
    return lambda: (function, randn(20000, 64), randint(20000, (100000,)), randint(20000, (100000,)))


def _by_rows(reduce):
    def function(x, source, target):
        spread = target[:, None].expand(-1, x.shape[1])
        return torch.zeros_like(x).scatter_reduce(0, spread, x[source], reduce, include_self=False)

    return _edges(function)


def _positive_definite(x):
    return x @ x.mT + 8 * torch.eye(x.shape[-1])


def _between_layers(layer):
    return nn.Sequential(nn.Conv2d(64, 32, 1), layer, nn.Conv2d(32, 32, 1))


def _mlp():
    return nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh())


SQUARE, ROWS, MILLION, IMAGE = (2048, 2048), (512, 4096), (1_000_003,), (1, 64, 96, 96)

ORDERINGS = {
    "sort_rows": _on(lambda x: x.sort(-1), (256, 2048)),
    "sort_short_rows": _on(lambda x: x.sort(-1, descending=True), (8192, 24)),
    "sort_columns": _on(lambda x: x.sort(0), (1024, 128)),
    "sort_float64": _on(torch.argsort, (200_000,), dtype=torch.float64),
    "sort_integers": lambda: (torch.sort, randint(50_000, (500_000,))),
    "unique": lambda: (lambda x: x.unique(return_counts=True), randint(5000, (200_000,))),
    "topk_of_vocabulary": _on(lambda x: x.topk(50), (8, 50257)),
    "topk_of_experts": _on(lambda x: x.topk(2), (4096, 16)),
    "topk_of_a_tenth": _on(lambda x: x.topk(100), (256, 1000)),
    "median_rows": _on(lambda x: x.median(-1), (256, 1001)),
    "median_of_all": _on(torch.median, (512, 512)),
    "kthvalue": _on(lambda x: x.kthvalue(100), (256, 1000)),
    "mode": lambda: (torch.mode, randint(20, (512, 256))),
    "nearest_neighbours": _on(
        lambda a, b: torch.cdist(a, b).topk(16, largest=False).values, (1024, 64), (4096, 64)
    ),
}

SEARCHES = {
    "searchsorted": lambda: (torch.searchsorted, randn(10000).sort().values, randn(200_000)),
    "bucketize": lambda: (torch.bucketize, randn(512, 512), torch.linspace(-3, 3, 31)),
    "nonzero": _on(lambda x: (x > 1).nonzero(), (1024, 1024)),
    "masked_select": _on(lambda x: x.masked_select(x > 0), (1024, 1024)),
    "masked_rows": _on(lambda x: x[x[:, 0] > 0], (20000, 64)),
    "masked_scatter": _on(lambda x, y: x.masked_scatter(x > 0, y), (512, 1024), (512, 1024)),
    "repeat_interleave": lambda: (
        lambda x, n: x.repeat_interleave(n, 0),
        randn(2000, 256),
        randint(8, (2000,)),
    ),
}

SCANS = {
    "cumsum_rows": _on(lambda x: x.cumsum(-1), ROWS),
    "cumsum_columns": _on(lambda x: x.cumsum(0), ROWS),
    "cumsum_one_row": _on(lambda x: x.cumsum(0), MILLION),
    "cumsum_of_mask": _on(lambda x: (x > 0).cumsum(-1), (64, 4096)),
    "cumprod": _on(lambda x: x.sigmoid().cumprod(-1), (4096, 64)),
    "cummax": _on(lambda x: x.cummax(-1), (256, 2048)),
    "logcumsumexp": _on(lambda x: x.logcumsumexp(-1), (128, 1024)),
}

INDEXING = {
    "graph_messages": _edges(lambda x, source, target: torch.zeros_like(x).index_add(0, target, x[source])),
    "scatter_sum_of_rows": _by_rows("sum"),
    "scatter_max_of_rows": _by_rows("amax"),
    "scatter_mean_of_rows": _by_rows("mean"),
    "scatter_add": lambda: (
        lambda x, at, y: x.scatter_add(1, at, y),
        *(randn(512, 1024), randint(1024, (512, 1024)), randn(512, 1024)),
    ),
    "index_put": lambda: (
        lambda x, i, j, y: x.index_put((i, j), y, accumulate=True),
        *(randn(512, 512), randint(512, (200_000,)), randint(512, (200_000,)), randn(200_000)),
    ),
    "index_copy": lambda: (
        lambda x, at, y: x.index_copy(0, at, y),
        *(randn(8192, 256), torch.randperm(8192)[:4096], randn(4096, 256)),
    ),
    "bincount": lambda: (torch.bincount, randint(1000, MILLION)),
    "histc": _on(lambda x: x.histc(100, -3, 3), MILLION),
    "gather": lambda: (lambda x, at: x.gather(1, at), randn(512, 1024), randint(1024, (512, 1024))),
    "select_columns": lambda: (lambda x, at: x.index_select(1, at), randn(512, 4096), randint(4096, (1024,))),
    "embedding": lambda: (nn.Embedding(30000, 256), randint(30000, (32, 128))),
    "embedding_bag": lambda: (nn.EmbeddingBag(100_000, 64), randint(100_000, (1024, 20))),
    "one_hot": lambda: (lambda x: functional.one_hot(x, 100), randint(100, (8192,))),
}

REDUCTIONS = {
    "plain_sum": _on(torch.sum, SQUARE),
    "sum_rows": _on(lambda x: x.sum(1), SQUARE),
    "sum_columns": _on(lambda x: x.sum(0), SQUARE),
    "sum_of_three": _on(lambda x: x.sum(-1), (300_000, 3)),
    "sum_of_three_columns": _on(lambda x: x.sum(0), (300_000, 3)),
    "sum_float64": _on(torch.sum, MILLION, dtype=torch.float64),
    "mean_of_channels": _on(lambda x: x.mean((0, 2, 3)), (16, 64, 56, 56)),
    "maximum_of_all": _on(torch.max, SQUARE),
    "variance": _on(torch.var, SQUARE),
    "norm": _on(linalg.vector_norm, SQUARE),
    "dot": _on(torch.dot, MILLION, MILLION),
    "any": _on(lambda x: x.isnan().any(), SQUARE),
    "count": _on(lambda x: (x > 0).sum(), SQUARE),
    "argmax_of_channels": _on(lambda x: x.argmax(1), (1, 21, 256, 256)),
    "argmax_rows": _on(lambda x: x.argmax(-1), (32, 50257)),
    "argmax_of_all": _on(torch.argmax, SQUARE),
    "logsumexp": _on(lambda x: x.logsumexp(-1), ROWS),
    "softmax_rows": _on(lambda x: x.softmax(-1), ROWS),
    "softmax_of_channels": _on(lambda x: x.softmax(1), (1, 21, 256, 256)),
    "cross_entropy": lambda: (functional.cross_entropy, randn(256, 10000), randint(10000, (256,))),
    "layer_norm": _layer(nn.LayerNorm, (8, 256, 768), 768),
    "group_norm": lambda: (nn.Sequential(nn.GroupNorm(32, 320), nn.SiLU()), randn(1, 320, 64, 64)),
    "instance_norm": _layer(nn.InstanceNorm2d, IMAGE, 64),
}

IMAGES = {
    "bilinear_resize": _resize(IMAGE, scale_factor=2.0, mode="bilinear"),
    "bilinear_shrink": _resize((1, 3, 720, 1280), size=(224, 224), mode="bilinear"),
    "bicubic_resize": _resize((1, 3, 256, 256), size=(600, 600), mode="bicubic"),
    "antialiased_resize": _resize((1, 3, 720, 1280), size=(224, 224), mode="bilinear", antialias=True),
    "nearest_resize": _resize(IMAGE, scale_factor=2.0),
    "nearest_uneven": _resize(IMAGE, size=(150, 150)),
    "trilinear_resize": _resize((1, 8, 24, 32, 32), scale_factor=2.0, mode="trilinear"),
    "resize_between_layers": lambda: (_between_layers(nn.UpsamplingBilinear2d(scale_factor=2)), randn(IMAGE)),
    "pad_between_layers": lambda: (_between_layers(nn.ReflectionPad2d(1)), randn(IMAGE)),
    "grid_sample": _on(
        lambda x, grid: functional.grid_sample(x, grid / 2, align_corners=False),
        *((1, 32, 128, 128), (1, 128, 128, 2)),
    ),
    "max_pool": _layer(nn.MaxPool2d, IMAGE, 3, 2, 1),
    "average_pool": _layer(nn.AvgPool2d, IMAGE, 2),
    "adaptive_pool": _layer(nn.AdaptiveAvgPool2d, IMAGE, 7),
    "pixel_shuffle": _layer(nn.PixelShuffle, IMAGE, 2),
    "reflection_pad": _layer(nn.ReflectionPad2d, IMAGE, 3),
    "unfold": _layer(nn.Unfold, (1, 32, 64, 64), 3, padding=1),
    "fold": _layer(nn.Fold, (1, 288, 4096), (64, 64), 3, padding=1),
}

CONTRACTIONS = {
    "conv_transpose": _layer(nn.ConvTranspose2d, (1, 128, 48, 48), 128, 64, 4, 2, 1),
    "conv_transpose_odd": _layer(nn.ConvTranspose2d, (1, 64, 48, 48), 64, 32, 3, 2, 1, 1),
    "conv_transpose_groups": _layer(nn.ConvTranspose2d, IMAGE, 64, 64, 4, 2, 1, groups=64),
    "conv_transpose3d": _layer(nn.ConvTranspose3d, (1, 64, 12, 16, 16), 64, 32, 2, 2),
    "vocoder_upsample": _layer(nn.ConvTranspose1d, (1, 256, 400), 256, 128, 16, 8, 4),
    "conv3d": _layer(nn.Conv3d, (1, 16, 24, 40, 40), 16, 32, 3, padding=1),
    "dilated_conv1d": _layer(nn.Conv1d, (1, 128, 4000), 128, 128, 3, dilation=8, padding=8),
    "depthwise_conv1d": _layer(nn.Conv1d, (1, 256, 1000), 256, 256, 31, padding=15, groups=256),
    "grouped_conv": _layer(nn.Conv2d, (1, 128, 56, 56), 128, 128, 3, padding=1, groups=32),
    "two_activations_matmul": _on(torch.matmul, (1024, 1024), (1024, 1024)),
    "small_batched_matmul": _on(torch.bmm, (4096, 8, 8), (4096, 8, 8)),
    "matrix_times_vector": _on(torch.mv, SQUARE, (2048,)),
    "manhattan_distances": _on(lambda a, b: torch.cdist(a, b, 1), (256, 64), (1024, 64)),
    "float64_mlp": lambda: (_mlp().double(), randn(512, 256).double()),
    "float16_linear": lambda: (nn.Linear(2048, 2048).half(), randn(1, 2048).half()),
    "bfloat16_linear": lambda: (nn.Linear(1024, 1024).bfloat16(), randn(256, 1024).bfloat16()),
    "long_attention": _on(functional.scaled_dot_product_attention, *[(1, 8, 2048, 64)] * 3),
    "long_causal_attention": _on(
        lambda *x: functional.scaled_dot_product_attention(*x, is_causal=True), *[(1, 8, 2048, 64)] * 3
    ),
    "gru_one_stream": _layer(nn.GRU, (1, 200, 80), 80, 256, 2, batch_first=True),
    "lstm_one_stream": _layer(nn.LSTM, (1, 200, 80), 80, 256, batch_first=True),
}

MATRICES = {
    "inverse": _on(lambda x: linalg.inv(_positive_definite(x)), (2048, 4, 4)),
    "cholesky": _on(lambda x: linalg.cholesky(_positive_definite(x)), (64, 32, 32)),
    "solve": _on(lambda x, y: linalg.solve(_positive_definite(x), y), (256, 256), (256, 16)),
    "qr": _on(lambda x: linalg.qr(x).R.abs(), (32, 64, 32)),
    "singular_values": _on(linalg.svdvals, (32, 32, 32)),
    "eigenvalues": _on(lambda x: linalg.eigvalsh(x + x.mT), (2048, 3, 3)),
    "rfft": _on(torch.fft.rfft, (256, 1024)),
}

MOVEMENT = {
    "transpose": _on(lambda x: x.t().contiguous(), SQUARE),
    "concatenate": _on(lambda x, y: torch.cat([x, y], 1), ROWS, (512, 1000)),
    "stack_last": _on(lambda x, y: torch.stack([x, y], -1), MILLION, MILLION),
    "flip": _on(lambda x: x.flip(-1), ROWS),
    "roll": _on(lambda x: x.roll((3, 3), (2, 3)), IMAGE),
    "repeat": _on(lambda x: x.repeat(4, 4), (256, 250)),
    "triangle": _on(torch.tril, (1024, 1024)),
    "image_to_float": lambda: (
        lambda x: x.permute(2, 0, 1).contiguous() / 255,
        randint(256, (720, 1280, 3), dtype=torch.uint8),
    ),
    "mask_logic": lambda: (lambda a, b: a & ~b, rand(SQUARE) > 0.5, rand(SQUARE) > 0.5),
    "to_bfloat16": _on(torch.Tensor.bfloat16, ROWS),
    "integer_division": lambda: (lambda x, y: x // y, randint(10**6, (500_000,)), randint(1, 99, (500_000,))),
}


def _function(function, operands, dtype):
    return lambda: (function, *(rand(256, 1024, dtype=dtype) * 0.98 + 0.01 for _ in range(operands)))


_UNARY = [
    *(torch.exp, torch.log, torch.log2, torch.sin, torch.tan, torch.asin, torch.atan, torch.sinh, torch.tanh),
    *(torch.asinh, torch.erf, torch.erfc, torch.erfinv, torch.lgamma, torch.digamma, special.i0e),
    *(functional.softplus, functional.gelu),
]
_BINARY = [torch.pow, torch.atan2, torch.remainder, torch.hypot]
FUNCTIONS = {
    function.__name__.removeprefix("special_") + suffix: _function(function, operands, dtype)
    for suffix, dtype in (("", torch.float32), ("_float64", torch.float64))
    for operands, functions in ((1, _UNARY), (2, _BINARY))
    for function in functions
}

FAMILIES = {
    "orderings": ORDERINGS,
    "searches": SEARCHES,
    "scans": SCANS,
    "indexing": INDEXING,
    "reductions": REDUCTIONS,
    "images": IMAGES,
    "contractions": CONTRACTIONS,
    "matrices": MATRICES,
    "movement": MOVEMENT,
    "functions": FUNCTIONS,
}
OPERATIONS = {name: case for family in FAMILIES.values() for name, case in family.items()}


def dynamic_axes(x):
    """The first axis and the long ones, but for an image's channels."""
    varying = [n for n, size in enumerate(x.shape) if n == 0 or (size > 8 and (n, x.dim() > 3) != (1, True))]
    return dict.fromkeys(varying, torch.export.Dim.AUTO)

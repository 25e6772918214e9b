"""Small models, each exercising a kind of fault met when compiling PyTorch.

The expected result is always eager PyTorch's. Every call of a case
builds a fresh module and fresh inputs from the same seed. Some cases change
their inputs or buffers, so build one Case for eager and another to compile.
"""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.models import Fn

INF = float("inf")
NAN = float("nan")

CASES = {}  # name -> function returning Case


@dataclass
class Case:
    module: torch.nn.Module
    args: tuple
    dynamic_shapes: object = None
    form: str = "export"  # or "script" (torch.jit.script) or "trace" (torch.jit.trace)


def case(build):
    """Register `build`, seeded, leaving the caller's random state untouched."""

    @functools.wraps(build)
    def seeded() -> Case:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return build()

    CASES[build.__name__] = seeded
    return seeded


@case
def avg_pool_ceil_mode_excludes_padding() -> Case:
    """Edge windows divide by the number of real elements they cover."""
    pool = nn.AvgPool2d((3, 2), 2, (1, 0), ceil_mode=True, count_include_pad=False)
    return Case(pool, (torch.rand(1, 2, 6, 7) + 1,))


@case
def conv_transpose_grouped() -> Case:
    """Groups, stride and output padding combine in a transposed convolution."""
    conv = nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2)
    return Case(conv, (torch.randn(1, 4, 3, 4),))


@case
def interpolate_nearest_fractional_scale() -> Case:
    """Source pixels follow the given scale, not the ratio of rounded sizes."""
    resize = nn.Upsample(scale_factor=(1.7, 0.7), mode="nearest")
    return Case(resize, (torch.arange(35.0).reshape(1, 1, 5, 7),))


@case
def int64_beyond_32_bits() -> Case:
    """Arithmetic on int64 keeps every bit of values past 2**31 and 2**53."""

    def f(t):
        return t + 5_000_000_000, t * 3, t // 1000, t.sum(), t > 2**32

    return Case(Fn(f), (torch.tensor([2**31 + 1, -(2**40) - 7, 2**53 + 1, 9]),))


@case
def uint8_widens_without_sign() -> Case:
    """Bytes of 128 and above stay positive when promoted."""

    def f(pixels, offset):
        return offset - pixels, pixels.float() / 255, pixels > 200

    pixels = torch.tensor([0, 127, 129, 255], dtype=torch.uint8)
    return Case(Fn(f), (pixels, torch.tensor([3, 1, 4, 1], dtype=torch.int32)))


@case
def nan_survives_max_clamp_relu() -> Case:
    """NaN propagates from either operand of maximum, and through clamps."""

    def f(a, b):
        return torch.maximum(a, b), a.clamp(-1, 1), a.relu(), a.amax(1)

    a = torch.tensor([[NAN, 2.0, -3.0], [INF, -INF, 0.5], [-INF, -INF, -INF]])
    b = torch.tensor([[0.0, NAN, 1.0], [1.0, 1.0, NAN], [-INF, 0.0, INF]])
    return Case(Fn(f), (a, b))


@case
def argmax_ties_and_nans() -> Case:
    """The first of equal extremes wins, and the first NaN beats any number."""
    x = torch.tensor([[1.0, 7.0, 7.0, 1.0], [2.0, NAN, 9.0, NAN], [-INF, -INF, -INF, -INF]])
    return Case(Fn(lambda x: (x.argmax(1), x.argmin(1))), (x,))


@case
def attention_fully_masked_row() -> Case:
    """A query that may attend to nothing yields zeros, not NaN."""
    q, k, v = (torch.randn(1, 2, 3, 4) for _ in range(3))
    mask = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 1]], dtype=torch.bool)
    return Case(Fn(F.scaled_dot_product_attention), (q, k, v, mask))


@case
def float64_keeps_precision() -> Case:
    """Scalars applied to float64 are not rounded to float32 on the way."""
    x = 1.1 + 1e-9 * torch.arange(4, dtype=torch.float64)
    return Case(Fn(lambda x: ((x - 1.1) * 1e9, x / 3.0)), (x,))


@case
def float16_linear_and_mean() -> Case:
    """Half-precision intermediates may exceed 65504 when the result does not."""

    def f(x, weight, bias):
        return F.linear(x, weight, bias), x.mean(1)

    x = torch.full((2, 8), 10000.0, dtype=torch.float16)
    weight = torch.ones(3, 8, dtype=torch.float16)
    return Case(Fn(f), (x, weight, torch.full((3,), -40000.0, dtype=torch.float16)))


@case
def empty_tensor_in_and_out() -> Case:
    """Zero-row tensors pass through cat, matmul and sum."""

    def f(past, new, weight):
        return torch.cat([past, new]), past @ weight, past.sum(0)

    return Case(Fn(f), (torch.zeros(0, 3), torch.randn(2, 3), torch.randn(3, 4)))


@case
def zero_dim_reductions() -> Case:
    """A 0-d tensor accepts dim 0 or -1 in reductions and stays 0-d."""
    return Case(Fn(lambda s: (s.sum(-1), s.prod(0), s * 2)), (torch.tensor(-1.75),))


@case
def non_contiguous_inputs() -> Case:
    """Channels-last, transposed, stepped and expanded inputs are read by stride."""

    def f(image, turned, stepped, expanded):
        return image.flatten(1), turned * 2 + stepped - expanded

    image = torch.randn(1, 3, 2, 4).contiguous(memory_format=torch.channels_last)
    stepped = torch.randn(4, 8)[1:, ::2]
    return Case(Fn(f), (image, torch.randn(4, 3).t(), stepped, torch.randn(4).expand(3, 4)))


@case
def dynamic_batch_convnet() -> Case:
    """One compiled convolutional classifier serves any batch size."""
    net = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(), nn.Flatten(), nn.Linear(27, 4))
    net[1].running_mean.normal_()
    net[1].running_var.uniform_(0.5, 2)
    return Case(net.eval(), (torch.randn(3, 2, 5, 5),), ({0: Dim("batch", max=64)},))


@case
def embedding_first_and_last_rows() -> Case:
    """Ids 0 and 6 work; rerun with id 7 or -1, it must raise as eager does."""
    return Case(nn.Embedding(7, 3), (torch.tensor([[0, 6, 6], [3, 0, 1]]),))


@case
def index_put_accumulates_duplicates() -> Case:
    """Updates aimed at the same slot add up."""

    def f(totals, slots, amounts):
        return totals.index_put((slots,), amounts, accumulate=True)

    return Case(Fn(f), (torch.ones(4), torch.tensor([2, 0, 2, 2, 3]), torch.rand(5)))


@case
def boolean_mask_selects_rows() -> Case:
    """The output's length depends on the data."""
    x = torch.tensor([[1.0, 2.0], [-3.0, 4.0], [5.0, -6.0], [-7.0, 8.0]])
    return Case(Fn(lambda x: x[x[:, 0] > 0]), (x,))


@case
def cumsum_of_mask_with_dtype() -> Case:
    """A running count over booleans promotes, by default or to a named dtype."""
    mask = torch.tensor([[1, 1, 0, 1, 1], [0, 0, 1, 0, 1]], dtype=torch.bool)
    return Case(Fn(lambda m: (m.cumsum(1), m.cumsum(-1, dtype=torch.float32))), (mask,))


@case
def stable_sort_ties_and_topk() -> Case:
    """A stable sort keeps tied items in order; topk gives the right values."""

    def f(x):
        values, order = x.sort(dim=1, descending=True, stable=True)
        return values, order, x.topk(3, dim=1).values  # topk's tie order is unspecified

    return Case(Fn(f), (torch.tensor([[2.0, 5, 2, 5, 1], [0.0, 0, -1, 0, 3]]),))


@case
def input_mutated_in_place() -> Case:
    """A write through a view of the input shows in the result and the input."""

    def f(x):
        x[:, 1:].add_(10)
        return x.sum(1)

    return Case(Fn(f), (torch.randn(2, 3),))


@case
def buffer_mutated_each_call() -> Case:
    """The result uses the updated buffer, and the update is not a user output."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.ones(3))

        def forward(self, x):
            self.seen.add_(x.sum(0))
            return x * self.seen

    return Case(M(), (torch.randn(2, 3),))


@case
def non_persistent_buffer() -> Case:
    """A buffer left out of state_dict still reaches the compiled model."""

    class M(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("rates", 0.5 ** torch.arange(3.0), persistent=False)

        def forward(self, t):
            return (t[:, None] * self.rates).cos()

    return Case(M(), (torch.arange(5.0),))


@case
def batch_norm_saved_in_train_mode() -> Case:
    """A model saved without eval() normalises by the batch's own statistics."""
    net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    return Case(net.train(), (torch.randn(6, 3) * 3 + 2,))


@case
def nested_outputs_with_none() -> Case:
    """Dicts, one-element tuples and None keep their place in the result."""

    def f(x):
        return {"score": x.sigmoid(), "cache": ((x + 1,), None), "best": [x.amax(1)]}

    return Case(Fn(f), (torch.randn(2, 3),))


@case
def dict_and_scalar_inputs() -> Case:
    """Dict entries bind by key; int, bool and None arguments act as constants."""

    def f(batch, axis, negate, extra):
        total = (batch["right"] - 2 * batch["left"]).sum(axis)
        total = -total if negate else total
        return total if extra is None else total + extra

    batch = {"right": torch.randn(2, 3), "left": torch.randn(2, 3)}
    return Case(Fn(f), (batch, 1, True, None))


@case
def cond_on_tensor_value() -> Case:
    """torch.cond picks its branch at run time; negate the input for the other."""

    def f(x):
        return torch.cond(x.sum() > 0, lambda t: t.sqrt(), lambda t: t * t, (x,))

    return Case(Fn(f), (torch.rand(2, 3) + 0.1,))


@case
def scripted_branch_on_data() -> Case:
    """The branch follows each call's data; negate the input for the other."""

    class M(nn.Module):
        def forward(self, x):
            if bool(x.mean() > 0):
                return x.log1p()
            return x * 3 - 1

    return Case(M(), (torch.rand(2, 3) + 0.1,), form="script")


@case
def scripted_loop_over_rows() -> Case:
    """A loop carries a tensor and fills a list, once for each input row."""

    class M(nn.Module):
        def forward(self, x):
            state = torch.zeros_like(x[0])
            history = []
            for i in range(x.size(0)):
                state = torch.tanh(0.5 * state + x[i])
                history.append(state)
            return torch.stack(history)

    return Case(M(), (torch.randn(4, 3),), form="script")


@case
def scripted_while_on_data() -> Case:
    """The number of iterations follows each call's data."""

    class M(nn.Module):
        def forward(self, x):
            while bool(x.abs().max() > 1):
                x = x / 2
            return x

    return Case(M(), (torch.tensor([3.0, -20.0, 0.5]),), form="script")


@case
def traced_scalar_constants() -> Case:
    """Python numbers, traced as 0-d 64-bit tensors, leave the result float32."""

    class M(nn.Module):
        def forward(self, x):
            return (x.reshape(x.size(0), -1) - 1) / 6.0 * x.size(1)

    return Case(M(), (torch.randn(2, 3, 2),), form="trace")

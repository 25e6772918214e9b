import pytest
import torch
import torch.nn.functional as F

from tests.frontend.lowering.against_eager import INF, NAN, outcome_of, randn

aten = torch.ops.aten

EDGES = torch.tensor([NAN, INF, -INF, 0.0, -0.0, 1, -1, 0.5, -1.5, 2.5, 1e-3, -7, 30, -100, 3e38])
FINITE = torch.linspace(-6, 6, 37)
COLUMN = EDGES[:-1, None]
WHOLE = torch.tensor([-(2**63) + 1, -(2**40) - 7, -7, -1, 0, 5, 2**31 + 1, 2**53 + 1])
DIVISORS = torch.tensor([[-3], [-1], [2], [2**33]])
BYTES = torch.tensor([0, 1, 44, 127, 128, 200, 255], dtype=torch.uint8)
FLAGS = torch.tensor([True, False, True, False])


def each(*names):
    return lambda *args: [getattr(torch, name)(*args) for name in names]


def signs_of_zero(x):
    return [result.signbit() for result in (x * 0, x + 0, -x, x.abs(), x * 0.0 - 0)]


def fake_quantised(x, scales, zeros):
    shifted = zeros + 0.5
    return (
        aten.fake_quantize_per_tensor_affine_cachemask(x, 0.5, 3, 0, 15),
        torch.fake_quantize_per_tensor_affine(x, scales[1], zeros[1], -8, 7),
        aten.fake_quantize_per_channel_affine_cachemask(x, scales, zeros, 0, -8, 7),
        torch.fake_quantize_per_channel_affine(x.T, scales, shifted, 1, -8, 7),
        torch._fake_quantize_learnable_per_tensor_affine(x, scales[:1], shifted[:1], -8, 7),
        torch._fake_quantize_learnable_per_channel_affine(x, scales, shifted, 0, -8, 7),
    )


TIES = torch.cat([torch.arange(-24, 24) / 4, EDGES]).repeat(2, 1)
QUANTISATION = torch.tensor([0.5, 0.1]), torch.tensor([1, -3], dtype=torch.int32)

CASES = {
    "fake_quantisation": (fake_quantised, TIES, *QUANTISATION),
    "fake_quantisation_of_other_types": (
        lambda x: [torch.fake_quantize_per_tensor_affine(y, 0.1, 3, 0, 255) for y in (x.half(), x.double())],
        TIES,
    ),
    "exponentials": (each("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt"), EDGES),
    "trigonometry": (each("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"), EDGES[:-1]),
    "special": (each("asinh", "acosh", "atanh", "erf", "erfc", "sigmoid", "reciprocal"), EDGES[:-1]),
    "rounding": (each("floor", "ceil", "trunc", "round", "sign", "abs", "neg", "frac"), EDGES),
    "decimals": (lambda x: (x.round(decimals=1), x.round(decimals=-1)), FINITE * 9.13),
    "classes": (each("isnan", "isinf", "isfinite", "signbit", "logical_not", "nan_to_num"), EDGES),
    "arithmetic": (each("add", "sub", "mul", "div", "pow", "atan2", "copysign", "hypot"), COLUMN, EDGES[:-1]),
    "quotients": (each("floor_divide", "remainder", "fmod"), COLUMN, EDGES[:-1]),
    "exact_division": (lambda x: ((x * 49 / 49).floor(), (x / x).floor()), torch.arange(1.0, 200)),
    "comparisons": (each("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_xor"), COLUMN, EDGES),
    "float32_against_a_number": (lambda x: (x == 0.1, x > 0.1), torch.tensor([0.1])),
    "numbers_past_the_type": (lambda n: (n == 300, n > -1, n < 256, n + 300, n.int() < 2**40), BYTES),
    "closeness": (lambda x, y: (x.isclose(y, 0.6), x.isclose(y, equal_nan=True)), COLUMN, EDGES),
    "extremes": (each("maximum", "minimum", "fmax", "fmin"), COLUMN, EDGES),
    "clamps": (lambda x: (x.relu(), x.clamp(-1, 1), x.clamp(min=0), x.clamp(2, 1), F.relu6(x)), EDGES),
    "tensor_bounds": (lambda x, y: (x.clamp(y, y + 1), x.clamp_max(y)), EDGES, COLUMN),
    "no_false_algebra": (lambda x: (x * 0, x - x, x.log().exp(), x.exp().log(), x * torch.zeros(15)), EDGES),
    "signs_of_zero": (signs_of_zero, torch.tensor([0.0, -0.0, -2.0])),
    "numbers": (lambda x: (2 - x, 3 / x, 2**x, x.add(x, alpha=3), x * 1e39, x + 2**40), FINITE),
    "powers": (lambda x: [x**n for n in (2, 3, 0.5, -0.5, -1, -2, 1.7, 0, 1)], EDGES),
    "gelu": (lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")), FINITE),
    "gates": (lambda x: [f(x) for f in (F.silu, F.hardswish, F.hardsigmoid, F.mish, F.softplus)], FINITE),
    "leaks": (
        lambda x: [f(x) for f in (F.leaky_relu, F.rrelu, F.elu, F.selu, F.logsigmoid, F.softsign)],
        FINITE,
    ),
    "selection": (lambda x, m: (torch.where(m, x, 2), x.masked_fill(m, -INF)), randn(3, 4), FLAGS),
    "triangles": (lambda x: (x.tril(), x.triu(1), x.tril(-2)), randn(2, 3, 4)),
    "int64": (lambda n: (n + 5_000_000_000, n * 3, n > 2**32, n.abs(), n.sign(), n / 2, n**3), WHOLE),
    "int64_quotients": (each("floor_divide", "remainder", "fmod"), WHOLE, DIVISORS),
    "truncation": (lambda n, d: n.div(d, rounding_mode="trunc"), WHOLE, DIVISORS),
    "integer_powers": (
        torch.pow,
        torch.tensor([[-2], [-1], [0], [1], [3]]),
        torch.tensor([-3, -2, 0, 5, 70]),
    ),
    "bits": (lambda n, m: (n & m, n | m, n ^ m, ~n, n << 3, n >> 70, n >> 2), WHOLE, DIVISORS),
    "uint8": (lambda n: (n > 200, n + 100, n // 3, n >> 1, n.float(), n.long(), n.clamp(max=130), -n), BYTES),
    "uint8_with_int8": (lambda n, m: (n + m, n < m), BYTES, BYTES.to(torch.int8)),
    "booleans": (
        lambda a, b: (a + b, a * b, ~a, a > b, a.float(), a + 1, a.maximum(b)),
        FLAGS,
        FLAGS[:, None],
    ),
    "casts": (lambda x: [x.to(t) for t in (torch.int8, torch.int32, torch.bool, torch.half)], FINITE * 9),
    "bit_casts_between_widths": (
        lambda x: (x.view(torch.uint8).view(torch.float64), x.view(torch.int16), (x > 0).view(torch.int8)),
        randn(3, 4),
    ),
    "bit_casts": (lambda x: (x.view(torch.int32), x.view(torch.int32).view(torch.float32)), FINITE),
    "float64": (lambda x: ((x - 1.1) * 1e9, x / 3.0, F.gelu(x), x.exp()), FINITE.double() * 1e-9 + 1.1),
    "half_float": (lambda x: (x * 1e5 * 1e-5, x + x, F.gelu(x), x > 0.5, x.double()), FINITE.half()),
    "brain_float": (lambda x: (x * 3, x.sigmoid(), F.silu(x), x.half(), x.long()), FINITE.bfloat16()),
    "zero_dimensions": (lambda s, n: (s * n, s + 1, n > s), torch.tensor(2.5).double(), WHOLE[2:6].int()),
    "nothing": (lambda x, y: (x + y, x.exp()), randn(0, 3), randn(3)),
    "factories": (
        lambda x: (torch.arange(1, 2, 0.3), torch.eye(2, 3), x.new_full((2,), 7), x.new_ones(())),
        BYTES,
    ),
    "spaced": (lambda x: torch.linspace(-1, 2, 37) + x, FINITE),
}
outcome = outcome_of(CASES)


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(outcome, name):
    outcome.check(name)

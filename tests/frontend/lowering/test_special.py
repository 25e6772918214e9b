"""Special functions over wide ranges, against eager in float64 and against mpmath where eager is rough."""

import mpmath
import pytest
import torch
from torch import special

import torchkiln
from tests.frontend.lowering.against_eager import INF, NAN, assert_same, randint
from tests.models import Fn

SIZES = torch.logspace(-9, 2.7, 150, dtype=torch.float64)
LINE = torch.cat([-SIZES, SIZES])
EDGES = torch.tensor([0.0, -0.0, 1, 2, -1, -3, INF, -INF, NAN], dtype=torch.float64)
WITH_EDGES = torch.cat([LINE, EDGES])
FRACTIONS = torch.cat([(-SIZES).exp(), 1 - (-SIZES).exp(), EDGES])
POSITIVE = torch.cat([SIZES[70::3], SIZES.new_tensor([0, -1, 3e4])])

AS_EAGER = {
    "lgamma": (torch.lgamma, WITH_EDGES),
    "digamma": (torch.digamma, WITH_EDGES),
    "polygamma": (lambda x: torch.polygamma(3, x), LINE),
    "zeta": (special.zeta, POSITIVE[:-1, None] / 9 + 1, LINE[::7]),
    "erfinv": (torch.erfinv, torch.cat([FRACTIONS, -FRACTIONS])),
    "ndtri": (special.ndtri, FRACTIONS),
    "erfcx": (special.erfcx, WITH_EDGES),
    "i0": (torch.i0, LINE),
    "i1e": (special.i1e, WITH_EDGES),
    "k1": (special.scaled_modified_bessel_k1, WITH_EDGES),
    "igamma": (torch.igamma, POSITIVE[:, None], POSITIVE),
    "igammac": (torch.igammac, POSITIVE[:, None], POSITIVE),
}
AS_MPMATH = {
    "j0": (special.bessel_j0, mpmath.j0, LINE),
    "j1": (special.bessel_j1, mpmath.j1, LINE),
    "y0": (special.bessel_y0, lambda x: mpmath.bessely(0, x), SIZES[::3]),
    "y1": (special.bessel_y1, lambda x: mpmath.bessely(1, x), SIZES[::3]),
    "airy": (special.airy_ai, mpmath.airyai, LINE[LINE.abs() < 99]),
}


@pytest.fixture(scope="module")
def results():
    functions = {name: case[0] for name, case in (AS_EAGER | AS_MPMATH).items()}
    inputs = {name: [x for x in case if torch.is_tensor(x)] for name, case in (AS_EAGER | AS_MPMATH).items()}
    model = Fn(lambda given: {name: function(*given[name]) for name, function in functions.items()})
    return torchkiln.compile(model, (inputs,))(inputs)


@pytest.mark.parametrize("name", AS_EAGER)
def test_matches_eager(results, name):
    function, *inputs = AS_EAGER[name]
    torch.testing.assert_close(results[name], function(*inputs), rtol=1e-8, atol=1e-14, equal_nan=True)


@pytest.mark.parametrize("name", AS_MPMATH)
def test_matches_mpmath(results, name):
    _, function, x = AS_MPMATH[name]
    expected = x.new_tensor([float(function(each)) for each in x.tolist()])
    torch.testing.assert_close(results[name], expected, rtol=1e-10, atol=2e-11)


def test_functions_of_bits_are_exact():
    def functions(n, *floats):
        return n.gcd(n.T), n.lcm(n.T), [(x.frexp(), x[:, None].nextafter(x)) for x in floats]

    numbers = torch.cat([EDGES, EDGES.new_tensor([5e-324, 1e-40, 6e-8, -0.3, 65504])])
    inputs = randint(-99, 99, 9, 9), numbers, numbers.float(), numbers.half(), numbers.bfloat16()
    actual, expected = torchkiln.compile(Fn(functions), inputs)(*inputs), functions(*inputs)
    assert_same(actual[:2], expected[:2])
    torch.testing.assert_close(actual[2], expected[2], rtol=0, atol=0, equal_nan=True)

"""The vector forms of elementary functions, against values in more precision."""

import functools

import mpmath
import numpy as np
import pytest
import torch

from tests.backend.builds import Function, Lowered, runnable_target
from torchkiln.backend import mlir
from torchkiln.backend.codegen.elementary import EXPANSIONS
from torchkiln.backend.compiler import build
from torchkiln.backend.loop_ir.scalar_ops import LIBM
from torchkiln.backend.options import CompileOptions
from torchkiln.backend.steps import unobserved
from torchkiln.backend.target import TARGETS

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
DTYPES = {"f32": np.float32, "f64": np.float64}


def by_mpmath(function):
    def exact(x):
        if x == 0 or np.isnan(x):
            return np.longdouble(x if function is mpmath.erf or x else 1)
        with mpmath.workdps(24):
            return np.longdouble(str(function(float(np.clip(x, -40, 40)))))

    return np.vectorize(exact, [np.longdouble])


# Each one's definition in extended precision, and its largest error in ULP, for float32 and float64.
UNARY = {
    "exp": (np.exp, 3, 2),
    "exp2": (np.exp2, 3, 2),
    "expm1": (np.expm1, 3, 3),
    "log": (np.log, 2, 2),
    "log2": (np.log2, 2, 2),
    "log10": (np.log10, 1, 1),
    "log1p": (np.log1p, 2, 2),
    "cbrt": (np.cbrt, 2, 2),
    "sin": (np.sin, 3, 3),
    "cos": (np.cos, 3, 3),
    "tan": (np.tan, 4, 4),
    "asin": (np.arcsin, 3, 3),
    "acos": (np.arccos, 2, 2),
    "atan": (np.arctan, 2, 4),
    "sinh": (np.sinh, 3, 3),
    "cosh": (np.cosh, 2, 2),
    "tanh": (np.tanh, 8, 3),
    "asinh": (np.arcsinh, 3, 3),
    "acosh": (np.arccosh, 3, 3),
    "atanh": (np.arctanh, 3, 3),
    "erf": (by_mpmath(mpmath.erf), 8, 3),
    "erfc": (by_mpmath(mpmath.erfc), 6, 6),
}
BINARY = {"math.powf": (np.power, 1, 1), "math.atan2": (np.arctan2, 3, 3), "arith.remf": (np.fmod, 0, 0)}
SPARSELY = 97  # mpmath is slow


def special(dtype):
    limits = np.finfo(dtype)
    ends = [limits.smallest_subnormal, limits.tiny, limits.max, 0, np.inf, np.nan, 0.5, 1, 2, 1 + limits.eps]
    ends += [
        1 - limits.epsneg,
        *np.log(ends[:3], dtype=np.float64)[:, None].__add__([-0.7, -0.01, 0.01, 0.7]).flat,
    ]
    return np.concatenate([ends, np.negative(ends)]).astype(dtype)


@functools.cache
def unary_samples(dtype):
    limits, random = np.finfo(dtype), np.random.default_rng(0)
    reach = -np.log(float(limits.smallest_subnormal))
    sizes = [
        np.exp(random.uniform(-reach, np.log(float(limits.max)), 10_000)),
        *(random.uniform(0, top, 10_000) for top in (1, 2, 7, 30, 1.5 * reach)),
        *(1 + sign * np.geomspace(limits.eps, 1, 2000) for sign in (1, -1)),
        np.geomspace(1, 1e6, 5000).round() * np.pi / 2,
    ]
    x = np.concatenate([special(dtype), *sizes, *map(np.negative, sizes)]).astype(dtype)
    sparse = np.concatenate([np.arange(len(special(dtype))), np.arange(0, len(x), SPARSELY)])
    places = {name: sparse if name.startswith("erf") else np.arange(len(x)) for name in UNARY}
    return x, [(at, UNARY[name][0](x[at].astype(np.longdouble))) for name, at in places.items()]


def evaluate(ops, name, target, *operands):
    kind, same = f"tensor<{len(operands[0])}x{name}>", range(len(operands))
    arguments = ", ".join(f"%x{n}" for n in same)
    results, kinds = ", ".join(f"%{n}" for n in range(len(ops))), ", ".join([kind] * len(ops))
    text = f"func.func @main({', '.join(f'%x{n}: {kind}' for n in same)}) -> ({kinds}) {{"
    text += "".join(f"\n%{n} = {op} {arguments} : {kind}" for n, op in enumerate(ops))
    module = mlir.parse(f"{text}\nreturn {results} : {kinds}\n}}")
    return build(module, CompileOptions(), runnable_target(target), unobserved).bind([], 1)(*operands)


def ulps(got, exact):
    """The largest error. What rounds to infinity or NaN must be met exactly, and so must every sign."""
    rounded = exact.astype(got.dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(rounded[finite]))
    spacing = np.spacing(np.abs(rounded[finite]).clip(max=np.finfo(got.dtype).max / 1.1))
    return float((np.abs(got[finite] - exact[finite]) / spacing).max())


def test_every_function_has_a_vector_form_and_a_bound():
    assert EXPANSIONS.keys() & {*BINARY, *(f"math.{name}" for name in UNARY)} >= LIBM


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", DTYPES)
def test_functions_of_one_number(name, target):
    x, expected = unary_samples(DTYPES[name])
    results = dict(zip(UNARY, evaluate([f"math.{each}" for each in UNARY], name, target, x), strict=True))
    errors = {each: ulps(results[each][at], exact) for each, (at, exact) in zip(UNARY, expected, strict=True)}
    assert {
        each: error for each, error in errors.items() if not error <= UNARY[each][1 + (name == "f64")]
    } == {}
    for each in ("erf", "tanh"):
        assert (np.abs(results[each][np.abs(x) > (20 if name == "f64" else 9.5)]) == 1).all()


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", DTYPES)
def test_functions_of_two_numbers(name, target):
    dtype, random = DTYPES[name], np.random.default_rng(0)
    numbers = [*special(dtype), *range(-23, 24), 2.5, 2**24 - 1, *np.geomspace(1e-3, 1e3, 150)]
    bases = np.exp(random.normal(size=20_000) * np.geomspace(1e-6, 10, 20_000))
    exponents = random.uniform(-1, 1, 20_000) * np.log(float(np.finfo(dtype).max)) / np.log(bases)
    x, y = (
        np.concatenate([grid.ravel(), drawn]).astype(dtype)
        for grid, drawn in zip(np.meshgrid(numbers, numbers), (bases, exponents), strict=True)
    )
    for op, got in zip(BINARY, evaluate(BINARY, name, target, x, y), strict=True):
        exact = BINARY[op][0](x.astype(np.longdouble), y.astype(np.longdouble))
        assert ulps(got, exact) <= BINARY[op][1 + (name == "f64")], op
        if op == "math.powf":
            is_held = exact == exact.astype(dtype)
            np.testing.assert_array_equal(got[is_held], exact[is_held])


@pytest.mark.parametrize("name", DTYPES)
def test_logarithms_of_whole_powers_are_whole(name):
    whole = np.arange(-30, 31).astype(DTYPES[name])
    for op, base in (("math.log10", 10), ("math.log2", 2)):
        powers = np.array([float(mpmath.mpf(base) ** int(n)) for n in whole], whole.dtype)
        np.testing.assert_array_equal(evaluate([op], name, None, powers)[0], whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_value_depends_neither_on_its_neighbours_nor_on_the_schedule(dtype):
    x = torch.linspace(0.1, 9, 4096, dtype=dtype)
    lowered = Lowered(Function(lambda x: [x.sin(), x.cos(), x.pow(x), x.erf(), x.fmod(0.3)]), [x])
    vectors = lowered.build()
    expected = np.array(lowered.run(vectors, [x]))
    np.testing.assert_array_equal(lowered.run(lowered.build(disabled=["vectorise"]), [x]), expected)
    x[::2] = 1e30
    np.testing.assert_array_equal(np.array(lowered.run(vectors, [x]))[:, 1::2], expected[:, 1::2])

"""The vector forms of elementary functions."""

import numpy as np
import pytest
import torch

from tests.backend.builds import Function, Lowered
from torchkiln.backend.target import TARGETS

FUNCTIONS = (torch.exp, torch.erf, torch.tanh, torch.expm1, torch.log, torch.log1p, torch.sin, torch.cos)
MOST_ULPS = (3, 8, 8, 6, 4, 5, 3, 3)
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 1e-30, -3e38, 3e38, 88.72, 88.73, -87.4, -103.9, -104.1]


@pytest.mark.parametrize("target", TARGETS)
def test_accuracy_and_special_values(target):
    tiny = np.geomspace(1e-20, 1, 5000)
    angles = np.geomspace(1, 1e6, 20_000).round() * np.pi / 2
    x = np.concatenate(
        [SPECIAL, np.linspace(-110, 95, 50_001), np.linspace(-10, 10, 200_001), tiny, -tiny, angles]
    )
    x = torch.from_numpy(x.astype(np.float32))
    lowered = Lowered(Function(lambda x: [function(x) for function in FUNCTIONS]), [x])
    executable = lowered.build(target=target)
    assert "llvm.call @expf" not in executable.ir("llvm")
    for function, limit, got in zip(FUNCTIONS, MOST_ULPS, lowered.run(executable, [x]), strict=True):
        exact = function(x.double())
        rounded = exact.float().numpy()
        finite = np.isfinite(rounded)
        np.testing.assert_array_equal(got[~finite], rounded[~finite])
        np.testing.assert_array_equal(np.signbit(got[finite]), np.signbit(rounded[finite]))
        ulps = np.abs(got[finite] - exact.numpy()[finite]) / np.spacing(np.abs(rounded[finite]))
        assert ulps.max() <= limit, function.__name__
        if function in (torch.erf, torch.tanh):
            assert (np.abs(got[x.abs() > 9.5]) == 1).all()


def test_a_value_depends_neither_on_its_neighbours_nor_on_the_schedule():
    x = torch.linspace(0.1, 9, 4096)
    lowered = Lowered(Function(lambda x: [x.sin(), x.cos(), x.pow(x)]), [x])
    vectors = lowered.build()
    expected = np.array(lowered.run(vectors, [x]))
    np.testing.assert_array_equal(lowered.run(lowered.build(disabled=["vectorise"]), [x]), expected)
    x[::2] = 1e30
    np.testing.assert_array_equal(np.array(lowered.run(vectors, [x]))[:, 1::2], expected[:, 1::2])


@pytest.mark.parametrize("target", TARGETS)
def test_powers_are_rounded_from_the_true_value(target):
    numbers = [
        *SPECIAL,
        *range(-11, 12),
        0.5,
        -0.5,
        2.5,
        2**24 - 1,
        1 + 2**-23,
        *np.geomspace(1e-3, 1e3, 300),
    ]
    base, exponent = torch.cartesian_prod(*[torch.tensor(numbers, dtype=torch.float32)] * 2).T.contiguous()
    lowered = Lowered(Function(torch.pow), [base, exponent])
    (got,) = lowered.run(lowered.build(target=target), [base, exponent])
    exact = base.double().pow(exponent.double()).numpy()
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float32)
    is_number = ~np.isnan(exact)
    np.testing.assert_array_equal(np.isnan(got), ~is_number)
    np.testing.assert_array_equal(got[exact == rounded], rounded[exact == rounded])
    assert np.abs(got.view(np.int32).astype(np.int64) - rounded.view(np.int32))[is_number].max() <= 1

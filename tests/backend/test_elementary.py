"""The vector forms of elementary functions."""

import numpy as np
import pytest
import torch

from tests.backend.builds import Function, Lowered
from torchkiln.backend.target import TARGETS

FUNCTIONS = (torch.exp, torch.erf, torch.tanh, torch.expm1, torch.log, torch.log1p)
MOST_ULPS = (3, 8, 8, 6, 4, 5)
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, 1e-30, -3e38, 3e38, 88.72, 88.73, -87.4, -103.9, -104.1]


@pytest.mark.parametrize("target", TARGETS)
def test_accuracy_and_special_values(target):
    tiny = np.geomspace(1e-20, 1, 5000)
    x = np.concatenate([SPECIAL, np.linspace(-110, 95, 50_001), np.linspace(-10, 10, 200_001), tiny, -tiny])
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

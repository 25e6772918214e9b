"""Each schedule, on each target, against the reference pipeline."""

import pytest
import torch

from tests.backend.builds import Lowered, compiled
from tests.backend.layer_families import FAMILIES, check_family
from tests.backend.random_graphs import check_graphs
from torchkiln import TorchKilnError
from torchkiln.backend.options import CompileOptions
from torchkiln.backend.runtime.cpu import missing_features
from torchkiln.backend.target import TARGETS


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_schedule_matches_reference(family):
    assert FAMILIES[family] in check_family(family, 0, TARGETS)


@pytest.mark.parametrize(("turn", "target"), list(enumerate(TARGETS)))
def test_random_graphs_match_eager(turn, target):
    check_graphs(range(8 * turn, 8 * turn + 8), target)


def test_avx512_code_is_made_on_any_host():
    lowered = Lowered(torch.nn.Linear(64, 64), [torch.randn(16, 64)])
    executable = compiled(lowered.text, CompileOptions(target="avx512"))
    assert "vector<16xf32>" in executable.ir("llvm")
    assert (executable.foreign or executable).manifest.level == "x86-64-v4"
    if missing_features("x86-64-v4"):
        with pytest.raises(TorchKilnError, match=r"lacks .*avx512f"):
            executable.foreign.load()

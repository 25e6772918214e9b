import pytest

import torchkiln
from tests.frontend.lowering.architectures import ARCHITECTURES, build


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_passes_parity(name):
    model, inputs = build(name)
    parity = torchkiln.compare(model, example_kwargs=inputs, timing_budget_s=0).parity
    assert parity.verdict == "pass", parity.reason

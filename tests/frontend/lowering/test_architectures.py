import pytest
import torch

import torchkiln
from tests.frontend.lowering.against_eager import randint, randn
from tests.frontend.lowering.architectures import ARCHITECTURES, build


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_passes_parity(name):
    model, inputs = build(name)
    parity = torchkiln.compare(model, example_kwargs=inputs, timing_budget_s=0).parity
    assert parity.verdict == "pass", parity.reason


def test_one_build_of_llama_takes_a_prompt_and_then_a_growing_cache():
    model, inputs = build("llama")
    free = torch.export.Dim.AUTO
    dynamic = {"ids": {1: free}, "keys": [{2: free}], "values": [{2: free}]}
    compiled = torchkiln.compile(model, example_kwargs=inputs, dynamic_shapes=dynamic)
    cache = [randn(2, 1, 1, 8)], [randn(2, 1, 1, 8)]
    for length in (9, 1, 1):
        ids = randint(0, 50, 2, length)
        logits, *following = compiled(ids, *cache)
        torch.testing.assert_close((logits, *following), model(ids, *cache))
        cache = following

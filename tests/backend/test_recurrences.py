"""The loop IR's rarer forms, verified after each rewrite: recurrences, loops of varying length and calls."""

import torch
from torch import nn

from tests.backend.builds import Bundle, Function, Lowered, assert_same


def test_a_recurrence_a_bag_and_a_sort():
    lstm = nn.LSTM(6, 8).requires_grad_(False)
    recurrent = Function(lambda x: recurrent.lstm(x)[0])
    recurrent.lstm = lstm
    bags = Function(
        lambda table, ids: nn.functional.embedding_bag(ids[2:], table, ids[:2]), torch.randn(9, 20)
    )
    module = Bundle([recurrent, bags, Function(lambda x: x.sort().values)])
    inputs = [torch.randn(40, 2, 6), torch.tensor([0, 3, 8, 1, 1, 4, 7]), torch.randn(3, 7)]
    lowered = Lowered(module, inputs)
    executable = lowered.build()
    assert {"recurrence", "rows", "loops"} <= {kernel.kind for kernel in executable.kernels}
    assert_same(lowered.run(executable, inputs), module(*inputs))

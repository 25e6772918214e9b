"""Batch norm in training mode changes its buffers without saying so. Beside a branch or loop, it has to."""

from typing import Any

import torch


def spelled_out(node: Any, inputs: list[Any]) -> list[Any]:
    """Updates the running statistics in the open, and gives the operation's inputs without them."""
    if node.kind() != "aten::batch_norm" or not inputs[5] or inputs[3] is None:
        return inputs
    x, weight, bias, mean, variance, training, momentum, *rest = inputs
    found = torch.var_mean(x, [axis for axis in range(x.dim()) if axis != 1])
    for running, statistic in zip((variance, mean), found, strict=True):
        running.copy_(running * (1 - momentum) + statistic * momentum)
    return [x, weight, bias, None, None, training, momentum, *rest]

"""Makes batch norm's update of its running statistics explicit, which branches and loops need."""

from typing import Any

import torch


def with_explicit_updates(node: Any, inputs: list[Any]) -> list[Any]:
    """Emits the updates as in-place operations, and returns the node's inputs without the statistics."""
    if node.kind() != "aten::batch_norm" or not inputs[5] or inputs[3] is None:
        return inputs
    x, weight, bias, mean, variance, training, momentum, *rest = inputs
    found = torch.var_mean(x, [axis for axis in range(x.dim()) if axis != 1])
    for running, statistic in zip((variance, mean), found, strict=True):
        running.copy_(running * (1 - momentum) + statistic * momentum)
    return [x, weight, bias, None, None, training, momentum, *rest]

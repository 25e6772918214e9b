"""RNN, GRU and LSTM layers."""

from collections.abc import Callable
from typing import Any

from torchkiln.frontend.lowering.decompositions.precision import in_float32
from torchkiln.frontend.program.recurrence import NETWORKS

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {op: in_float32(network) for op, network in NETWORKS.items()}

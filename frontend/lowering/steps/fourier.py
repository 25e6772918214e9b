"""The operator that every FFT is decomposed into, and the choice of its radices."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torchkiln._torch.ops import OpOverload

# The transform along the last axis but one, whose length is the product of `radices`. The last axis holds a
# real part, or both parts. The signal is padded with zeros, and only the first `bins` results are computed.
# A dynamic length is its own only radix.
_library = torch.library.Library("torchkiln", "FRAGMENT")
_library.define(
    "dft(Tensor signal, SymInt[] radices, SymInt bins, int parts, int sign, Scalar scale) -> Tensor"
)
DFT: OpOverload = torch.ops.torchkiln.dft.default

# Costs are in multiply-adds for each complex element. These are the radices of every stage but the first.
_BUTTERFLY_COSTS = {8: 13, 7: 16, 6: 13, 5: 12, 4: 9, 3: 9, 2: 7}
_TILE_COST = 4  # of starting and storing a sum
_LANES = 8


@torch.library.register_fake(DFT, lib=_library)  # type: ignore[untyped-decorator]
def _shape(signal: Tensor, radices: list[Any], bins: Any, parts: int, *_: Any) -> Tensor:
    return signal.new_empty(*signal.shape[:-2], bins, parts)


def stages_cost(radices: tuple[int, ...], filled: float = 1) -> float:
    """The cost for each element, if the share `filled` of the signal's parts is not known to be zero."""

    def idle_lanes(width: int) -> float:
        return math.ceil(width / _LANES) * _LANES / width

    first = radices[0]
    cost = 2 * (2 * first * filled + _TILE_COST) * idle_lanes(2 * first)
    for stage, radix in enumerate(radices[1:], 1):
        cost += _BUTTERFLY_COSTS[radix] * idle_lanes(math.prod(radices[:stage]))
    return cost


@functools.cache
def cheapest_radices(length: int, filled: float = 1) -> tuple[int, ...]:
    options = [
        (*cheapest_radices(length // radix, filled), radix)
        for radix in _BUTTERFLY_COSTS
        if length % radix == 0 and length > radix
    ]
    return min([(length,), *options], key=lambda radices: stages_cost(radices, filled))

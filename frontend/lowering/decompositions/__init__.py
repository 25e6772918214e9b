"""Our own decompositions, written in PyTorch. They go before PyTorch's, which give forms that fuse badly.

One takes the operation's arguments and calls simpler operations on them. It may raise `Unsupported`, or
return NotImplemented to leave the operation to its direct rule or to PyTorch's decomposition.
"""

from collections.abc import Callable
from typing import Any

from torchkiln.frontend.lowering.decompositions import (
    activations,
    bags,
    convolution,
    detection,
    fake_quantise,
    fourier,
    gradients,
    histograms,
    indexing,
    losses,
    matrices,
    normalisation,
    products,
    quantised,
    sampling,
    shapes,
    windows,
)
from torchkiln.frontend.lowering.decompositions.precision import in_float32
from torchkiln.frontend.program.recurrence import NETWORKS

_MODULES = (
    *(activations, bags, convolution, gradients, histograms, indexing, losses, matrices, normalisation),
    *(detection, fake_quantise, products, sampling, shapes),
    *(fourier, quantised, windows),
)
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    op: entry for module in _MODULES for op, entry in module.DECOMPOSITIONS.items()
}
DECOMPOSITIONS.update({op: in_float32(network) for op, network in NETWORKS.items()})

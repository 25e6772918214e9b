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
    gradients,
    histograms,
    indexing,
    losses,
    matrices,
    normalisation,
    products,
    recurrent,
    sampling,
    shapes,
)

DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **activations.DECOMPOSITIONS,
    **bags.DECOMPOSITIONS,
    **convolution.DECOMPOSITIONS,
    **gradients.DECOMPOSITIONS,
    **histograms.DECOMPOSITIONS,
    **indexing.DECOMPOSITIONS,
    **losses.DECOMPOSITIONS,
    **matrices.DECOMPOSITIONS,
    **normalisation.DECOMPOSITIONS,
    **products.DECOMPOSITIONS,
    **recurrent.DECOMPOSITIONS,
    **sampling.DECOMPOSITIONS,
    **shapes.DECOMPOSITIONS,
}

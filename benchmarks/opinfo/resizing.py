"""Other sizes for a sample's inputs, on the axes that were compiled as dynamic."""

from collections.abc import Iterator, Sequence

import torch

from benchmarks.opinfo.samples import copy_of

Axes = list[int]


def resized_inputs(
    inputs: Sequence[torch.Tensor], dynamic: Sequence[Axes], edges: bool
) -> Iterator[list[torch.Tensor]]:
    """Each size grows and shrinks, alone and with the others; with `edges`, to 0 and 1 too.

    Equal sizes change together, since operators usually need them to stay equal.
    """
    sizes = sorted({x.shape[axis] for x, axes in zip(inputs, dynamic, strict=True) for axis in axes} - {0})
    changes = [lambda n: n + 1, lambda n: 2 * n + 15, lambda n: max(n - 1, 2)]
    changes += [lambda n: 2, lambda n: 1, lambda n: 0] if edges else []
    for group in [[size] for size in sizes] + [sizes] * (len(sizes) > 1):
        for change in changes:
            new = {size: change(size) for size in group}
            yield [_resized(x, axes, new) for x, axes in zip(inputs, dynamic, strict=True)]


def _resized(x: torch.Tensor, axes: Axes, new: dict[int, int]) -> torch.Tensor:
    """Repeats the tensor's own elements, which keeps them in the operator's domain."""
    for axis in axes:
        if (size := x.shape[axis]) in new:
            x = x.index_select(axis, torch.arange(new[size]) % size)
            if x.is_floating_point() and new[size] > size:  # Equal rows would make a matrix singular.
                x = x * (1 - torch.rand_like(x) / 2)
    return copy_of(x)

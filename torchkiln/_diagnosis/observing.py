"""The compiled value of each node: with every node exposed, with each alone, and in the real build."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from torchkiln._compiled import CompiledModel, as_array
from torchkiln._diagnosis.pieces import cut, operands, producer
from torchkiln._diagnosis.reference import Reference
from torchkiln._diagnosis.report import Error
from torchkiln._parity.judge import Tolerance
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.program.evaluation import is_random

Tensors = dict[fx.Node, torch.Tensor]


@dataclass
class Compiled:
    """What one build gave, in the model's order."""

    values: Tensors
    judge: Callable[[fx.Node, torch.Tensor], Error]

    @functools.cached_property
    def errors(self) -> dict[fx.Node, Error]:
        return {node: self.judge(node, value) for node, value in self.values.items()}

    @property
    def first_diverging(self) -> fx.Node | None:
        return next((node for node, error in self.errors.items() if error.diverges), None)


@dataclass(frozen=True)
class Observed:
    """`stored` is what the real build wrote between its kernels, and `kernels` names each node's."""

    exposed: Compiled
    alone: Compiled
    stored: Compiled
    kernels: dict[fx.Node, str]


def observe(
    reference: Reference,
    compiled: CompiledModel,
    options: CompileOptions,
    threads: int,
    tolerance: Tolerance | None,
) -> Observed:
    def every_node(isolated: bool) -> Tensors:
        piece = cut(reference.program, reference.eager, reference.nodes, reference.nodes, isolated=isolated)
        return piece.run(options, threads) if reference.nodes else {}

    accumulated = functools.partial(reference.accumulated, tolerance=tolerance)
    owners = {name: kernel.name for kernel in compiled._build.executable.kernels for name in kernel.nodes}
    # The two sides draw different random numbers, so what follows from them can only be compared alone.
    random = {node for node in reference.nodes if is_random(producer(node))}
    after_random = set(random)
    for node in reference.nodes:
        if after_random.intersection(operands(node)):
            after_random.add(node)
    alone = _without(random, every_node(isolated=True))
    return Observed(
        Compiled(_without(after_random, every_node(isolated=False)), accumulated),
        Compiled(alone, lambda node, value: reference.added([node], value, tolerance)),
        Compiled(_without(after_random, _stored(reference, compiled)), accumulated),
        {node: owners[producer(node).name] for node in reference.nodes if producer(node).name in owners},
    )


def _without(nodes: set[fx.Node], values: Tensors) -> Tensors:
    return {node: value for node, value in values.items() if node not in nodes}


def _stored(reference: Reference, compiled: CompiledModel) -> Tensors:
    tensors = (*reference.tensors, *compiled._build.lowered.seeds())
    inputs = [as_array(tensor.contiguous()) for tensor in tensors]
    arrays = {
        name: array for _, values in compiled._instance.trace(*inputs) for name, array in values.items()
    }
    arrays.update(
        zip((node.name for node in reference.program.results), compiled._instance(*inputs), strict=True)
    )
    stored = {node: torch.from_numpy(arrays[node.name]) for node in reference.nodes if node.name in arrays}
    # A node's last reshape or cast may have merged into its reader, and left only an earlier step's value.
    return {
        node: value.view(eager.dtype)
        for node, value in stored.items()
        if (value.shape, value.itemsize) == ((eager := reference.eager[node]).shape, eager.itemsize)
    }

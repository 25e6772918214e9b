"""Collect each node's compiled value from three builds: unfused, isolated and the real one."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from torchkiln._bound import BoundModel
from torchkiln._diagnosis.reference import EagerValues
from torchkiln._diagnosis.report import Error
from torchkiln._parity.judge import Tolerance
from torchkiln._parity.subgraph import extract, operands, producer
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.program.evaluation import is_random

Tensors = dict[fx.Node, torch.Tensor]


@dataclass
class NodeValues:
    """The values that one build gave, in graph order."""

    values: Tensors
    judge: Callable[[fx.Node, torch.Tensor], Error]

    @functools.cached_property
    def errors(self) -> dict[fx.Node, Error]:
        return {node: self.judge(node, value) for node, value in self.values.items()}

    @property
    def first_diverging(self) -> fx.Node | None:
        return next((node for node, error in self.errors.items() if error.diverges), None)


@dataclass(frozen=True)
class Observations:
    """The three builds' values, and the kernel that computes each node in the real one.

    `unfused` makes every node a result. `isolated` also feeds each node eager's values. `fused` is what
    the real build stores between its kernels.
    """

    unfused: NodeValues
    isolated: NodeValues
    fused: NodeValues
    kernels: dict[fx.Node, str]


def observe(
    reference: EagerValues,
    compiled: BoundModel,
    options: CompileOptions,
    threads: int,
    tolerance: Tolerance | None,
) -> Observations:
    def every_node(isolated: bool) -> Tensors:
        subgraph = extract(
            reference.program, reference.eager, reference.nodes, reference.nodes, isolated=isolated
        )
        return subgraph.run(options, threads) if reference.nodes else {}

    accumulated = functools.partial(reference.accumulated, tolerance=tolerance)
    owners = {name: kernel.name for kernel in compiled.build.executable.kernels for name in kernel.nodes}
    # The sides draw different random numbers, so what follows from them is compared only in isolation.
    random = {node for node in reference.nodes if is_random(producer(node))}
    after_random = set(random)
    for node in reference.nodes:
        if after_random.intersection(operands(node)):
            after_random.add(node)
    isolated = _without(random, every_node(isolated=True))
    return Observations(
        NodeValues(_without(after_random, every_node(isolated=False)), accumulated),
        NodeValues(isolated, lambda node, value: reference.local_error([node], value, tolerance)),
        NodeValues(_without(after_random, _fused_values(reference, compiled)), accumulated),
        {node: owners[producer(node).name] for node in reference.nodes if producer(node).name in owners},
    )


def _without(nodes: set[fx.Node], values: Tensors) -> Tensors:
    return {node: value for node, value in values.items() if node not in nodes}


def _fused_values(reference: EagerValues, compiled: BoundModel) -> Tensors:
    arrays = compiled.trace(reference.tensors)
    fused = {node: torch.from_numpy(arrays[node.name]) for node in reference.nodes if node.name in arrays}
    # A node's last reshape or cast may have merged into its reader, and left only an earlier step's value.
    return {
        node: value.view(eager.dtype)
        for node, value in fused.items()
        if (value.shape, value.itemsize) == ((eager := reference.eager[node]).shape, eager.itemsize)
    }

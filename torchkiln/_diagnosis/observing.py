"""The compiled value of each node: with every node exposed, with each alone, and in the real build."""

from dataclasses import dataclass

import torch
from torch import fx

from torchkiln._compiled import CompiledModel, as_array
from torchkiln._diagnosis.pieces import cut, producer
from torchkiln._diagnosis.reference import Reference
from torchkiln.backend.options import Options

Tensors = dict[fx.Node, torch.Tensor]


@dataclass(frozen=True)
class Observed:
    """`stored` is what the real build wrote between its kernels, and `kernels` names each node's."""

    exposed: Tensors
    alone: Tensors
    stored: Tensors
    kernels: dict[fx.Node, str]


def observe(reference: Reference, compiled: CompiledModel, options: Options, threads: int) -> Observed:
    def every_node(isolated: bool) -> Tensors:
        piece = cut(reference.program, reference.eager, reference.nodes, reference.nodes, isolated=isolated)
        return piece.run(options, threads) if reference.nodes else {}

    owners = {name: kernel.name for kernel in compiled._build.executable.kernels for name in kernel.nodes}
    kernels = {node: owners[producer(node).name] for node in reference.nodes if producer(node).name in owners}
    return Observed(every_node(False), every_node(True), _stored(reference, compiled), kernels)


def _stored(reference: Reference, compiled: CompiledModel) -> Tensors:
    arrays = [as_array(tensor.contiguous()) for tensor in reference.tensors]
    named = {node.name: node for node in reference.nodes}
    stored = {}

    def keep(node: fx.Node | None, array: object) -> None:
        value = torch.tensor(array)  # A copy: the workspace is about to be used again.
        if node in reference.eager and node.op == "call_function":
            eager = reference.eager[node]
            if (value.shape, value.itemsize) == (eager.shape, eager.itemsize):
                stored[node] = value.view(eager.dtype)

    for _, values in compiled._instance.trace(*arrays):
        for name, array in values.items():
            keep(named.get(name), array)
    for node, array in zip(reference.program.results, compiled._instance(*arrays), strict=True):
        keep(node, array)
    return stored

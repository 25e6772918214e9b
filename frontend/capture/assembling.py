"""Makes a Program of a normalised graph, by giving it the signature of a call."""

import itertools
from dataclasses import replace

import torch

from torchkiln._errors import TorchKilnError
from torchkiln._torch import pytree
from torchkiln._torch.graphs import EXPORT_LOCK
from torchkiln.frontend.calling.contract import Contract, Tree
from torchkiln.frontend.calling.trees import constant_tree
from torchkiln.frontend.capture.example import ExampleCall
from torchkiln.frontend.capture.small_sizes import SmallSizeCheck
from torchkiln.frontend.normalising.normalise import Normalised, normalise
from torchkiln.frontend.program.binding import Binder, rebuilder
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.signature import Signature
from torchkiln.frontend.program.structure import tree_of
from torchkiln.frontend.tracing import export
from torchkiln.frontend.tracing.export import Trace, Traceable


def assemble(flat: Normalised, result: pytree.TreeSpec, example: ExampleCall) -> Program:
    numbers = itertools.count()
    arguments = (
        Tree(kind="input", index=next(numbers)) if isinstance(leaf, torch.Tensor) else constant_tree(leaf)
        for leaf in example.leaves
    )
    contract = Contract(
        arguments=example.structure.argument_trees(arguments),
        positional=example.structure.positional,
        result=tree_of(result, iter(flat.leaves)),
        inputs=tuple(spec.array_type for spec in flat.inputs),
        mutated=flat.mutated,
        rules=flat.rules,
        small_sizes=None,
        layouts=flat.layouts,
    )
    binder, rebuild = Binder(contract), rebuilder(result, flat.leaves, flat.mutated)
    signature = Signature(flat.inputs, flat.mutated, binder.flatten, rebuild, binder)
    return Program(flat.graph, flat.weights, flat.state, signature)


def traced(traceable: Traceable, example: ExampleCall) -> tuple[Program, Trace]:
    with EXPORT_LOCK:
        trace = export.trace(traceable, example.leaves, example.dims)
        try:
            flat = normalise(trace.program, trace.weights, example.tensor_names, export.PREFIX)
        except TorchKilnError:
            if traceable.call_apart is None:
                raise
            return traced(Traceable(traceable.call_apart, traceable.weights), example)
    program = replace(assemble(flat, trace.result, example), notes=trace.notes)
    if flat.sizes.values:
        # Without the example's own tensors, which may be large.
        hollow = example.with_tensors([torch.empty(0)] * len(flat.inputs))
        program.binder.small_sizes = SmallSizeCheck(program, hollow, flat.sizes)
    return program, trace


def check_call(program: Program, example: ExampleCall) -> None:
    """Raises unless the program is right for the example."""
    call = example.structure.call(example.leaves)
    program.signature.flatten(call.args, call.kwargs)

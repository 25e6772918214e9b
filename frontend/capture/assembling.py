"""Makes a Program of a normalised graph, by giving it the signature of a call."""

import itertools
from dataclasses import replace

import sympy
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
from torchkiln.frontend.program.symbols import expression_of, numbers_in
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
        rules=(*flat.rules, *_derived_sizes_above_one(flat)),
        small_sizes=None,
        layouts=flat.layouts,
    )
    binder, rebuild = Binder(contract), rebuilder(result, flat.leaves, flat.mutated)
    signature = Signature(flat.inputs, flat.mutated, binder.flatten, rebuild, binder)
    return Program(flat.graph, flat.weights, flat.state, signature, layout_reader=flat.layout_reader)


def _derived_sizes_above_one(flat: Normalised) -> list[str]:
    """An axis of one element has no stride to speak of, so there a copy may become a view."""
    values = [node.meta.get("val") for node in flat.graph.nodes if flat.layout_reader]
    sizes = dict.fromkeys(
        map(expression_of, numbers_in([value for value in values if torch.is_tensor(value)]))
    )
    derived = [size for size in sizes if not size.is_Atom and size.free_symbols <= flat.sizes.values.keys()]
    return flat.sizes.rules(sympy.Ne(size, 1, evaluate=False) for size in derived)


def traced(
    traceable: Traceable, example: ExampleCall, *, keep_strides: bool = False
) -> tuple[Program, Trace]:
    # The trace enters the caller's autocast itself, so that the graph records its casts.
    with EXPORT_LOCK, torch.autocast("cpu", enabled=False):
        trace = export.trace(traceable, example.leaves, example.dims, keep_strides=keep_strides)
        try:
            flat = normalise(
                trace.program, trace.weights, example.tensor_names, export.PREFIX, trace.layout_readers
            )
        except TorchKilnError:
            if traceable.call_apart is None:
                raise
            return traced(replace(traceable, call=traceable.call_apart, call_apart=None), example)
    has_gaps = (
        example.tensors[each.input].clone().stride() != example.tensors[each.input].stride()
        for each in flat.layouts
    )
    if not keep_strides and any(has_gaps):
        return traced(traceable, example.static(), keep_strides=True)
    program = replace(assemble(flat, trace.result, example), autocast=traceable.autocast)
    if flat.sizes.values:
        # Without the example's own tensors, which may be large.
        hollow = example.with_tensors([torch.empty(0)] * len(flat.inputs))
        comparisons = None if trace.measures_unused_values or flat.layout_reader else trace.comparisons
        program.binder.small_sizes = SmallSizeCheck(
            program, hollow, flat.sizes, comparisons, lambda small: traced(traceable, small)[0]
        )
    return program, trace


def check_call(program: Program, example: ExampleCall) -> None:
    """Raises unless the program is right for the example."""
    call = example.structure.call(example.leaves)
    program.signature.flatten(call.args, call.kwargs)

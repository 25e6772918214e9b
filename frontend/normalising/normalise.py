"""Turns an ExportedProgram into a Program's graph: flat, functional, with only tensors at its edge."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import fx
from torch.export import ExportedProgram

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.graphs import guards_of, rename_node
from torchkiln._torch.shapes import detect_fake_mode
from torchkiln.frontend.calling.contract import MemoryLayout, Tree
from torchkiln.frontend.calling.trees import constant_tree
from torchkiln.frontend.loading import exported
from torchkiln.frontend.mutation.functional import UntrackedWrite, functionalised_by_pytorch, remove_mutations
from torchkiln.frontend.normalising.copying import Copier, inner_constants, varies
from torchkiln.frontend.normalising.outlining import is_marked, outlined
from torchkiln.frontend.normalising.quantised import resolve_quantised
from torchkiln.frontend.normalising.size_rules import InputSizes, take_conditions
from torchkiln.frontend.normalising.sparse import resolve_sparse
from torchkiln.frontend.normalising.strides import layout_of, resolve_strides
from torchkiln.frontend.normalising.subclasses import resolve_subclasses
from torchkiln.frontend.program.control import bodies_of
from torchkiln.frontend.program.dead_nodes import remove_dead_nodes
from torchkiln.frontend.program.layouts import drop_idle_contiguous, layout_readers, layout_sources
from torchkiln.frontend.program.program import Origin, Weight, origin_of
from torchkiln.frontend.program.signature import InputType
from torchkiln.frontend.program.symbols import expression_of

aten = torch.ops.aten

_NUMBER_TYPES = {torch.SymInt: torch.int64, torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


@dataclass(frozen=True)
class Normalised:
    graph: fx.Graph
    weights: tuple[Weight, ...]
    inputs: tuple[InputType, ...]
    state: tuple[Weight, ...]
    mutated: tuple[int, ...]
    leaves: tuple[Tree, ...]
    sizes: InputSizes
    rules: tuple[str, ...]
    layouts: tuple[MemoryLayout, ...]
    layout_reader: Origin | None  # an operation whose result depends on strides


def normalise(
    program: ExportedProgram,
    weights: Mapping[int, Weight],
    names: Sequence[str],
    prefix: str = "",
    known_readers: Mapping[int, Origin] | None = None,
) -> Normalised:
    """`weights` gives the weights by placeholder index, and `names` names the remaining tensor inputs.

    `known_readers` gives, by an input's index, a line whose result is known to depend on its strides.
    """
    scope = exported.guard_scope(program, weights)
    copy = _Copy(program, prefix)
    readers = {**copy.readers_by_input(weights), **(known_readers or {})}
    drop_idle_contiguous(copy.graph)
    changed = copy.without_mutations()
    if changed is None:
        functional = functionalised_by_pytorch(program)
        copy, changed = _Copy(functional, prefix), {}
        weights = _realigned(weights, program, functional)
    graph, operands, weights = copy.graph, copy.placeholders, {**weights, **copy.constants}
    changed = {**changed, **{operands[index]: value for index, value in copy.changed.items()}}

    inputs = [
        n for i, n in enumerate(operands) if i not in weights and isinstance(n.meta["val"], torch.Tensor)
    ]
    state = {operands[i]: weight for i, weight in weights.items() if operands[i] in changed}
    tensors = [*inputs, *state]
    mutated = tuple(index for index, node in enumerate(tensors) if node in changed)
    leaves = _set_results(
        graph, {changed[node]: index for index, node in enumerate(inputs) if node in changed}
    )
    output = graph.output_node()
    output.args = ((*output.args[0], *(changed[tensors[index]] for index in mutated)),)  # type: ignore[misc]

    sizes = InputSizes([node.meta["val"] for node in inputs])
    rules = (
        *sizes.axis_rules(program.range_constraints),
        *sizes.rules(take_conditions(graph, sizes.values)),
        *sizes.guard_rules(guards_of(program), scope),
    )
    remove_dead_nodes(graph, keep=tensors)
    constant = {operands[i]: w for i, w in weights.items() if operands[i].users and operands[i] not in state}
    constant = resolve_quantised(graph, resolve_subclasses(graph, resolve_sparse(graph, constant)))
    for node in reversed([*constant, *tensors]):
        if (first := next(iter(graph.nodes))) is not node:
            first.prepend(node)
    for node, name in zip(inputs, names, strict=True):
        if node.name != name:
            rename_node(node, name)
        node.target = node.name
    layouts, strided_reader = resolve_strides(graph, inputs, constant | state)
    layouts += [layout_of(index, inputs[index], reader) for index, reader in readers.items() if index >= 0]
    specs = tuple(_spec(name, node.meta["val"]) for name, node in zip(names, inputs, strict=True))
    return Normalised(
        graph,
        tuple(constant.values()),
        specs,
        tuple(state.values()),
        mutated,
        leaves,
        sizes,
        tuple(dict.fromkeys(rules)),
        tuple(layouts),
        next(iter(readers.values()), strided_reader),
    )


class _Copy:
    """The program's graph, with the model's results alone."""

    def __init__(self, program: ExportedProgram, prefix: str) -> None:
        copier = Copier(fx.Graph(), prefix)
        self.graph = copier.graph
        self.placeholders = [copier.add(node, {}) for node in program.graph.find_nodes(op="placeholder")]
        operands = [new if varies(new.meta["val"]) else new.meta["val"] for new in self.placeholders]
        self.constants: dict[int, Weight] = {}
        for tensor, fake in inner_constants(program.graph_module):
            index = len(self.placeholders)
            self.constants[index] = Weight(f"constant_{index}", partial(torch.detach, tensor))
            self.placeholders.append(copier.placeholder(fake))
            copier.constants[id(tensor)] = self.placeholders[-1]
        results = copier.inline(program.graph_module, operands)
        returned, changed = exported.result_roles(program)
        self.changed = {operand: results[result] for result, operand in changed.items()}
        self.graph.output(tuple(results[index] for index in returned))
        self._needs_retracing, self._is_marked = bool(copier.unresolved), is_marked(self.graph)
        if self._is_marked:
            self.graph = outlined(self.graph)
            self.placeholders = [node for node in self.graph.nodes if node.op == "placeholder"]

    def readers_by_input(self, weights: Container[int]) -> dict[int, Origin]:
        """By an input's index, or -1 for a weight, an operation that depends on its strides."""
        tensors = [
            n for i, n in enumerate(self.placeholders) if i not in weights and torch.is_tensor(n.meta["val"])
        ]
        readers = [(node, node) for node in layout_readers(self.graph)]
        for outer in self.graph.nodes:
            readers += [(outer, node) for graph in _inner_graphs(outer) for node in layout_readers(graph)]
        return {
            tensors.index(source) if source in tensors else -1: origin_of(reader)
            for outer, reader in readers
            for source in layout_sources(outer.all_input_nodes)
        }

    def without_mutations(self) -> Mapping[fx.Node, fx.Node] | None:
        """The last value of each changed placeholder, or None if PyTorch has to do this."""
        try:
            return None if self._needs_retracing else remove_mutations(self.graph)
        except UntrackedWrite as error:
            if not self._is_marked:
                return None
            raise TorchKilnError(
                f"{origin_of(error.node)} changes a tensor in place, and what else shares its memory "
                "depends on a branch or loop.",
                code=Code.UNSUPPORTED_OPERATION,
                hint="Use the operation that makes a new tensor, as in `x = x + 1` for `x += 1`.",
            ) from None


def _inner_graphs(node: fx.Node) -> Iterator[fx.Graph]:
    for body in bodies_of(node):
        yield body.graph
        for inner in body.graph.nodes:
            yield from _inner_graphs(inner)


def _realigned(
    weights: Mapping[int, Weight], old: ExportedProgram, new: ExportedProgram
) -> dict[int, Weight]:
    """Tracing again may add constants, and so move the placeholders."""

    def keys(program: ExportedProgram) -> list[str | int]:
        specs = program.graph_signature.input_specs
        return [spec.target or index - len(specs) for index, spec in enumerate(specs)]

    known = {key: weights[index] for index, key in enumerate(keys(old)) if index in weights}
    return exported.weights_of(new) | {
        index: known[key] for index, key in enumerate(keys(new)) if key in known
    }


def _set_results(graph: fx.Graph, changed_inputs: Mapping[fx.Node, int]) -> tuple[Tree, ...]:
    output = graph.output_node()
    results: dict[fx.Node, int] = {}
    leaves = []
    for value in output.args[0]:  # type: ignore[union-attr]
        if isinstance(value, fx.Node) and not varies(value.meta["val"]):
            value = value.meta["val"]
        if not isinstance(value, fx.Node):
            leaves.append(constant_tree(value))
            continue
        dtype = _NUMBER_TYPES.get(type(value.meta["val"]))
        if dtype is not None:
            with graph.inserting_before(output):
                number, value = (
                    value,
                    graph.call_function(aten.scalar_tensor.default, (value,), {"dtype": dtype}),
                )
            with detect_fake_mode([node.meta.get("val") for node in graph.nodes]):  # type: ignore[union-attr]
                value.meta = {"val": torch.empty((), dtype=dtype), "origin": number.meta["origin"]}
        index = results.setdefault(value, len(results))
        if value in changed_inputs:
            leaves.append(Tree(kind="input", index=changed_inputs[value]))
        else:
            leaves.append(Tree(kind="result" if dtype is None else "number", index=index))
    output.args = (tuple(results),)
    return tuple(leaves)


def _spec(name: str, value: torch.Tensor) -> InputType:
    sizes = map(expression_of, value.shape)
    return InputType(name, value.dtype, tuple(int(size) if size.is_number else str(size) for size in sizes))

"""Extract a subgraph of a program, with eager's values as its inputs, and compile it."""

import functools
import io
import operator
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from torchkiln._bound import BoundModel
from torchkiln._build import Build, compile_lowered, lower_program
from torchkiln._torch import pytree
from torchkiln._torch.graphs import EXPORT_LOCK
from torchkiln._torch.shapes import FakeTensorMode
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.program.control import bodies_of
from torchkiln.frontend.program.origins import annotation
from torchkiln.frontend.program.program import Program, origin_of
from torchkiln.frontend.program.signature import InputType, Signature
from torchkiln.frontend.program.symbols import from_data, symbols_in

Values = Mapping[fx.Node, Any]


@dataclass(frozen=True)
class Subgraph:
    """A part of a program with its inputs. `results` are the original nodes whose values it gives."""

    program: Program
    inputs: tuple[torch.Tensor, ...]
    results: tuple[fx.Node, ...]

    def compiled(self, options: CompileOptions, threads: int) -> BoundModel:
        lowered = lower_program(self.program, options)
        return BoundModel(Build(self.program, lowered, compile_lowered(lowered, options), (), ()), threads)

    def run(self, options: CompileOptions, threads: int) -> dict[fx.Node, torch.Tensor]:
        return dict(zip(self.results, self.compiled(options, threads)(*self.inputs), strict=True))

    @property
    def is_exportable(self) -> bool:
        return not any(map(bodies_of, self.program.graph.nodes))

    def exported(self, extra_files: dict[str, str]) -> bytes:
        """As a `torch.export` archive, in which each operation keeps its module path and source line."""
        graph, root = fx.Graph(), torch.nn.Module()
        copies: dict[fx.Node, fx.Node] = {}
        for node, weight in zip(self.program.placeholders, self.program.weights, strict=False):
            root.register_buffer(node.name, weight.read().detach().clone())
            copies[node] = graph.get_attr(node.name)
        for node in self.program.graph.nodes:
            if node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {"custom": annotation(origin_of(node))}
        stream = io.BytesIO()
        with EXPORT_LOCK, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            inputs = tuple(tensor.clone(memory_format=torch.contiguous_format) for tensor in self.inputs)
            exported = torch.export.export(fx.GraphModule(root, graph), inputs)
            torch.export.save(exported, stream, extra_files=extra_files)
        return stream.getvalue()


def producer(node: fx.Node) -> fx.Node:
    """The operation behind a tensor, which may be one of several that it gives."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def operands(node: fx.Node) -> list[fx.Node]:
    return producer(node).all_input_nodes


def ancestors(
    nodes: Sequence[fx.Node], ends: Collection[fx.Node], within: Collection[fx.Node]
) -> list[fx.Node]:
    """`ends` and the nodes of `within` that they depend on, in the order of `nodes`."""
    inside, needed = set(within), set(ends)
    for node in reversed(nodes):
        if node in needed:
            needed.update(inside.intersection(operands(node)))
    return [node for node in nodes if node in needed]


def _sized_by_data(node: fx.Node) -> bool:
    """Whether the node's sizes depend on data. It must then be fed eager's values, to get eager's sizes."""
    given = [source.meta.get("val") for source in node.all_input_nodes]
    return any(map(from_data, symbols_in(node.meta.get("val")) - symbols_in(given)))


def extract(
    program: Program,
    values: Values,
    nodes: Iterable[fx.Node],
    results: Sequence[fx.Node],
    *,
    isolated: bool = False,
) -> Subgraph:
    """The subgraph of `nodes`, at the sizes in `values`. If `isolated`, none feeds another."""
    graph, fake = fx.Graph(), FakeTensorMode()
    weights = dict(zip(program.placeholders, program.weights, strict=False))
    fed: dict[fx.Node, fx.Node] = {}
    computed: dict[fx.Node, fx.Node] = {}

    def add(kind: str, source: fx.Node, name: str, args: Any = (), kwargs: Any = None) -> fx.Node:
        new = graph.create_node(kind, source.meta.get("operator", source.target), args, kwargs, name)
        with fake:
            value = pytree.tree_map_only(
                torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype), values[source]
            )
        new.meta = {"val": value, "origin": origin_of(source)}
        return new

    def operand(user: fx.Node, source: fx.Node) -> Any:
        if source in computed and not (
            (isolated or _sized_by_data(user)) and torch.is_tensor(values[source])
        ):
            return computed[source]
        if not torch.is_tensor(values[source]):
            return values[source]
        if source not in fed:
            fed[source] = graph.placeholder(
                source.name if source.op == "placeholder" else f"eager_{source.name}"
            )
            with fake:
                fed[source].meta["val"] = torch.empty(values[source].shape, dtype=values[source].dtype)
        return fed[source]

    for node in nodes:
        for step in dict.fromkeys((producer(node), node)):
            if step not in computed:
                computed[step] = add(
                    step.op,
                    step,
                    step.name,
                    *fx.map_arg((step.args, step.kwargs), functools.partial(operand, step)),
                )
    graph.output(tuple(computed[node] for node in results))

    constant = [source for source in fed if source in weights]
    inputs = [source for source in fed if source not in weights]
    for source in reversed([*constant, *inputs]):
        fed[source].target = fed[source].name
        if (first := next(iter(graph.nodes))) is not fed[source]:
            first.prepend(fed[source])
    specs = tuple(InputType(fed[s].name, values[s].dtype, tuple(values[s].shape)) for s in inputs)
    signature = Signature(specs, (), lambda args, kwargs: args, lambda results, tensors: results)
    subgraph = Program(graph, tuple(weights[source] for source in constant), (), signature)
    return Subgraph(subgraph, tuple(values[source] for source in inputs), tuple(results))

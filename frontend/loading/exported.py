"""Reads the parts of an ExportedProgram, and runs it without the cost of `ExportedProgram.module()`."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from torchkiln._errors import Code, TorchKilnError, bad_input
from torchkiln.frontend.calling.record import Record
from torchkiln.frontend.loading.model import Argument, Model
from torchkiln.frontend.program.origins import attributed_to, recorded_origin
from torchkiln.frontend.program.program import Weight
from torchkiln.frontend.program.structure import Call, CallStructure

_WEIGHT_KINDS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def structure_of(program: ExportedProgram) -> CallStructure:
    signature = program.module_call_graph[0].signature
    assert signature is not None
    positional, keyword = signature.in_spec.children()
    count = positional.num_children
    names = (signature.forward_arg_names or [f"args_{index}" for index in range(count)])[:count]
    specs = dict(zip([*names, *keyword.context], [*positional.children(), *keyword.children()], strict=True))
    return CallStructure(specs, tuple(specs), count)


def user_values(program: ExportedProgram) -> list[Any]:
    """For each leaf of a call: a fake tensor, a symbolic number, or the constant that was built in."""
    placeholders = zip(
        program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs, strict=True
    )
    return [node.meta["val"] for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]


def weights_of(program: ExportedProgram) -> dict[int, Weight]:
    """By placeholder index."""
    weights = {}
    for index, spec in enumerate(program.graph_signature.input_specs):
        if spec.kind in _WEIGHT_KINDS:
            assert spec.target is not None
            table = program.state_dict if spec.target in program.state_dict else program.constants
            weights[index] = Weight(spec.target, partial(operator.getitem, table, spec.target))  # type: ignore[arg-type]
        elif spec.kind != InputKind.USER_INPUT:
            raise TorchKilnError(
                f"The model uses a custom object or an operation with side effects ('{spec.arg.name}').",
                code=Code.UNSUPPORTED_OPERATION,
                hint="Only operations on tensors compile. Custom classes do not.",
            )
    return weights


def result_roles(program: ExportedProgram) -> tuple[list[int], dict[int, int]]:
    """Which results the model returns, and which are the new value of which placeholder."""
    inputs = program.graph_signature.input_specs
    named = {spec.target or spec.arg.name: index for index, spec in enumerate(inputs)}
    outputs = list(enumerate(program.graph_signature.output_specs))
    returned = [index for index, spec in outputs if spec.kind == OutputKind.USER_OUTPUT]
    return returned, {index: named[spec.target] for index, spec in outputs if "MUTATION" in spec.kind.name}


def guard_scope(
    program: ExportedProgram, weights: Mapping[int, Weight]
) -> Callable[[Sequence[Any]], Mapping[str, Any]]:
    """Gives the `L` of export's guards, which spell an argument in several ways, from a call's tensors."""
    structure = structure_of(program)
    values = user_values(program)
    first = len(program.graph_signature.input_specs) - len(values)
    values = [weights.get(first + index, value) for index, value in enumerate(values)]

    def scope(tensors: Sequence[Any]) -> Mapping[str, Any]:
        rest = iter(tensors)
        leaves = [
            next(rest) if isinstance(v, torch.Tensor) else v.read() if isinstance(v, Weight) else v
            for v in values
        ]
        return _Scope(structure.records(leaves), flat_args=leaves)

    return scope


class _Scope(dict[str, Any]):
    def __missing__(self, name: str) -> Record:
        """`name` is that of `*args` or of `**kwargs`."""
        numbered = {k.removeprefix(f"{name}_"): v for k, v in self.items() if k.startswith(f"{name}_")}
        return Record([*self.items(), *((int(k), v) for k, v in numbered.items() if k.isdigit())])


class _Attributing(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        with attributed_to(recorded_origin(node)):
            return super().run_node(node)


def runner(program: ExportedProgram, *, keep_origins: bool = False) -> Callable[..., Any]:
    """A function from the graph's operands (weights, then a call's leaves) to the model's result."""
    module = program.graph_module
    forward = _Attributing(module).run if keep_origins else module.forward
    returned, changed = result_roles(program)
    spec = program.call_spec.out_spec
    assert spec is not None
    if spec.is_leaf() and not changed:
        return lambda *operands: forward(*operands)[0]

    def run(*operands: Any) -> Any:
        results = forward(*operands)
        for result, operand in changed.items():
            operands[operand].detach().copy_(results[result])
        return spec.unflatten([results[index] for index in returned])

    return run


def model_of(program: ExportedProgram, notes: tuple[str, ...] = ()) -> Model:
    structure, run = structure_of(program), runner(program)
    values = dict(enumerate(user_values(program)))
    names = structure.leaf_names
    weights = [weight.read() for weight in weights_of(program).values()]
    plain_count = len(names) if structure.is_plain else -1
    arguments = {i: a for i, value in values.items() if (a := _argument(names[i], value)) is not None}

    def eager(*args: Any, **kwargs: Any) -> Any:
        return run(
            *weights, *(args if len(args) == plain_count and not kwargs else structure.leaves(args, kwargs))
        )

    def assemble(given: Mapping[str, Any]) -> Call:
        wanted = [argument.name for argument in arguments.values()]
        if not set(wanted) <= set(given) <= set(names):
            raise bad_input(f"Expected inputs named {wanted}, got {list(given)}.")
        return structure.call([given.get(names[index], value) for index, value in values.items()])

    examples = None
    if program.example_inputs is not None:
        try:
            examples = structure.call(structure.leaves(*program.example_inputs))
        except TorchKilnError:
            notes += ("The example inputs saved in the model could not be read.",)
    return Model(
        "export", program, eager, tuple(arguments.values()), assemble, examples=examples, notes=notes
    )


def _argument(name: str, value: Any) -> Argument | None:
    if isinstance(value, torch.Tensor):
        return Argument(
            name, "tensor", value.dtype, tuple(s if isinstance(s, int) else None for s in value.shape)
        )
    return Argument(name, "int") if isinstance(value, torch.SymInt) else None

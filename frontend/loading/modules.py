"""Makes a Model of an `nn.Module`, `GraphModule` or `ScriptModule`, from what its `forward` declares."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from torchkiln._errors import Code, TorchKilnError, bad_input
from torchkiln._torch.modules import has_hooks, script_methods, traced_inputs
from torchkiln.frontend.loading import expected_types
from torchkiln.frontend.loading.model import Argument, Format, Model
from torchkiln.frontend.program.structure import Call, CallStructure, flatten

_KINDS: dict[Any, Any] = {"Tensor": "tensor", "int": "int", "float": "float", "bool": "bool"}


@dataclass(frozen=True)
class ForwardParameters:
    """`variadic` is the name of `*args`, and `any_keyword` tells of a `**kwargs`."""

    positional: tuple[Argument, ...]
    keyword_only: tuple[Argument, ...] = ()
    variadic: str | None = None
    any_keyword: bool = False

    def structure(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> CallStructure:
        names = [argument.name for argument in self.positional]
        if self.variadic:
            names += [f"args_{index}" for index in range(len(args) - len(names))]
        given = dict(zip(names, args, strict=False))
        declared = [*self.positional, *self.keyword_only]
        known = {argument.name for argument in declared}
        if (
            len(args) > len(names)
            or any(name in given or (name not in known and not self.any_keyword) for name in kwargs)
            or any(a.required and a.name not in given and a.name not in kwargs for a in declared)
        ):
            wanted = [a.name if a.required else f"optional {a.name}" for a in declared]
            by_name = f" and {list(kwargs)} by name" if kwargs else ""
            raise bad_input(
                f"Expected the inputs ({', '.join(wanted)}), got {len(args)} by position{by_name}."
            )
        given |= {name: kwargs[name] for name in (*names, *kwargs) if name in kwargs}
        return CallStructure({name: flatten(v)[1] for name, v in given.items()}, tuple(names), len(args))

    def assemble(self, values: Mapping[str, Any]) -> Call:
        rest, args = dict(values), []
        for argument in self.positional:
            if argument.name not in rest:
                break
            args.append(rest.pop(argument.name))
        while self.variadic and (name := f"args_{len(args) - len(self.positional)}") in rest:
            args.append(rest.pop(name))
        self.structure(args, rest)
        return Call(tuple(args), rest)


def parameters_of(module: torch.nn.Module) -> ForwardParameters:
    if isinstance(module, torch.jit.ScriptModule):
        return _script_parameters(module)
    declared = inspect.signature(module.forward).parameters.values()

    def of_kind(*kinds: Any) -> tuple[Argument, ...]:
        return tuple(
            Argument(
                p.name,
                _KINDS.get(getattr(p.annotation, "__name__", p.annotation), "any"),
                required=p.default is p.empty,
            )
            for p in declared
            if p.kind in kinds
        )

    kind = inspect.Parameter
    return ForwardParameters(
        of_kind(kind.POSITIONAL_ONLY, kind.POSITIONAL_OR_KEYWORD),
        of_kind(kind.KEYWORD_ONLY),
        next((argument.name for argument in of_kind(kind.VAR_POSITIONAL)), None),
        bool(of_kind(kind.VAR_KEYWORD)),
    )


def _script_parameters(module: Any) -> ForwardParameters:
    methods = script_methods(module)
    if "forward" not in methods:
        raise TorchKilnError(
            f"Expected a TorchScript module with a forward method, got one with {list(methods)}.",
            code=Code.BAD_MODEL,
            hint="Script or trace the module's forward.",
        )
    positional: list[Argument] = []
    keyword_only: list[Argument] = []
    for declared in methods["forward"].schema.arguments[1:]:
        kind = _KINDS.get(str(declared.type).removeprefix("Optional[").removesuffix("]"), "any")
        argument = Argument(declared.name, kind, required=not declared.has_default_value())
        (keyword_only if declared.kwarg_only else positional).append(argument)
    return ForwardParameters(tuple(positional), tuple(keyword_only))


def model_of(module: torch.nn.Module, traced_types: Sequence[torch.dtype | None] = ()) -> Model:
    parameters = parameters_of(module)
    form: Format = "module"
    eager: Callable[..., Any] = module
    examples, dtypes = None, {}
    if isinstance(module, torch.jit.ScriptModule):
        form, dtypes = "torchscript", expected_types.of_script(module)
        if traced := traced_inputs(module):
            examples = Call(tuple(traced))
            traced_types = [getattr(value, "dtype", None) for value in traced]
        given = zip(parameters.positional, traced_types, strict=False)
        dtypes |= {argument.name: dtype for argument, dtype in given if dtype}
    elif isinstance(module, fx.GraphModule):
        form, dtypes = "fx", expected_types.of_fx(module)
        if not has_hooks(module):
            eager = module.forward  # Without FX's wrapper, which the original module did not have.
    declared = (*parameters.positional, *parameters.keyword_only)
    arguments = tuple(
        replace(a, kind="tensor", dtype=dtypes[a.name]) if a.name in dtypes else a for a in declared
    )
    return Model(form, module, eager, arguments, parameters.assemble, bool(parameters.variadic), examples)

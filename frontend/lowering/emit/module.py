"""Build the MLIR module: each step through the Torch dialect to TOSA, or by its direct rule."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import fx
from torch_mlir import ir
from torch_mlir.dialects import torch as torch_dialect
from torch_mlir.passmanager import PassManager

from torchkiln.frontend.lowering.builder.scalars import check, element_type, emit
from torchkiln.frontend.lowering.builder.sizes import require
from torchkiln.frontend.lowering.builder.tensors import Builder, Tensor, tensor_type
from torchkiln.frontend.lowering.emit import control_flow
from torchkiln.frontend.lowering.emit.torch_dialect import emit_step, value_type
from torchkiln.frontend.lowering.emit.tosa import tosa_form
from torchkiln.frontend.lowering.rules import apply_rule
from torchkiln.frontend.lowering.steps.dtypes import DTYPES
from torchkiln.frontend.lowering.steps.errors import UndefinedSize, Unsupported, blaming
from torchkiln.frontend.lowering.steps.graph import (
    Block,
    ControlFlow,
    SourceOperation,
    Step,
    StepGraph,
    Value,
    every_operation,
    free_symbols,
    map_leaves,
)
from torchkiln.frontend.lowering.steps.sizes import floor_divide
from torchkiln.frontend.program import control
from torchkiln.frontend.program.bugs import internal_error
from torchkiln.frontend.program.program import Origin, origin_of
from torchkiln.frontend.program.symbols import from_data

_TO_TOSA = (
    "builtin.module(func.func(convert-torch-to-tosa,canonicalize,torch-finalizing-backend-type-conversion,cse),"
    "symbol-dce)"
)


@dataclass
class EmittedModule:
    """The module's text before and after conversion to TOSA, or the refusals that prevented it.

    `routes` has the route of each operation that gave any code.
    """

    torch_text: str = ""
    tosa_text: str = ""
    routes: dict[str, str] = field(default_factory=dict)
    refusals: dict[fx.Node, str] = field(default_factory=dict)


def emit_module(program: StepGraph) -> EmittedModule:
    """Emits the program. If torch-mlir rejects an operation, starts again with its direct rules."""
    forced_direct: set[str] = set()
    nodes = {each.node.name: each.node for each in every_operation(program.operations)}
    while True:
        with _new_module() as module:
            emitted = _MainEmitter(program, module, forced_direct).emitted
            if emitted.refusals:
                return emitted
            try:
                module.operation.verify()
                emitted.torch_text = _text(module)
                PassManager.parse(_TO_TOSA).run(module.operation)
            except ir.MLIRError as error:
                name = _node_name(error.error_diagnostics[0].location)
                if name in forced_direct or name not in nodes:
                    origin = origin_of(nodes[name]) if name in nodes else Origin("the model")
                    raise internal_error(origin, error) from error
                forced_direct.add(name)
                continue
            emitted.tosa_text = _text(module)
            return emitted


def _text(module: ir.Module) -> str:
    return str(module.operation.get_asm(enable_debug_info=True, assume_verified=True))


@contextmanager
def _new_module() -> Iterator[ir.Module]:
    with ir.Context() as context, ir.Location.unknown():
        context.enable_multithreading(False)
        torch_dialect.register_dialect(context)
        module = ir.Module.create()
        PassManager.parse(_TO_TOSA).run(module.operation)  # the only way to load the torch_c dialect
        yield module


def _function(module: ir.Module, name: str, inputs: list[ir.Type], results: list[ir.Type]) -> ir.Operation:
    signature = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))
    attributes = {"sym_name": ir.StringAttr.get(name), "function_type": signature}
    return ir.Operation.create(
        "func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body)
    )


def _location(node: fx.Node) -> ir.Location:
    origin = origin_of(node)
    source = ir.Location.file(origin.file, origin.line, 0) if origin.file else ir.Location.unknown()
    return ir.Location.name(node.name, ir.Location.name(origin.module, source))


def _node_name(location: ir.Location) -> str:
    return str(ir.NameLoc(location).name_str) if location.typeid == ir.NameLoc.static_typeid else ""


class _MainEmitter:
    """Builds `@main`, as the backend expects it."""

    def __init__(self, program: StepGraph, module: ir.Module, forced_direct: Collection[str]) -> None:
        self.emitted = EmittedModule(refusals=dict(program.refusals))
        self._forced_direct = forced_direct
        self._tensors: dict[Value, Tensor] = {}
        arguments = [value for value in program.arguments if value.dtype in DTYPES]
        results = [value for value in program.results if value.dtype in DTYPES]
        types = [
            [tensor_type(value.shape, value.dtype) for value in values] for values in (arguments, results)
        ]
        self._main = main = _function(module, "main", *types)
        described = [
            _argument_attributes(value, n < program.weight_count, program)
            for n, value in enumerate(arguments)
        ]
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(described)
        checked = [element_type(dtype) for dtype in (torch.bool, torch.int64, torch.int64)]
        check_function = _function(module, "torchkiln_check", checked, [])
        check_function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        body = main.regions[0].blocks.append(*types[0])
        with ir.InsertionPoint(body):
            for value, argument in zip(arguments, body.arguments, strict=True):
                self._tensors[value] = Tensor(value.shape, value.dtype, argument)
            self._builder = Builder(self._tensors[program.seed] if program.seed else None)
            self._read_sizes(list(self._tensors.values()))
            self._emit_all(program.operations)
            returned = [self._tensor(value).value for value in results]
            ir.Operation.create("func.return", [], returned)

    def _read_sizes(self, arguments: list[Tensor]) -> None:
        """Give each symbol its value, and check the sizes that are derived from one, such as `2*s0`."""
        builder = self._builder
        derived = []
        for tensor in arguments:
            for axis, size in enumerate(tensor.shape):
                if isinstance(size, sympy.Basic):
                    actual = emit("tensor.dim", ir.IndexType.get(), tensor.value, builder.index(axis))
                    symbol = size if size.is_Symbol else sympy.Dummy(integer=True)
                    builder.symbols.setdefault(symbol, actual)
                    if not size.is_Symbol:
                        derived.append((size, symbol))
        for size, actual in derived:
            for symbol in size.free_symbols - builder.symbols.keys():  # export derives sizes linearly
                builder.symbols[symbol] = builder.index(
                    floor_divide(actual - size.subs(symbol, 0), size.coeff(symbol))
                )
            found, wanted = builder.scalar(actual), builder.scalar(size)
            check(
                found.eq(wanted), f"an input has size {{0}} where {size} = {{1}} is expected", found, wanted
            )

    def _emit_all(self, operations: Sequence[SourceOperation]) -> None:
        for operation in operations:
            self._node = operation.node
            try:
                with blaming(operation.node), _location(operation.node):
                    if operation.flow:
                        self._emit_flow(operation.node, operation.flow)
                    for step in operation.steps:
                        self._emit_step(operation.node.name, step)
            except Unsupported as reason:
                # After a refusal, the sizes that it would have defined are missing too.
                if not (isinstance(reason, UndefinedSize) and self.emitted.refusals):
                    self.emitted.refusals[operation.node] = str(reason)

    def _emit_step(self, name: str, step: Step) -> None:
        routes = self.emitted.routes
        if (
            step.op is torch.ops.aten._assert_scalar.default
            and free_symbols(step.args) - self._builder.symbols.keys()
        ):
            return  # It is about a stride or a storage offset, which tensors here lack.
        self._check_sizes(step)
        form = None if name in self._forced_direct else tosa_form(step)
        if form is not None:
            results = self._through_torch_mlir(form)
            routes.setdefault(name, "tosa")
            if not all(result.static for result in step.results):
                self._main.attributes["torchkiln.static_broadcasts"] = ir.UnitAttr.get()
        else:
            results = apply_rule(self._builder, step, self._resolve(step.args))
            if not results or all(results[0].value != self._tensor(each).value for each in step.operands):
                routes[name] = "direct"
        self._tensors.update(zip(step.results, results, strict=True))

    def _emit_flow(self, node: fx.Node, flow: ControlFlow) -> None:
        given = self._builder, flow.blocks, self._resolve(flow.head), self._resolve(flow.operands)
        if node.target is control.branch:
            results = control_flow.branch(*given, flow.results, self._emit_block)
        else:
            results = control_flow.loop(*given, self._emit_block)
        self._bind(flow.results, results)
        self.emitted.routes[node.name] = "direct"

    def _emit_block(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self._bind(block.arguments, arguments)
        self._emit_all(block.operations)
        return self._resolve(block.results)  # type: ignore[no-any-return]

    def _bind(self, declared: Sequence[Any], actual: Sequence[Any]) -> None:
        for wanted, found in zip(declared, actual, strict=True):
            tensor = control_flow.bind_declared(self._builder, wanted, found)
            if isinstance(wanted, Value):
                self._tensors[wanted] = tensor

    def _resolve(self, tree: Any) -> Any:
        return map_leaves(lambda leaf: self._tensor(leaf) if isinstance(leaf, Value) else leaf, tree)

    def _check_sizes(self, step: Step) -> None:
        """Checks that no result size is negative, as it can be below the 2 that export assumes."""
        checked = self._builder.checked_sizes
        for size in (size for result in step.results for size in result.shape):
            if isinstance(size, sympy.Basic) and size not in checked:
                checked.add(size)
                if any(map(from_data, size.free_symbols)):
                    require(self._builder, -1, size, "the data gives a size of {1}")
                elif not size.is_Symbol:
                    require(self._builder, -1, size, "an input is too small: a size would be {1}")

    def _through_torch_mlir(self, step: Step) -> list[Tensor]:
        operands = {
            value: emit("torch_c.from_builtin_tensor", value_type(value), self._tensor(value).value)
            for value in step.operands
        }
        return [
            Tensor(v.shape, v.dtype, emit("torch_c.to_builtin_tensor", tensor_type(v.shape, v.dtype), result))
            for v, result in zip(step.results, emit_step(step, operands), strict=True)
        ]

    def _tensor(self, value: Value) -> Tensor:
        """The value's tensor. After a refusal it may be a placeholder, so that emission can go on."""
        if value not in self._tensors:
            if not self.emitted.refusals:
                self.emitted.refusals[self._node] = "it needs an auxiliary result that is not computed"
            placeholder = emit("builtin.unrealized_conversion_cast", tensor_type(value.shape, value.dtype))
            self._tensors[value] = Tensor(value.shape, value.dtype, placeholder)
        return self._tensors[value]


def _argument_attributes(argument: Value, is_weight: bool, program: StepGraph) -> ir.Attribute:
    if is_weight:
        return ir.DictAttr.get({"torchkiln.weight": ir.UnitAttr.get()})
    if argument.static:
        return ir.DictAttr.get({})
    names = [ir.StringAttr.get("" if isinstance(size, int) else str(size)) for size in argument.shape]
    typical = [
        0 if isinstance(size, int) else _typical_size(size.subs(program.example_sizes))
        for size in argument.shape
    ]
    return ir.DictAttr.get(
        {"torchkiln.dims": ir.ArrayAttr.get(names), "torchkiln.typical": ir.DenseI64ArrayAttr.get(typical)}
    )


def _typical_size(example: sympy.Expr) -> int:
    """The size that the backend tunes for. It is coarse, so that most examples share compiled code."""
    size = int(example) if example.is_number else 1  # a size read from data has no example
    return max(64, 1 << (size - 1).bit_length())

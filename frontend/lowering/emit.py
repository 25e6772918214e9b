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

from torchkiln.frontend.lowering import regions
from torchkiln.frontend.lowering.builder import Builder, Tensor, tensor_type
from torchkiln.frontend.lowering.rules import apply_rule
from torchkiln.frontend.lowering.scalars import DTYPES, check, element_type, emit
from torchkiln.frontend.lowering.sizes import floor_divide, require
from torchkiln.frontend.lowering.steps import (
    Block,
    Decomposed,
    Flow,
    SourceOperation,
    Step,
    Unsupported,
    Value,
    every_operation,
    free_symbols,
    map_leaves,
)
from torchkiln.frontend.lowering.torch_dialect import emit_operations, emit_step, value_type
from torchkiln.frontend.lowering.tosa import tosa_form
from torchkiln.frontend.program import control
from torchkiln.frontend.program.program import origin_of
from torchkiln.frontend.program.symbols import from_data

_TO_TOSA = (
    "builtin.module(func.func(convert-torch-to-tosa,canonicalize,torch-finalizing-backend-type-conversion,cse),"
    "symbol-dce)"
)


@dataclass
class Emitted:
    """`routes` has the route of each operation that gave any code. With refusals there is no text."""

    text: str = ""
    routes: dict[str, str] = field(default_factory=dict)
    refusals: dict[fx.Node, str] = field(default_factory=dict)


def emit_module(program: Decomposed) -> Emitted:
    """An operation that torch-mlir turns down after all is built again by its direct rules."""
    forced_direct: set[str] = set()
    while True:
        with _new_module() as module:
            emitted = _Function(program, module, forced_direct).emitted
            if emitted.refusals:
                return emitted
            try:
                module.operation.verify()
                PassManager.parse(_TO_TOSA).run(module.operation)
            except ir.MLIRError as error:
                failure = error.error_diagnostics[0]
                name = _node_name(failure.location)
                node = next(
                    (each.node for each in every_operation(program.operations) if each.node.name == name),
                    None,
                )
                if node is None:
                    raise
                if name in forced_direct:
                    return Emitted(refusals={node: f"its code is not valid: {failure.message}"})
                forced_direct.add(name)
                continue
            emitted.text = module.operation.get_asm(enable_debug_info=True, assume_verified=True)
            return emitted


def torch_text(program: Decomposed) -> str:
    """Every step in the Torch dialect, whichever route it takes."""
    with _new_module() as module:
        types = [[value_type(value) for value in values] for values in (program.arguments, program.results)]
        body = _function(module, "main", *types).regions[0].blocks.append(*types[0])
        values = dict(zip(program.arguments, body.arguments, strict=True))
        with ir.InsertionPoint(body):
            emit_operations(program.operations, values, _location)
            ir.Operation.create("func.return", [], [values[value] for value in program.results])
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


class _Function:
    """Builds `@main`, as the backend expects it."""

    def __init__(self, program: Decomposed, module: ir.Module, forced_direct: Collection[str]) -> None:
        self.emitted = Emitted(refusals=dict(program.refusals))
        self._forced_direct = forced_direct
        self._tensors: dict[Value, Tensor] = {}
        arguments = [value for value in program.arguments if value.dtype in DTYPES]
        results = [value for value in program.results if value.dtype in DTYPES]
        types = [
            [tensor_type(value.shape, value.dtype) for value in values] for values in (arguments, results)
        ]
        main = _function(module, "main", *types)
        described = [
            _attributes(value, n < program.weight_count, program) for n, value in enumerate(arguments)
        ]
        main.attributes["arg_attrs"] = ir.ArrayAttr.get(described)
        checked = [element_type(dtype) for dtype in (torch.bool, torch.int64, torch.int64)]
        _function(module, "torchkiln_check", checked, []).attributes["sym_visibility"] = ir.StringAttr.get(
            "private"
        )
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
                with _location(operation.node):
                    if operation.flow:
                        self._emit_flow(operation.node, operation.flow)
                    for step in operation.steps:
                        self._emit_step(operation.node.name, step)
            except Exception as reason:  # any other kind is from arguments that the rule did not foresee
                # After a refusal, a size that it would have defined is missing.
                if not (isinstance(reason, KeyError) and self.emitted.refusals):
                    known = isinstance(reason, Unsupported)
                    self.emitted.refusals[operation.node] = (
                        str(reason) if known else f"its rule failed: {reason}"
                    )

    def _emit_step(self, name: str, step: Step) -> None:
        routes = self.emitted.routes
        if (
            step.op is torch.ops.aten._assert_scalar.default
            and free_symbols(step.args) - self._builder.symbols.keys()
        ):
            return  # It is about a stride or an offset, which mean nothing here.
        self._check_sizes(step)
        form = None if name in self._forced_direct else tosa_form(step)
        if form is not None:
            results = self._through_torch_mlir(form)
            routes.setdefault(name, "tosa")
        else:
            results = apply_rule(self._builder, step, self._given(step.args))
            if not results or all(results[0].value != self._tensor(each).value for each in step.operands):
                routes[name] = "direct"
        self._tensors.update(zip(step.results, results, strict=True))

    def _emit_flow(self, node: fx.Node, flow: Flow) -> None:
        given = self._builder, flow.blocks, self._given(flow.head), self._given(flow.operands)
        if node.target is control.branch:
            results = regions.branch(*given, flow.results, self._emit_block)
        else:
            results = regions.loop(*given, self._emit_block)
        self._adopt(flow.results, results)
        self.emitted.routes[node.name] = "direct"

    def _emit_block(self, block: Block, arguments: Sequence[Any]) -> list[Any]:
        self._adopt(block.arguments, arguments)
        self._emit_all(block.operations)
        return self._given(block.results)  # type: ignore[no-any-return]

    def _adopt(self, declared: Sequence[Any], actual: Sequence[Any]) -> None:
        for wanted, found in zip(declared, actual, strict=True):
            tensor = regions.adopted(self._builder, wanted, found)
            if isinstance(wanted, Value):
                self._tensors[wanted] = tensor

    def _given(self, tree: Any) -> Any:
        return map_leaves(lambda leaf: self._tensor(leaf) if isinstance(leaf, Value) else leaf, tree)

    def _check_sizes(self, step: Step) -> None:
        """Export assumes dynamic sizes of at least 2, so for smaller ones a formula may turn negative."""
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
        """After a refusal a stand-in serves for the missing result, so that later refusals are found too."""
        if value not in self._tensors:
            if not self.emitted.refusals:
                self.emitted.refusals[self._node] = "it needs an auxiliary result that is not computed"
            stand_in = emit("builtin.unrealized_conversion_cast", tensor_type(value.shape, value.dtype))
            self._tensors[value] = Tensor(value.shape, value.dtype, stand_in)
        return self._tensors[value]


def _attributes(argument: Value, is_weight: bool, program: Decomposed) -> ir.Attribute:
    if is_weight:
        return ir.DictAttr.get({"torchkiln.weight": ir.UnitAttr.get()})
    if argument.static:
        return ir.DictAttr.get({})
    names = [ir.StringAttr.get("" if isinstance(size, int) else str(size)) for size in argument.shape]
    typical = [
        0 if isinstance(size, int) else _rounded(size.subs(program.example_sizes)) for size in argument.shape
    ]
    return ir.DictAttr.get(
        {"torchkiln.dims": ir.ArrayAttr.get(names), "torchkiln.typical": ir.DenseI64ArrayAttr.get(typical)}
    )


def _rounded(example: int) -> int:
    """The backend tunes for this size. It is coarse, so that most examples share their compiled code."""
    return max(64, 1 << (int(example) - 1).bit_length())

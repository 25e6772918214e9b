"""Parsing, walking and printing MLIR."""

from collections.abc import Collection, Iterator, Mapping

from torch_mlir import ir

from torchkiln._errors import Code, TorchKilnError

ENTRY = "main"
CHECK = "torchkiln_check"
WIDENED = "torchkiln.widened"  # marks a float32 sum that is made in float64 for its length


def parse(source: str | bytes, context: ir.Context | None = None) -> ir.Module:
    if context is None:
        context = ir.Context()
        # Threads gain little here, and a process that has made them cannot safely fork.
        context.enable_multithreading(False)
    try:
        return ir.Module.parse(source, context)
    except ir.MLIRError as error:
        raise TorchKilnError(
            f"The MLIR does not parse: {error}", code=Code.INVALID_MLIR, stage="lower"
        ) from None


def text(module: ir.Module, *, locations: bool = True, verified: bool = False) -> str:
    """Printing verifies the module first, unless it is known to be `verified`."""
    return str(
        module.operation.get_asm(
            large_elements_limit=16, enable_debug_info=locations, assume_verified=verified
        )
    )


def functions(module: ir.Module) -> dict[str, ir.OpView]:
    return {
        op.attributes["sym_name"].value: op
        for op in module.body.operations
        if op.operation.name in ("func.func", "llvm.func")
    }


def entry_function(module: ir.Module) -> ir.OpView:
    found = functions(module)
    if ENTRY not in found:
        raise TorchKilnError(f"The module has no function @{ENTRY}.", code=Code.INVALID_MLIR, stage="lower")
    return found[ENTRY]


def descendants(parent: ir.OpView) -> Iterator[ir.OpView]:
    """Every operation nested in `parent`, in program order."""
    for region in parent.regions:
        for block in region.blocks:
            for op in block.operations:
                yield op
                yield from descendants(op)


def captured(op: ir.OpView, skipped: Collection[int] = ()) -> list[ir.Value]:
    """The values from outside that `op` uses, but for its operands at the positions `skipped`."""
    nested = list(descendants(op))
    blocks = [block for owner in (op, *nested) for region in owner.regions for block in region.blocks]
    local = {value for inner in nested for value in inner.results}.union(*(b.arguments for b in blocks))
    used = [value for position, value in enumerate(op.operands) if position not in skipped]
    used += [value for inner in nested for value in inner.operands]
    return [value for value in dict.fromkeys(used) if value not in local]


def rebind(op: ir.OpView, replacements: Mapping[ir.Value, ir.Value]) -> None:
    for inner in (op, *descendants(op)):
        for position, value in enumerate(list(inner.operands)):
            if value in replacements:
                inner.operands[position] = replacements[value]


def is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.RankedTensorType)


def is_check(op: ir.OpView) -> bool:
    name = op.operation.name
    return bool(name == "cf.assert" or (name == "func.call" and op.attributes["callee"].value == CHECK))


def check_message(op: ir.OpView) -> str:
    return str(op.attributes["msg" if op.operation.name == "cf.assert" else "message"].value)


def node_names(location: ir.Location) -> tuple[str, ...]:
    """The graph nodes that a location stands for: its outermost names."""
    if isinstance(location, ir.NameLoc):
        return (location.name_str,)
    if isinstance(location, ir.FusedLoc):
        return tuple(dict.fromkeys(name for part in location.locations for name in node_names(part)))
    if isinstance(location, ir.CallSiteLoc):
        return node_names(location.callee) or node_names(location.caller)
    return ()

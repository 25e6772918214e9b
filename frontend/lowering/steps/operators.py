"""Operators and their arguments: lookup in tables, binding to schemas, and the operators that we add."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from torchkiln._torch.ops import OpOverload, schema_of
from torchkiln.frontend.lowering.steps.graph import Step, Value

aten, prims = torch.ops.aten, torch.ops.prims

Entry = TypeVar("Entry")
Axes = int | Sequence[int] | None

# These keep the elements of their first argument, in order. The result's shape says what they do.
RESHAPES = (
    *(aten.view.default, aten._unsafe_view, aten.view_as, aten.view_copy.default, aten.reshape),
    *(aten.reshape_as, aten._reshape_alias, aten.flatten.using_ints, aten.unflatten.int, aten.ravel),
    *(aten.squeeze, aten.squeeze_copy, aten.unsqueeze, aten.unsqueeze_copy),
    *(prims.reshape, prims.squeeze, prims.split_dim, prims.collapse, prims.collapse_view),
)
# These change at most the dtype.
COPIES = (
    *(aten.to, aten._to_copy, aten.type_as, aten.clone, aten.contiguous, aten.alias, aten.alias_copy),
    *(aten.detach, aten.detach_copy, aten.lift_fresh, aten.lift_fresh_copy, aten.resolve_conj),
    *(aten.resolve_neg, aten.conj, prims.convert_element_type, prims.clone, prims.view_of, prims.device_put),
)

_library = torch.library.Library("torchkiln", "FRAGMENT")


def _define(schema: str) -> OpOverload:
    op: OpOverload = getattr(torch.ops.torchkiln, _library.define(schema)).default
    return op


EQUATE = _define("equate(Scalar declared, Any actual) -> ()")
REQUIRE = _define("require(bool condition, str message, SymInt first, SymInt second) -> ()")
WRITE_ROW = _define("write_row(Tensor self, Tensor row, int dim, SymInt index) -> Tensor")
NEAREST_CHANNELS_LAST = _define(
    "upsample_nearest_channels_last(Tensor self, bool exact, Any scales) -> Tensor"
)


def find(table: Mapping[Any, Entry], op: OpOverload) -> Entry | None:
    """The table's entry for this overload, or else for its whole operator."""
    return table.get(op) or table.get(op.overloadpacket)


def bind(op: OpOverload, args: Any, kwargs: Any) -> dict[str, Any]:
    """All of the operation's arguments by name."""
    given = {
        **dict(zip((argument.name for argument in schema_of(op).arguments), args, strict=False)),
        **kwargs,
    }
    return {
        each.name: given[each.name] if each.name in given else _default(each)
        for each in schema_of(op).arguments
    }


def _default(argument: torch.Argument) -> Any:
    """An argument's default. The schema gives enumerations as numbers, which this converts."""
    kind, default = str(argument.real_type), argument.default_value
    if default is not None and "ScalarType" in kind:
        return {4: torch.int64, 6: torch.float32}[default]
    return torch.contiguous_format if default == 0 and "MemoryFormat" in kind else default


def unbind(op: OpOverload, named: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Splits named arguments into positional and keyword-only ones."""
    arguments = schema_of(op).arguments
    return (
        [named[argument.name] for argument in arguments if not argument.kwarg_only],
        {argument.name: named[argument.name] for argument in arguments if argument.kwarg_only},
    )


def make_step(op: OpOverload, *args: Any, results: Sequence[Value] = ()) -> Step:
    return Step(op, bind(op, args, {}), tuple(results))


def without_braces(text: str) -> str:
    """Makes text safe for a check's message, in which `{0}` and `{1}` are placeholders."""
    return text.replace("{", "(").replace("}", ")")


def per_axis(numbers: Any, count: int) -> list[Any]:
    """One number for each of `count` axes. A single number stands for all of them."""
    listed = list(numbers) if isinstance(numbers, Sequence) else [numbers]
    return listed * count if len(listed) == 1 else listed


def reduced_axes(x: Value, axes: Axes) -> list[int]:
    """The axes that a reduction removes. None or [] means all, and a 0-d tensor has none."""
    listed = [axes] if isinstance(axes, int) else axes
    return sorted({axis % x.rank for axis in listed}) if listed and x.rank else list(range(x.rank))

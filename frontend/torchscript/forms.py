"""What a variable has in common over several paths, and so what a branch or loop must pass along for it.

The values that two branches leave, or that a loop has on each turn, are described and then `joined`. Whatever
they do not share is a tensor or number that is `packed` on each path and `unpacked` where the paths meet.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchkiln.frontend.program.symbols import expression_of
from torchkiln.frontend.torchscript import lists, numbers
from torchkiln.frontend.torchscript.values import NUMBER_TYPES, Maybe, Rows, Unset, UnsupportedScript, kind_of
from torchkiln.frontend.tracing.marking import Marker


class Mismatch(UnsupportedScript):
    """The paths leave values that no one variable of compiled code can hold."""


@dataclass(frozen=True, eq=False)
class Same:
    """One constant, or one object from outside, on every path."""

    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Same) or type(other.value) is not type(self.value):
            return False
        return other.value is self.value or (
            is_constant(self.value) and repr(self.value) == repr(other.value)
        )

    __hash__ = None  # type: ignore[assignment]


@dataclass(frozen=True)
class Shaped:
    """A tensor, or a number of type `kind`. A size is None where the paths differ."""

    dtype: torch.dtype
    sizes: tuple[Any, ...] = ()
    kind: type = torch.Tensor


@dataclass(frozen=True)
class Items:
    container: type
    keys: tuple[Any, ...]
    forms: tuple["Form", ...]


@dataclass(frozen=True)
class Growing:
    """A list whose length differs."""

    item: Shaped

    @property
    def axis(self) -> int | None:
        varying = [axis for axis, size in enumerate(self.item.sizes) if size is None]
        if len(varying) > 1:
            raise Mismatch("fills a list with tensors that differ in size on several axes")
        return varying[0] if varying else None


@dataclass(frozen=True)
class OrNone:
    form: "Form"


Form = Same | Shaped | Items | Growing | OrNone | Unset


def is_constant(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | torch.device | None)


class Forms:
    """`copied` has the id of each object from outside that one path leaves and another does not."""

    def __init__(self, marker: Marker) -> None:
        self._marker = marker
        self.copied: set[int] = set()

    def of(self, value: Any, part: Callable[[Any], Form], outward: Callable[[Any], Any]) -> Form:
        """One level of a value. `part` describes what is in it; `outward` names a size as outside."""
        if kind := kind_of(value):
            return Shaped(NUMBER_TYPES[kind], (), kind)
        if isinstance(value, numbers.Number):
            return Shaped(value.dtype)
        if isinstance(value, torch.Tensor):
            return Shaped(value.dtype, tuple(map(outward, value.shape)))
        if isinstance(value, Rows):
            sizes = [*map(outward, value.joined.shape)]
            sizes = (
                sizes[1:]
                if value.axis is None
                else [None if n == value.axis else s for n, s in enumerate(sizes)]
            )
            return Growing(Shaped(value.joined.dtype, tuple(sizes), value.kind))
        if isinstance(value, Maybe):
            return OrNone(part(value.value))
        if lists.has_rows(value) and not all(isinstance(part(item), Same) for item in value):
            return self.joined(
                *(self.of(item if isinstance(item, Rows) else [item], part, outward) for item in value),
                Items(list, (), ()),
            )
        if isinstance(value, list | tuple):
            return Items(
                list if isinstance(value, list) else tuple, tuple(range(len(value))), tuple(map(part, value))
            )
        if isinstance(value, dict):
            return Items(dict, tuple(value), tuple(map(part, value.values())))
        raise Mismatch(f"leaves a {type(value).__name__} that depends on the path taken")

    def joined(self, first: Form, *others: Form) -> Form:
        for other in others:
            first = self._join(first, other)
        return first

    def _join(self, first: Form, second: Form) -> Form:
        if isinstance(first, Unset) or isinstance(second, Unset) or first == second:
            return second if isinstance(first, Unset) else first
        if any(_present(form) is not form for form in (first, second)):
            return OrNone(self._join(_present(first), _present(second)))
        first, second = self._opened(first), self._opened(second)
        if isinstance(first, Shaped) and isinstance(second, Shaped):
            return self._join_shaped(first, second)
        if (
            isinstance(first, Items)
            and isinstance(second, Items)
            and first.keys == second.keys
            and not _holds_rows(first, second)
        ):
            return replace(first, forms=tuple(map(self._join, first.forms, second.forms)))
        item = self._opened(self.joined(*self._items(first), *self._items(second)))
        if not isinstance(item, Shaped):
            raise Mismatch("changes the length of a list whose items are neither tensors nor numbers")
        return Growing(item)

    def _opened(self, form: Form) -> Form:
        if not isinstance(form, Same):
            return form
        self.copied.add(id(form.value))
        return self.of(form.value, Same, expression_of)

    def _items(self, form: Form) -> tuple[Form, ...]:
        if isinstance(form, Growing):
            return (form.item,)
        if isinstance(form, Items) and form.container is list:
            return tuple(
                self._items(self._opened(part))[0] if _is_rows(part) else part for part in form.forms
            )
        raise Mismatch("leaves a variable whose type or keys depend on the path taken")

    def _join_shaped(self, first: Shaped, second: Shaped) -> Shaped:
        if (first.dtype, first.kind, len(first.sizes)) != (second.dtype, second.kind, len(second.sizes)):
            one, other = (
                f"{len(form.sizes)}-d {form.dtype}".replace("torch.", "") for form in (first, second)
            )
            raise Mismatch(f"leaves a {one} tensor on one path and a {other} tensor on another")
        simplified = self._marker.sizes.replace

        def common(one: Any, other: Any) -> Any:
            return one if None not in (one, other) and simplified(one) == simplified(other) else None

        return replace(first, sizes=tuple(map(common, first.sizes, second.sizes)))

    def packed(self, form: Form, value: Any) -> list[Any]:
        """A path that has no value gives blanks."""
        if isinstance(form, Same | Unset):
            return []
        is_blank = isinstance(value, Unset)
        if isinstance(form, Shaped):
            if form.kind is not torch.Tensor:
                return [form.kind() if is_blank else value]
            return [self._zeros(form.sizes, form.dtype) if is_blank else numbers.as_tensor(value)]
        if isinstance(form, Items):
            parts = zip(form.forms, form.keys, strict=True)
            return [
                leaf for part, key in parts for leaf in self.packed(part, value if is_blank else value[key])
            ]
        if isinstance(form, OrNone):
            if not isinstance(value, Maybe):
                value = Maybe(False, Unset()) if is_blank or value is None else Maybe(True, value)
            return [value.present, *self.packed(form.form, value.value)]
        if is_blank or not value:
            return [self._zeros(part.sizes, part.dtype) for part in _slots(form)]
        rows = lists.copied(value, form.axis)
        return [rows.joined] if rows.lengths is None else [rows.joined, rows.lengths]

    def _zeros(self, sizes: tuple[Any, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros([0 if size is None else self._marker.number(size) for size in sizes], dtype=dtype)

    def fakes(self, form: Form, inward: Callable[[Any], Any] = lambda size: size) -> list[Any]:
        """What stands for the packed values where the paths meet."""
        return [
            self._marker.fake([size if size is None else inward(size) for size in slot.sizes], slot.dtype)
            if slot.kind is torch.Tensor
            else self._marker.new_number(slot.kind)
            for slot in _slots(form)
        ]


def unpacked(form: Form, leaves: Iterator[Any], inward: Callable[[Any], Any] = lambda value: value) -> Any:
    if isinstance(form, Same):
        return inward(form.value)
    if isinstance(form, Shaped):
        return next(leaves)
    if isinstance(form, Items):
        parts = [unpacked(part, leaves, inward) for part in form.forms]
        return dict(zip(form.keys, parts, strict=True)) if form.container is dict else form.container(parts)
    if isinstance(form, OrNone):
        return Maybe(next(leaves), unpacked(form.form, leaves, inward))
    if isinstance(form, Growing):
        return [Rows(next(leaves), form.item.kind, form.axis, None if form.axis is None else next(leaves))]
    return form


def _is_rows(form: Form) -> bool:
    return isinstance(form, Same) and isinstance(form.value, Rows)


def _holds_rows(*forms: Items) -> bool:
    return any(_is_rows(part) for form in forms for part in form.forms)


def _present(form: Form) -> Form:
    if isinstance(form, Same) and isinstance(form.value, Maybe):
        return Same(form.value.value)
    return form.form if isinstance(form, OrNone) else Unset() if form == Same(None) else form


def _slots(form: Form) -> list[Shaped]:
    if isinstance(form, Shaped):
        return [form]
    if isinstance(form, Items):
        return [slot for part in form.forms for slot in _slots(part)]
    if isinstance(form, OrNone):
        return [Shaped(torch.bool, (), bool), *_slots(form.form)]
    if isinstance(form, Growing) and form.axis is None:
        return [Shaped(form.item.dtype, (None, *form.item.sizes))]
    if isinstance(form, Growing):
        return [Shaped(form.item.dtype, form.item.sizes), Shaped(torch.int64, (None,))]
    return []

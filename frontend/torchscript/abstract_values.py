"""Abstract values: what a variable has in common over several paths, and what must be passed at run time.

The values that two branches leave, or that a loop has on each iteration, are described and then `joined`.
What they do not share is a tensor or number, `packed` on each path and `unpacked` where the paths meet.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from torchkiln.frontend.program.symbols import expression_of
from torchkiln.frontend.torchscript import lists, wrapped_numbers
from torchkiln.frontend.torchscript.values import (
    NUMBER_TYPES,
    RuntimeOptional,
    StackedItems,
    Uninitialised,
    UnsupportedScript,
    kind_of,
)
from torchkiln.frontend.tracing.marking import Marker


class JoinError(UnsupportedScript):
    """The paths leave values that no one variable of compiled code can hold."""


@dataclass(frozen=True, eq=False)
class Invariant:
    """One constant, or one object from outside, on every path."""

    value: Any

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Invariant) or type(other.value) is not type(self.value):
            return False
        return other.value is self.value or (
            is_constant(self.value) and repr(self.value) == repr(other.value)
        )

    __hash__ = None  # type: ignore[assignment]


@dataclass(frozen=True)
class AbstractTensor:
    """A tensor, or a number of type `kind`. A size is None where the paths differ."""

    dtype: torch.dtype
    sizes: tuple[Any, ...] = ()
    kind: type = torch.Tensor


@dataclass(frozen=True)
class AbstractContainer:
    container: type
    keys: tuple[Any, ...]
    forms: tuple["AbstractValue", ...]


@dataclass(frozen=True)
class AbstractList:
    """A list whose length differs between paths."""

    item: AbstractTensor

    @property
    def axis(self) -> int | None:
        varying = [axis for axis, size in enumerate(self.item.sizes) if size is None]
        if len(varying) > 1:
            raise JoinError("fills a list with tensors that differ in size on several axes")
        return varying[0] if varying else None


@dataclass(frozen=True)
class AbstractOptional:
    form: "AbstractValue"


AbstractValue = (
    Invariant | AbstractTensor | AbstractContainer | AbstractList | AbstractOptional | Uninitialised
)


def is_constant(value: Any) -> bool:
    return isinstance(value, bool | int | float | str | torch.device | None)


class Joiner:
    """Describes and joins values. `copied` has the id of each outer object that only some paths leave."""

    def __init__(self, marker: Marker) -> None:
        self._marker = marker
        self.copied: set[int] = set()

    def of(
        self, value: Any, part: Callable[[Any], AbstractValue], outward: Callable[[Any], Any]
    ) -> AbstractValue:
        """Describes one level of a value. `part` describes its items; `outward` gives a size's outer name."""
        if kind := kind_of(value):
            return AbstractTensor(NUMBER_TYPES[kind], (), kind)
        if isinstance(value, wrapped_numbers.WrappedNumber):
            return AbstractTensor(value.dtype)
        if isinstance(value, torch.Tensor):
            return AbstractTensor(value.dtype, tuple(map(outward, value.shape)))
        if isinstance(value, StackedItems):
            sizes = [*map(outward, value.joined.shape)]
            sizes = (
                sizes[1:]
                if value.axis is None
                else [None if n == value.axis else s for n, s in enumerate(sizes)]
            )
            return AbstractList(AbstractTensor(value.joined.dtype, tuple(sizes), value.kind))
        if isinstance(value, RuntimeOptional):
            return AbstractOptional(part(value.value))
        if lists.has_stacked(value) and not all(isinstance(part(item), Invariant) for item in value):
            return self.joined(
                *(
                    self.of(item if isinstance(item, StackedItems) else [item], part, outward)
                    for item in value
                ),
                AbstractContainer(list, (), ()),
            )
        if isinstance(value, list | tuple):
            return AbstractContainer(
                list if isinstance(value, list) else tuple, tuple(range(len(value))), tuple(map(part, value))
            )
        if isinstance(value, dict):
            return AbstractContainer(dict, tuple(value), tuple(map(part, value.values())))
        raise JoinError(f"leaves a {type(value).__name__} that depends on the path taken")

    def joined(self, first: AbstractValue, *others: AbstractValue) -> AbstractValue:
        for other in others:
            first = self._join(first, other)
        return first

    def _join(self, first: AbstractValue, second: AbstractValue) -> AbstractValue:
        if isinstance(first, Uninitialised) or isinstance(second, Uninitialised) or first == second:
            return second if isinstance(first, Uninitialised) else first
        if any(_present(form) is not form for form in (first, second)):
            return AbstractOptional(self._join(_present(first), _present(second)))
        first, second = self._generalised(first), self._generalised(second)
        if isinstance(first, AbstractTensor) and isinstance(second, AbstractTensor):
            return self._join_shaped(first, second)
        if (
            isinstance(first, AbstractContainer)
            and isinstance(second, AbstractContainer)
            and first.keys == second.keys
            and not _holds_stacked(first, second)
        ):
            return replace(first, forms=tuple(map(self._join, first.forms, second.forms)))
        item = self._generalised(self.joined(*self._items(first), *self._items(second)))
        if not isinstance(item, AbstractTensor):
            raise JoinError("changes the length of a list whose items are neither tensors nor numbers")
        return AbstractList(item)

    def _generalised(self, form: AbstractValue) -> AbstractValue:
        if not isinstance(form, Invariant):
            return form
        self.copied.add(id(form.value))
        return self.of(form.value, Invariant, expression_of)

    def _items(self, form: AbstractValue) -> tuple[AbstractValue, ...]:
        if isinstance(form, AbstractList):
            return (form.item,)
        if isinstance(form, AbstractContainer) and form.container is list:
            return tuple(
                self._items(self._generalised(part))[0] if _is_stacked(part) else part for part in form.forms
            )
        raise JoinError("leaves a variable whose type or keys depend on the path taken")

    def _join_shaped(self, first: AbstractTensor, second: AbstractTensor) -> AbstractTensor:
        if (first.dtype, first.kind, len(first.sizes)) != (second.dtype, second.kind, len(second.sizes)):
            one, other = (
                f"{len(form.sizes)}-d {form.dtype}".replace("torch.", "") for form in (first, second)
            )
            raise JoinError(f"leaves a {one} tensor on one path and a {other} tensor on another")
        simplified = self._marker.sizes.replace

        def common(one: Any, other: Any) -> Any:
            return one if None not in (one, other) and simplified(one) == simplified(other) else None

        return replace(first, sizes=tuple(map(common, first.sizes, second.sizes)))

    def packed(self, form: AbstractValue, value: Any) -> list[Any]:
        """The tensors and numbers to pass for a value. A path that has no value passes zeros."""
        if isinstance(form, Invariant | Uninitialised):
            return []
        is_blank = isinstance(value, Uninitialised)
        if isinstance(form, AbstractTensor):
            if form.kind is not torch.Tensor:
                return [form.kind() if is_blank else value]
            return [self._zeros(form.sizes, form.dtype) if is_blank else wrapped_numbers.as_tensor(value)]
        if isinstance(form, AbstractContainer):
            parts = zip(form.forms, form.keys, strict=True)
            return [
                leaf for part, key in parts for leaf in self.packed(part, value if is_blank else value[key])
            ]
        if isinstance(form, AbstractOptional):
            if not isinstance(value, RuntimeOptional):
                value = (
                    RuntimeOptional(False, Uninitialised())
                    if is_blank or value is None
                    else RuntimeOptional(True, value)
                )
            return [value.present, *self.packed(form.form, value.value)]
        if is_blank or not value:
            return [self._zeros(part.sizes, part.dtype) for part in _slots(form)]
        rows = lists.copied(value, form.axis)
        return [rows.joined] if rows.lengths is None else [rows.joined, rows.lengths]

    def _zeros(self, sizes: tuple[Any, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros([0 if size is None else self._marker.number(size) for size in sizes], dtype=dtype)

    def fakes(self, form: AbstractValue, inward: Callable[[Any], Any] = lambda size: size) -> list[Any]:
        """Fake values for the packed ones, for use where the paths meet."""
        return [
            self._marker.fake([size if size is None else inward(size) for size in slot.sizes], slot.dtype)
            if slot.kind is torch.Tensor
            else self._marker.new_number(slot.kind)
            for slot in _slots(form)
        ]


def unpacked(
    form: AbstractValue, leaves: Iterator[Any], inward: Callable[[Any], Any] = lambda value: value
) -> Any:
    if isinstance(form, Invariant):
        return inward(form.value)
    if isinstance(form, AbstractTensor):
        return next(leaves)
    if isinstance(form, AbstractContainer):
        parts = [unpacked(part, leaves, inward) for part in form.forms]
        return dict(zip(form.keys, parts, strict=True)) if form.container is dict else form.container(parts)
    if isinstance(form, AbstractOptional):
        return RuntimeOptional(next(leaves), unpacked(form.form, leaves, inward))
    if isinstance(form, AbstractList):
        return [
            StackedItems(next(leaves), form.item.kind, form.axis, None if form.axis is None else next(leaves))
        ]
    return form


def _is_stacked(form: AbstractValue) -> bool:
    return isinstance(form, Invariant) and isinstance(form.value, StackedItems)


def _holds_stacked(*forms: AbstractContainer) -> bool:
    return any(_is_stacked(part) for form in forms for part in form.forms)


def _present(form: AbstractValue) -> AbstractValue:
    if isinstance(form, Invariant) and isinstance(form.value, RuntimeOptional):
        return Invariant(form.value.value)
    return (
        form.form
        if isinstance(form, AbstractOptional)
        else Uninitialised()
        if form == Invariant(None)
        else form
    )


def _slots(form: AbstractValue) -> list[AbstractTensor]:
    if isinstance(form, AbstractTensor):
        return [form]
    if isinstance(form, AbstractContainer):
        return [slot for part in form.forms for slot in _slots(part)]
    if isinstance(form, AbstractOptional):
        return [AbstractTensor(torch.bool, (), bool), *_slots(form.form)]
    if isinstance(form, AbstractList) and form.axis is None:
        return [AbstractTensor(form.item.dtype, (None, *form.item.sizes))]
    if isinstance(form, AbstractList):
        return [AbstractTensor(form.item.dtype, form.item.sizes), AbstractTensor(torch.int64, (None,))]
    return []

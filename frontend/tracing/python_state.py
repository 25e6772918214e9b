"""Finds what `forward` changes outside of tensors: attributes, containers, closures and globals."""

import collections
import contextlib
import functools
import random
import sys
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from torchkiln._torch.modules import MODULE_TABLES, is_derived_attribute

_MISSING = object()
_PLAIN = (bool, int, float, str, bytes, type(None))
_SEQUENCES = (list, collections.deque)


@dataclass(frozen=True)
class Slot:
    """One attribute, variable or item, or the contents of a container whose length changes."""

    name: str
    set: Callable[[Any], None]


@dataclass(frozen=True)
class _Namespace:
    """Anything with named values. `owner` is the slot of a container, and None for the rest."""

    name_of: Callable[[Any], str]
    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], None]
    owner: Slot | None = None
    restore: Callable[[dict[Any, Any]], None] | None = None

    def slot(self, key: Any) -> Slot:
        return Slot(self.name_of(key), functools.partial(self.write, key))


class PythonState:
    """A snapshot of all that can be reached from a module and from the code of its `forward`."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._seen: set[int] = set()
        self._spaces: list[tuple[_Namespace, dict[Any, Any]]] = []
        self._pending: collections.deque[tuple[Any, Slot]] = collections.deque([(root, Slot("", _ignore))])
        while self._pending:
            self._visit(*self._pending.popleft())
        self._generators = _generator_states()

    def changed(self) -> list[Slot]:
        """If one item of a sequence changed, all count: they may move along it from call to call."""
        slots = []
        for space, before in self._spaces:
            now = space.read()
            keys = [k for k in now | before if not _same(now.get(k, _MISSING), before.get(k, _MISSING))]
            if keys and space.owner and now.keys() != before.keys():
                slots.append(space.owner)
            elif keys:
                slots += map(space.slot, now if space.restore else keys)
        return slots

    def drew_random_numbers(self) -> bool:
        return _generator_states() != self._generators

    def restore(self) -> None:
        for space, before in self._spaces:
            now = space.read()
            keys = [key for key in now | before if now.get(key, _MISSING) is not before.get(key, _MISSING)]
            if keys and space.restore:
                space.restore(before)
            for key in () if space.restore else keys:
                space.write(key, before.get(key, _MISSING))

    def _visit(self, value: Any, slot: Slot) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, dict):
            self._add(_Namespace(lambda key: f"{slot.name}[{key!r}]", value.copy, _writer(value), slot))
        elif isinstance(value, (*_SEQUENCES, set)):
            self._add(_collection(value, slot))
        elif isinstance(value, tuple):
            self._pending += ((item, Slot(f"{slot.name}[{n}]", slot.set)) for n, item in enumerate(value))
        elif isinstance(value, types.MethodType):
            self._pending += ((value.__self__, slot), (value.__func__, slot))
        elif isinstance(value, functools.partial):
            self._pending.append(((value.func, value.args), slot))
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, torch.nn.Module | types.SimpleNamespace) or _is_users_object(value):
            self._visit_object(value, f"{slot.name}." if slot.name else "")

    def _visit_object(self, value: Any, prefix: str) -> None:
        def attributes() -> dict[str, Any]:
            skipped = (name for name in vars(value) if is_derived_attribute(value, name))
            return _without(vars(value), *MODULE_TABLES, *skipped)

        self._add(_Namespace(f"{prefix}{{}}".format, attributes, _writer(vars(value))))
        for table in (vars(value)[name] for name in MODULE_TABLES if name in vars(value)):
            if isinstance(table, dict):
                self._add(_Namespace(f"{prefix}{{}}".format, table.copy, _writer(table)))
        kind = type(value)
        if id(kind) not in self._seen and _is_users(kind.__module__):
            self._seen.add(id(kind))
            self._add(
                _Namespace(f"{kind.__name__}.{{}}".format, lambda: _class_attributes(kind), _setter(kind))
            )

    def _visit_function(self, function: types.FunctionType) -> None:
        if not _is_users(function.__module__):
            return
        code, known = function.__code__, function.__globals__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self._add(_Namespace(str, lambda: _contents(cells), lambda name, new: _fill(cells[name], new)))
        self._add(_Namespace(str, lambda: {n: known[n] for n in code.co_names if n in known}, _writer(known)))
        self._pending.append((function.__defaults__, Slot(f"the defaults of {code.co_name}", _ignore)))

    def _add(self, space: _Namespace) -> None:
        values = space.read()
        self._spaces.append((space, values))
        self._pending += (
            (value, space.slot(key))
            for key, value in values.items()
            if not isinstance(value, (*_PLAIN, torch.Tensor))
        )


def _collection(value: Any, slot: Slot) -> _Namespace:
    def restore(items: dict[int, Any]) -> None:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(items.values())

    write = (lambda _, new: slot.set(new)) if isinstance(value, set) else value.__setitem__
    return _Namespace(
        lambda index: f"{slot.name}[{index}]", lambda: dict(enumerate(value)), write, slot, restore
    )


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in _PLAIN and first == second)


def _is_users(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return (
        package not in ("torch", "torchkiln", "numpy", "sympy", *sys.stdlib_module_names)
        or package == "__main__"
    )


def _is_users_object(value: Any) -> bool:
    is_instance = not isinstance(value, type | types.ModuleType)
    return is_instance and _is_users(type(value).__module__) and hasattr(value, "__dict__")


def _class_attributes(kind: type) -> dict[str, Any]:
    return _without(
        vars(kind), *(name for name in vars(kind) if name.startswith("__") and name != "__call__")
    )


def _without(values: Any, *names: str) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}


def _writer(table: dict[Any, Any]) -> Callable[[Any, Any], None]:
    return lambda key, value: table.__delitem__(key) if value is _MISSING else table.__setitem__(key, value)


def _setter(kind: type) -> Callable[[str, Any], None]:
    return lambda name, value: delattr(kind, name) if value is _MISSING else setattr(kind, name, value)


def _contents(cells: dict[str, types.CellType]) -> dict[str, Any]:
    contents = {}
    for name, cell in cells.items():
        with contextlib.suppress(ValueError):  # Not assigned yet.
            contents[name] = cell.cell_contents
    return contents


def _fill(cell: types.CellType, value: Any) -> None:
    if value is _MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _ignore(value: Any) -> None:
    """The setter of a slot that cannot be set."""


def _generator_states() -> Iterable[Any]:
    _, key, position, *_ = np.random.get_state()
    return random.getstate(), bytes(key), position  # type: ignore[arg-type]

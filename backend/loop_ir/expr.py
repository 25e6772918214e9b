"""Scalar expressions. They are interned, so equal ones are the same object."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from torchkiln.backend.loop_ir.buffer import Buffer
from torchkiln.backend.loop_ir.index import Atom, Index, Symbol, Var, intern, product

_Replaced = TypeVar("_Replaced", bound=Var | Symbol)


class Expr:
    def __init__(self, dtype: str, args: tuple[Expr, ...] = (), indices: tuple[Index, ...] = ()) -> None:
        self.dtype = dtype
        self.args = args
        self.indices = indices
        self.children = args + embedded(indices)
        self.free: frozenset[Var] = frozenset().union(*[part.free for part in args + indices])

    def rebuild(self, args: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return self


class Constant(Expr):
    def __init__(self, dtype: str, key: int | bytes) -> None:
        super().__init__(dtype)
        self.value: float = key if isinstance(key, int) else struct.unpack("d", key)[0]


class IndexValue(Expr):
    """An index, used as a 64-bit integer."""

    def __init__(self, index: Index) -> None:
        super().__init__("i64", indices=(index,))

    def rebuild(self, args: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return index_value(indices[0])


class Load(Expr):
    """A read from a buffer, with an index for each axis before layout, and one address after it."""

    def __init__(self, buffer: Buffer, indices: tuple[Index, ...]) -> None:
        super().__init__(buffer.dtype, indices=indices)
        self.buffer = buffer

    def rebuild(self, args: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return load(self.buffer, *indices)


class Apply(Expr):
    """An operation of the arith or math dialect. A comparison's `op` ends with its predicate."""

    def __init__(self, op: str, dtype: str, args: tuple[Expr, ...]) -> None:
        super().__init__(dtype, args)
        self.op = op

    def rebuild(self, args: tuple[Expr, ...], indices: tuple[Index, ...]) -> Expr:
        return apply(self.op, *args, dtype=self.dtype)


class Accumulator(Expr):
    """A reduction's running value in its update, and its final value in what is stored."""

    def __init__(self, dtype: str, number: int) -> None:
        super().__init__(dtype)
        self.number = number


class DataIndex(Atom):
    """A computed integer, used in an index."""

    def __init__(self, expr: Expr) -> None:
        super().__init__()
        self.expr = expr
        self.free = expr.free


def is_float(dtype: str) -> bool:
    return not dtype.startswith("i")


def constant(dtype: str, value: float) -> Expr:
    # Keyed by its bits, since 0.0 equals -0.0 and NaN equals nothing.
    return intern(Constant, dtype, struct.pack("d", value) if is_float(dtype) else int(value))


def index_value(index: Index) -> Expr:
    if index.static is not None:
        return constant("i64", index.static)
    return index.atom.expr if isinstance(index.atom, DataIndex) else intern(IndexValue, index)


def as_index(expr: Expr) -> Index:
    if isinstance(expr, Constant):
        return Index.of(int(expr.value))
    return expr.indices[0] if isinstance(expr, IndexValue) else intern(DataIndex, expr).index


def load(buffer: Buffer, *indices: Index) -> Load:
    return intern(Load, buffer, indices)


def apply(op: str, *args: Expr, dtype: str | None = None) -> Expr:
    return intern(Apply, op, dtype or args[-1].dtype, args)


def compare(predicate: str, left: Expr, right: Expr) -> Expr:
    return apply(f"arith.cmp{'f' if is_float(left.dtype) else 'i'} {predicate}", left, right, dtype="i1")


def accumulator(dtype: str, number: int = 0) -> Expr:
    return intern(Accumulator, dtype, number)


def is_op(expr: Expr, *ops: str) -> bool:
    return isinstance(expr, Apply) and expr.op in ops


def embedded(indices: Iterable[Index]) -> tuple[Expr, ...]:
    return tuple([atom.expr for index in indices for atom in index.atoms() if isinstance(atom, DataIndex)])


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Each expression under `roots` once, operands first."""
    seen: dict[Expr, None] = {}
    _visit(roots, seen)
    return list(seen)


def _visit(exprs: Iterable[Expr], seen: dict[Expr, None]) -> None:
    """Not a closure: one that calls itself is a cycle, and stays until garbage is collected."""
    for expr in exprs:
        if expr not in seen:
            if expr.children:
                _visit(expr.children, seen)
            seen[expr] = None


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [expr for expr in walk(roots) if isinstance(expr, Load)]


def main_load(roots: list[Expr]) -> Load | None:
    """The load that moves the most data in each call."""

    def weight(read: Load) -> tuple[bool, int]:
        return not read.buffer.is_constant, product(var.extent for var in read.free).estimate()

    return max(loads(roots), key=weight, default=None)


class Rewriter:
    """Substitutes loop variables or sizes and rewrites expressions, sharing what was shared.

    `before` may replace an expression whole; `after` sees it once its operands have been rewritten.
    """

    def __init__(
        self,
        variables: Mapping[_Replaced, Index] | None = None,
        before: Callable[[Expr], Expr | None] | None = None,
        after: Callable[[Expr], Expr] | None = None,
    ) -> None:
        self._variables: Mapping[Any, Index] = variables or {}
        self._before = before
        self._after = after
        self._done: dict[Expr, Expr] = {}

    def __call__(self, expr: Expr) -> Expr:
        if expr in self._done:
            return self._done[expr]
        result = self._before(expr) if self._before else None
        if result is None:
            args, indices = tuple(map(self, expr.args)), tuple(map(self.index, expr.indices))
            result = expr if (args, indices) == (expr.args, expr.indices) else expr.rebuild(args, indices)
            if self._after:
                result = self._after(result)
        self._done[expr] = result
        return result

    def index(self, index: Index) -> Index:
        return index.replace(self._atom)

    def _atom(self, atom: Atom) -> Index | None:
        if isinstance(atom, DataIndex):
            expr = self(atom.expr)
            return None if expr is atom.expr else as_index(expr)
        return self._variables.get(atom)

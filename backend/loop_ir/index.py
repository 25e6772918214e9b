"""Sizes and indices, as polynomials with integer coefficients.

A remainder is written x - d * (x // d), so the parts of a reshaped index add up again by themselves.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from torchkiln.backend.loop_ir.size_hints import SizeHint, current_case

_serials = itertools.count()
_interned: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_Interned = TypeVar("_Interned")


def intern(kind: Callable[..., _Interned], *parts: Any) -> _Interned:
    """One object for each set of parts, so that equal trees are identical and cheap to compare."""
    found: _Interned | None = _interned.get((kind, *parts))
    if found is None:
        found = _interned.setdefault((kind, *parts), kind(*parts))
    return found


class Atom:
    """A factor of a term. `free` holds the loop variables that it depends on."""

    def __init__(self, *operands: Index) -> None:
        self.serial = next(_serials)
        self.operands = operands
        self.free: frozenset[Var] = frozenset().union(*(operand.free for operand in operands))

    @property
    def index(self) -> Index:
        return Index({(self,): 1})

    def rebuild(self, *operands: Index) -> Index:
        return self.index

    def bound(self, upper: bool) -> Index | None:
        """A limit in terms of sizes alone, if one is known."""
        return None if self.free else self.index

    def is_nonnegative(self) -> bool:
        return False

    def estimate(self) -> int:
        return SizeHint.of_length().current


class Symbol(Atom):
    """A size that is known only when the code runs."""

    def __init__(self, name: str, hint: SizeHint | None = None) -> None:
        super().__init__()
        self.name = name
        self.hint = hint or SizeHint.of_length()

    @staticmethod
    def of_input(name: str, axis: int, typical: int) -> Symbol:
        return Symbol(name, SizeHint.of_length(typical) if axis else SizeHint.of_batch(typical))

    def estimate(self) -> int:
        return self.hint.current

    def is_nonnegative(self) -> bool:
        return True


class Var(Atom):
    """A loop variable, from 0 up to `extent`."""

    def __init__(self, extent: Index | int) -> None:
        super().__init__()
        self.extent = Index.of(extent)
        self.free = frozenset((self,))

    def bound(self, upper: bool) -> Index:
        return self.extent - 1 if upper else ZERO

    def is_nonnegative(self) -> bool:
        return True


class Quotient(Atom):
    """An integer division that rounds down."""

    def __init__(self, *operands: Index) -> None:
        super().__init__(*operands)
        self._estimates: dict[str, int] = {}  # Each strided layer nests an image's size deeper.

    def rebuild(self, *operands: Index) -> Index:
        return operands[0] // operands[1]

    def bound(self, upper: bool) -> Index | None:
        numerator, denominator = self.operands
        if denominator.free or not denominator.is_nonnegative():
            return super().bound(upper)
        limit = numerator.bound(upper)
        return None if limit is None else limit // denominator

    def is_nonnegative(self) -> bool:
        return all(operand.is_nonnegative() for operand in self.operands)

    def estimate(self) -> int:
        case = current_case()
        if case not in self._estimates:
            self._estimates[case] = self.operands[0].estimate() // (self.operands[1].estimate() or 1)
        return self._estimates[case]


class Minimum(Atom):
    def rebuild(self, *operands: Index) -> Index:
        return minimum(*operands)

    def is_nonnegative(self) -> bool:
        return all(operand.is_nonnegative() for operand in self.operands)

    def estimate(self) -> int:
        return min(operand.estimate() for operand in self.operands)


class Maximum(Atom):
    def rebuild(self, *operands: Index) -> Index:
        return maximum(*operands)

    def is_nonnegative(self) -> bool:
        return any(operand.is_nonnegative() for operand in self.operands)

    def estimate(self) -> int:
        return max(operand.estimate() for operand in self.operands)


Monomial = tuple[Atom, ...]


def _serial(atom: Atom) -> int:
    return atom.serial


def _order(term: tuple[Monomial, int]) -> tuple[int, list[int]]:
    return len(term[0]), [atom.serial for atom in term[0]]


class Index:
    """A polynomial over atoms, with integer coefficients. `static` is its value, if it has no atoms."""

    __slots__ = ("_factors", "_free", "_hash", "_is_nonnegative", "_terms", "static")

    def __init__(self, factors: dict[Monomial, int]) -> None:
        """Keep `factors` without copying it. Most indices are short-lived, so the rest is lazy."""
        if 0 in factors.values():
            factors = {atoms: factor for atoms, factor in factors.items() if factor}
        self._factors = factors
        self.static = (factors.get(()) if len(factors) == 1 else None) if factors else 0
        self._is_nonnegative: bool | None = None
        self._terms: tuple[tuple[Monomial, int], ...] | None = None
        self._free: frozenset[Var] | None = None
        self._hash: int | None = None

    @staticmethod
    def of(value: Index | int) -> Index:
        return value if isinstance(value, Index) else Index({(): value})

    @property
    def terms(self) -> tuple[tuple[Monomial, int], ...]:
        """The terms in order, from the constant term up to the leading one."""
        if self._terms is None:
            self._terms = tuple(sorted(self._factors.items(), key=_order))
        return self._terms

    @property
    def free(self) -> frozenset[Var]:
        if self._free is None:
            self._free = frozenset().union(*[atom.free for atoms in self._factors for atom in atoms])
        return self._free

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self._factors.items()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self._factors == other._factors if isinstance(other, Index) else self.static == other

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index({**self._factors, (): self.offset + other}) if other else self
        return total((self, other)) if other._factors else self

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -other

    def __mul__(self, other: Index | int) -> Index:
        number = other if isinstance(other, int) else other.static
        if number is not None:
            return self if number == 1 else Index({atoms: k * number for atoms, k in self._factors.items()})
        if self.static is not None:
            return Index.of(other) * self.static
        terms: dict[Monomial, int] = {}
        for (left, a), (right, b) in itertools.product(
            self._factors.items(), Index.of(other)._factors.items()
        ):
            atoms = tuple(sorted(left + right, key=_serial)) if left and right else left + right
            terms[atoms] = terms.get(atoms, 0) + a * b
        return Index(terms)

    def __floordiv__(self, other: Index | int) -> Index:
        return _quotient(self, Index.of(other))

    def __mod__(self, other: Index | int) -> Index:
        return self - (self // other) * other

    def ceil_div(self, other: Index | int) -> Index:
        return (self + other - 1) // other

    @property
    def offset(self) -> int:
        """The constant term."""
        return self._factors.get((), 0)

    @property
    def atom(self) -> Atom | None:
        """The single atom that this index equals, or None."""
        match self.terms:
            case (((atom,), 1),):
                return atom
        return None

    def atoms(self) -> Iterator[Atom]:
        """Every atom, those inside others included."""
        for atoms in self._factors:
            for atom in atoms:
                yield atom
                for operand in atom.operands:
                    yield from operand.atoms()

    def replace(self, replacement: Callable[[Atom], Index | None]) -> Index:
        """Swap each atom for its replacement; None leaves the atom and looks inside it."""
        if self.static is not None:
            return self
        terms: dict[Monomial, int] = {}
        changed = False
        for atoms, factor in self._factors.items():
            parts = [_replace_atom(atom, replacement) for atom in atoms]
            if not any(parts):
                terms[atoms] = terms.get(atoms, 0) + factor
                continue
            changed = True
            new = product([part or atom.index for atom, part in zip(atoms, parts, strict=True)])
            for monomial, scale in new._factors.items():
                terms[monomial] = terms.get(monomial, 0) + scale * factor
        return Index(terms) if changed else self

    def stride(self, var: Var) -> Index | None:
        """How far this moves for each step of `var`; None if that varies."""
        terms = {}
        for atoms, factor in self._factors.items():
            if any(var in atom.free for atom in atoms):
                rest = tuple(atom for atom in atoms if atom is not var)
                if len(rest) != len(atoms) - 1 or any(atom.free for atom in rest):
                    return None
                terms[rest] = factor
        return Index(terms)

    def exact_div(self, divisor: Index) -> Index | None:
        """The quotient, if long division leaves nothing."""
        if divisor == 0:
            return None
        if number := divisor.static:
            is_exact = all(factor % number == 0 for factor in self._factors.values())
            return Index({atoms: k // number for atoms, k in self._factors.items()}) if is_exact else None
        lead, lead_factor = divisor.terms[-1]
        rest, parts = self, []
        while rest.terms:
            atoms, factor = rest.terms[-1]
            remaining = _without(atoms, lead)
            if remaining is None or factor % lead_factor:
                return None
            parts.append(Index({remaining: factor // lead_factor}))
            rest -= parts[-1] * divisor
        return total(parts)

    def is_nonnegative(self) -> bool:
        """True only if this is certainly not negative."""
        if self._is_nonnegative is None:
            self._is_nonnegative = all(
                factor > 0 and all(atom.is_nonnegative() for atom in atoms)
                for atoms, factor in self._factors.items()
            )
        return self._is_nonnegative

    def bound(self, upper: bool) -> Index | None:
        """The largest or smallest value over all loop variables, where that is plain to see."""
        limits = []
        for varying, scale in self._by_varying_part().items():
            if not varying:
                limits.append(scale)
                continue
            rising = scale.is_nonnegative()
            if len(varying) > 1 or not (rising or (-scale).is_nonnegative()):
                return None
            limit = varying[0].bound(upper == rising)
            if limit is None:
                return None
            limits.append(limit * scale)
        return total(limits)

    def is_below(self, limit: Index) -> bool:
        """True only if 0 <= self < limit throughout."""
        low, high = self.bound(upper=False), self.bound(upper=True)
        return (
            low is not None
            and high is not None
            and low.is_nonnegative()
            and (limit - high - 1).is_nonnegative()
        )

    def estimate(self) -> int:
        result = 0
        for atoms, factor in self._factors.items():
            term = factor
            for atom in atoms:
                term *= atom.estimate()
            result += term
        return result

    def _by_varying_part(self) -> dict[Monomial, Index]:
        groups: dict[Monomial, dict[Monomial, int]] = {}
        for atoms, factor in self._factors.items():
            varying = tuple(atom for atom in atoms if atom.free)
            groups.setdefault(varying, {})[tuple(atom for atom in atoms if not atom.free)] = factor
        return {varying: Index(scale) for varying, scale in groups.items()}


ZERO = Index({})
ONE = Index({(): 1})


def total(parts: Iterable[Index]) -> Index:
    terms: dict[Monomial, int] = {}
    for part in parts:
        for atoms, factor in part._factors.items():
            terms[atoms] = terms.get(atoms, 0) + factor
    return Index(terms)


def product(parts: Iterable[Index]) -> Index:
    result = ONE
    for part in parts:
        result = part if result is ONE else result * part
    return result


def minimum(a: Index, b: Index) -> Index:
    return a if (b - a).is_nonnegative() else b if (a - b).is_nonnegative() else intern(Minimum, a, b).index


def maximum(a: Index, b: Index) -> Index:
    return a if (a - b).is_nonnegative() else b if (b - a).is_nonnegative() else intern(Maximum, a, b).index


def flatten(indices: Iterable[Index], shape: Iterable[Index]) -> Index:
    """The row-major position of `indices`."""
    flat = ZERO
    for index, size in zip(indices, shape, strict=True):
        flat = flat * size + index
    return flat


def unflatten(flat: Index, shape: Iterable[Index]) -> list[Index]:
    """The indices of a row-major position that lies inside `shape`."""
    indices, shape = [], list(shape)
    first = next((axis for axis, size in enumerate(shape) if size != 1), 0)
    for axis, size in reversed(list(enumerate(shape))):
        above = flat // size if axis > first else ZERO
        indices.append(ZERO if size == 1 else flat - above * size)
        flat = above
    return indices[::-1]


def _replace_atom(atom: Atom, replacement: Callable[[Atom], Index | None]) -> Index | None:
    if (found := replacement(atom)) is not None or not atom.operands:
        return found
    operands = [operand.replace(replacement) for operand in atom.operands]
    return (
        None
        if all(new is old for new, old in zip(operands, atom.operands, strict=True))
        else atom.rebuild(*operands)
    )


def _without(atoms: Monomial, removed: Monomial) -> Monomial | None:
    rest = list(atoms)
    for atom in removed:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@functools.lru_cache(maxsize=512)
def _quotient(numerator: Index, divisor: Index) -> Index:
    if divisor == 1:
        return numerator
    if divisor == 0:  # only an empty tensor is divided so, and its indices are never used
        return ZERO
    if divisor.static and numerator.static is not None:
        return Index.of(numerator.static // divisor.static)
    if divisor.free:
        return intern(Quotient, numerator, divisor).index
    whole, rest = _split_multiples(numerator, divisor)
    if rest == 0 or rest.is_below(divisor):
        return whole
    inner = rest.atom
    if isinstance(inner, Quotient) and inner.operands[1].is_nonnegative() and divisor.is_nonnegative():
        return whole + inner.operands[0] // (inner.operands[1] * divisor)
    # (a * f + b) // (d * f) is a // d where b is below f.
    for factor in _shared_factors(rest, divisor):
        multiples, small = _split_multiples(rest, factor)
        if small.is_below(factor) and (reduced := divisor.exact_div(factor)) is not None:
            return whole + multiples // reduced
    return whole + intern(Quotient, rest, divisor).index


def _split_multiples(numerator: Index, divisor: Index) -> tuple[Index, Index]:
    """(a, b) such that numerator is a * divisor + b."""
    parts = []
    for varying, scale in numerator._by_varying_part().items():
        if (exact := scale.exact_div(divisor)) is not None:
            parts.append(exact * Index({varying: 1}))
        elif not varying:
            parts.extend(
                filter(None, (Index({atoms: k}).exact_div(divisor) for atoms, k in scale.terms if atoms))
            )
            if divisor.static:
                parts.append(Index.of(scale.offset // divisor.static))
    whole = total(parts)
    return whole, numerator - whole * divisor


def _shared_factors(numerator: Index, divisor: Index) -> list[Index]:
    if not divisor.is_nonnegative():
        return []
    scales = [scale for varying, scale in numerator._by_varying_part().items() if varying]
    content = math.gcd(*(factor for _, factor in divisor.terms))
    factors = [Index.of(math.gcd(scale.static, content)) if scale.static else scale for scale in scales]
    usable = (f for f in dict.fromkeys(factors) if f != 1 and f != divisor and f.is_nonnegative())
    return sorted(usable, key=Index.estimate, reverse=True)

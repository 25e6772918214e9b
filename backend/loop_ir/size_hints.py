"""Size hints: the value that a cost model assumes for a dynamic size.

A choice that would be costly if the hint were wrong is weighed for a small call and for a large one.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

_Found = TypeVar("_Found")
_SHORTEST_LENGTH = 64
_case = ContextVar("case", default="usual")


@dataclass(frozen=True)
class SizeHint:
    small: int
    usual: int
    large: int

    @classmethod
    def of_batch(cls, typical: int = 0) -> "SizeHint":
        """A first axis that is long in the example counts rows, such as a graph's edges."""
        return cls.of_length(typical) if typical > _SHORTEST_LENGTH else cls(1, 4, 16)

    @classmethod
    def of_length(cls, typical: int = 0) -> "SizeHint":
        usual = max(typical, _SHORTEST_LENGTH)
        return cls(usual, usual, 2 * usual)

    @property
    def current(self) -> int:
        return int(getattr(self, _case.get()))


def current_case() -> str:
    return _case.get()


def in_case(case: str, estimate: Callable[[], _Found]) -> _Found:
    """Call `estimate` with every size at its "small", "usual" or "large" hint."""
    token = _case.set(case)
    try:
        return estimate()
    finally:
        _case.reset(token)


def small_and_large(estimate: Callable[[], _Found]) -> tuple[_Found, _Found]:
    return in_case("small", estimate), in_case("large", estimate)

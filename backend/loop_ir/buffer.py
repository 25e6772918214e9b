"""Memory that loop nests read and write."""

from dataclasses import dataclass
from enum import Enum, auto

from torchkiln._dtypes import BY_MLIR
from torchkiln.backend.loop_ir.index import ZERO, Index, product


class Role(Enum):
    INPUT = auto()
    WEIGHT = auto()
    LITERAL = auto()
    RESULT = auto()
    TEMPORARY = auto()  # in the workspace
    CONSTANT = auto()  # made from the weights, once
    SCRATCH = auto()  # private to a thread, within one kernel


@dataclass(frozen=True)
class Border:
    """Padding stored around a buffer, so that a window reads past the edge without a test."""

    low: tuple[Index, ...]
    high: tuple[Index, ...]
    fill: float


@dataclass(eq=False)
class Buffer:
    """The memory of one tensor.

    `shape` is the tensor's own. `order` lists its axes as they lie in memory, outermost first. `number` is
    its position among the weights, inputs, literals or results. A constant buffer depends on no input. A
    `pinned` one is passed to a function that expects it whole and row-major. A result that `updates` an
    input may be given that input's own memory.
    """

    dtype: str
    shape: tuple[Index, ...]
    role: Role = Role.TEMPORARY
    number: int = 0
    is_constant: bool = False
    pinned: bool = False
    border: Border | None = None
    order: tuple[int, ...] | None = None
    updates: "Buffer | None" = None

    @property
    def is_movable(self) -> bool:
        """Whether rewrites may lay this out as they like, or do away with it."""
        return self.role is Role.TEMPORARY and not self.pinned

    @property
    def stored_shape(self) -> tuple[Index, ...]:
        if self.border is None:
            return self.shape
        sides = zip(self.border.low, self.shape, self.border.high, strict=True)
        return tuple(low + size + high for low, size, high in sides)

    @property
    def elements(self) -> Index:
        return product(self.stored_shape)

    @property
    def bytes(self) -> Index:
        return self.elements * BY_MLIR[self.dtype].size

    @property
    def memory_order(self) -> tuple[int, ...]:
        return tuple(range(len(self.shape))) if self.order is None else self.order

    def address(self, indices: tuple[Index, ...]) -> Index:
        """The position of an element, counted in elements from the start of the memory, border included."""
        stored, address = self.stored_shape, ZERO
        for axis in self.memory_order:
            address = (
                address * stored[axis] + indices[axis] + (self.border.low[axis] if self.border else ZERO)
            )
        return address

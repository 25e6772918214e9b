"""The kernel calls of an entry point as data, so that its code does not grow with the number of layers."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum


class CallField(IntEnum):
    FUNCTION = 0
    SHARED = 1  # 0 if the first thread runs it alone
    PARTS = 2  # of each thread's share
    WAITS = 3  # not 0 if a barrier follows
    FIRST_ARGUMENT = 4
    ARGUMENTS = 5


@dataclass
class CallTable:
    """A row of `CallField`s for each kernel, and two words for each argument.

    Those are the number of a base, such as a size or the workspace's address, and what to add to it.
    """

    rows: list[int] = field(default_factory=list)
    arguments: list[int] = field(default_factory=list)
    functions: dict[Hashable, int] = field(default_factory=dict)
    bases: dict[Hashable, int] = field(default_factory=dict)
    most_arguments: int = 0

    def add(self, function: Hashable, arguments: Sequence[tuple[Hashable, int]], *flags: int) -> None:
        """`flags` are the columns from SHARED to WAITS."""
        number = self.functions.setdefault(function, len(self.functions))
        self.rows += [number, *map(int, flags), len(self.arguments) // 2, len(arguments)]
        for base, offset in arguments:
            self.arguments += [self.bases.setdefault(base, len(self.bases)), offset]
        self.most_arguments = max(self.most_arguments, len(arguments))

    def definition(self, name: str) -> str:
        """The rows and then the arguments, as a global."""
        words = [*self.rows, *self.arguments]
        return (
            f"llvm.mlir.global private constant @{name}(dense<{words}> : tensor<{len(words)}xi64>)"
            f" : !llvm.array<{len(words)} x i64>"
        )

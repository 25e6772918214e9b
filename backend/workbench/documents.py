"""Text whose parts know where they came from. Imports no MLIR, so that the server can narrow it."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Fragment:
    """Part or all of `function`, computing the graph nodes or source lines `nodes`."""

    function: str
    nodes: tuple[str, ...]
    text: str


@dataclass(frozen=True)
class Document:
    text: str
    fragments: tuple[Fragment, ...] = ()

    def narrowed(self, nodes: Collection[str], functions: Collection[str]) -> str:
        """Equal kernels share one function, which names only the first one's nodes: hence `functions`."""
        wanted = set(nodes)
        kept = [part for part in self.fragments if part.function in functions or wanted & set(part.nodes)]
        return "".join(part.text.rstrip("\n") + "\n" for part in kept)

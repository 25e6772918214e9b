"""IR text with an index by function and graph node. Imports no MLIR, so the server can narrow it."""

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
        """The fragments of `nodes`, and of `functions`: equal kernels share the first one's function."""
        wanted = set(nodes)
        kept = [part for part in self.fragments if part.function in functions or wanted & set(part.nodes)]
        return "".join(part.text.rstrip("\n") + "\n" for part in kept)

"""IR text with an index by function and graph node. Imports no MLIR, so the server can narrow it."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

_NOT_APART = "// At this step the kernel is not apart from the others that come from the same source.\n"


class NamedKernel(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def nodes(self) -> Sequence[str]: ...


@dataclass(frozen=True)
class Fragment:
    """Part or all of `function`, computing the graph nodes or source lines `nodes`.

    If it is one loop nest or kernel, `kernel_nodes` are the nodes that it would be listed with.
    """

    function: str
    nodes: tuple[str, ...]
    text: str
    kernel_nodes: tuple[str, ...] | None = None


@dataclass(frozen=True)
class Document:
    text: str
    fragments: tuple[Fragment, ...] = ()

    def of_nodes(self, nodes: Collection[str], kernels: Sequence[NamedKernel]) -> str:
        """What computes any of `nodes`. Equal kernels share a function, which names only the first's."""
        wanted = set(nodes)
        functions = {kernel.name for kernel in kernels if wanted & set(kernel.nodes)}
        return _joined(p for p in self.fragments if p.function in functions or wanted & set(p.nodes))

    def of_kernel(self, number: int, kernels: Sequence[NamedKernel]) -> str:
        """One kernel's function or loop nest, or else the operations from which it is made."""
        name, wanted = kernels[number].name, set(kernels[number].nodes)
        if function := [part for part in self.fragments if part.function == name]:
            return _joined(function)
        # One operation can become several kernels. Those are told apart by their order.
        alike = [each for each, kernel in enumerate(kernels) if set(kernel.nodes) == wanted]
        nests = [p for p in self.fragments if p.kernel_nodes is not None and set(p.kernel_nodes) == wanted]
        if len(nests) == len(alike):
            return _joined([nests[alike.index(number)]])
        others = [kernel for each, kernel in enumerate(kernels) if each != number]
        functions, elsewhere = {kernel.name for kernel in others}, {n for k in others for n in k.nodes}
        related = [p for p in self.fragments if wanted & set(p.nodes) and p.function not in functions]
        kept = [part for part in related if not (set(part.nodes) - wanted) & elsewhere] or related
        is_shared = any(elsewhere & set(part.nodes) for part in kept)
        return _NOT_APART * is_shared + _joined(kept)


def _joined(fragments: Iterable[Fragment]) -> str:
    return "".join(part.text.rstrip("\n") + "\n" for part in fragments)

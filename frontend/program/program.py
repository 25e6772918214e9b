"""The one form that every model takes before it is lowered. `capture.capture` makes one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from torchkiln.frontend.program.binding import Binder
from torchkiln.frontend.program.signature import Signature


@dataclass(frozen=True)
class Origin:
    """Where an operation came from. `module` is a dotted path, empty for the root.

    `generated` marks a line of the code that FX wrote, for a model saved without its own source lines.
    `line` is 0 where nothing was recorded.
    """

    op: str
    module: str = ""
    file: str = ""
    line: int = 0
    text: str = ""
    generated: bool = False

    @property
    def source(self) -> str:
        """`file:line: text`, or nothing."""
        if not self.file:
            return ""
        place = f"{self.file}:{self.line}{' (generated code)' if self.generated else ''}"
        return f"{place}: {self.text}" if self.text else place

    def __str__(self) -> str:
        module = f" in {self.module}" if self.module else ""
        return f"{self.op}{module} at {self.source}" if self.file else f"{self.op}{module}"


def origin_of(node: fx.Node) -> Origin:
    origin: Origin | None = node.meta.get("origin")
    return origin or Origin(str(node.target))


@dataclass(frozen=True)
class Weight:
    """A parameter, buffer or constant. `read` gives the model's own tensor as it is now, not a copy."""

    name: str
    read: Callable[[], torch.Tensor]
    is_checked: bool = False  # The graph is right only for some values, and `read` raises for the others.


@dataclass(frozen=True)
class Program:
    """A functional graph of ATen operations, not yet decomposed.

    Its placeholders are `weights`, then `signature.inputs`, then `state` (the buffers that the model
    changes), all tensors. Its output is a flat tuple of tensors: the model's own, then a new value for each
    of `signature.mutated`. Each node has `meta["val"]` (a fake tensor, a list of them or a symbolic number)
    and `meta["origin"]`. Branches and loops are the nodes of `control`, which hold their bodies.
    """

    graph: fx.Graph
    weights: tuple[Weight, ...]
    state: tuple[Weight, ...]
    signature: Signature
    notes: tuple[str, ...] = ()
    autocast: torch.dtype | None = None  # the setting that it was captured under
    layout_reader: Origin | None = None  # an operation whose result depends on strides

    @property
    def binder(self) -> Binder:
        assert self.signature.binder, "only a piece of a model lacks one"
        return self.signature.binder

    @property
    def placeholders(self) -> list[fx.Node]:
        return [node for node in self.graph.nodes if node.op == "placeholder"]

    @property
    def inputs(self) -> list[fx.Node]:
        return self.placeholders[len(self.weights) :][: len(self.signature.inputs)]

    @property
    def results(self) -> tuple[fx.Node, ...]:
        results: tuple[fx.Node, ...] = self.graph.output_node().args[0]  # type: ignore[assignment]
        return results


def fresh_seed() -> torch.Tensor:
    """The last argument of code that draws random numbers."""
    return torch.randint(2**62, (), device="cpu")


def autocast_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None

"""One operation that PyTorch runs."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torchkiln._errors import Code, TorchKilnError
from torchkiln._fallback.sizes import Declared, Known, Mismatch, Sizes, formula_of
from torchkiln._fallback.stage import is_number
from torchkiln._torch.ops import disable_autocast
from torchkiln.frontend.program.evaluation import reason, run_node
from torchkiln.frontend.program.program import origin_of

Values = dict[fx.Node, Any]


def parts_of(node: fx.Node) -> list[fx.Node]:
    """The nodes that each pick one of this node's several results."""
    picks = [user for user in node.users if user.target is operator.getitem]
    return [each for pick in picks for each in (pick, *parts_of(pick))]


def is_single(node: fx.Node) -> bool:
    """Whether its value is one tensor or one number."""
    return is_number(node) or torch.is_tensor(node.meta.get("val"))


def reader_of(arguments: Any) -> Callable[[Values, Sizes], Any]:
    """Gives the values of a tree of arguments in one call."""
    numbers = {}

    def note(node: fx.Node) -> fx.Node:
        if is_number(node) or node.meta.get("val") is None:
            numbers[node] = formula_of(node.meta.get("val"))
        return node

    fx.map_arg(arguments, note)
    return lambda values, sizes: fx.map_arg(
        arguments, lambda node: numbers[node](sizes) if node in numbers else values[node]
    )


class ResultStore:
    """Stores a node's results, once they prove to be what the graph declares."""

    def __init__(self, node: fx.Node, known: Known) -> None:
        self._node = node
        self._picks: list[Any] = parts_of(node)
        self._singles = [each for each in (node, *self._picks) if is_single(each)]
        self._declared = Declared([each.meta["val"] for each in self._singles], known)
        self.shown = self._declared.shown

    def store(self, result: Any, values: Values, sizes: Sizes) -> None:
        values[self._node] = result
        try:
            for pick in self._picks:
                values[pick] = values[pick.args[0]][pick.args[1]]
            self._declared.read([values[each] for each in self._singles], sizes)
        except (Mismatch, IndexError) as mismatch:
            raise TorchKilnError(
                f"{origin_of(self._node)} gave {mismatch}.",
                code=Code.CHECK_FAILED,
                hint="Check the inputs' sizes. A custom operator's register_fake must describe its results.",
            ) from None


class EagerOperation:
    """A node that runs in PyTorch. `why` says what keeps it from compiling."""

    def __init__(self, node: fx.Node, why: str, known: Known) -> None:
        self.node, self.why = node, why
        self.results = ResultStore(node, known)
        self._sources = node.all_input_nodes
        self._operands = reader_of(self._sources)

    def run(self, values: Values, sizes: Sizes) -> None:
        operands = dict(zip(self._sources, self._operands(values, sizes), strict=True))
        try:
            with torch.no_grad(), disable_autocast():  # the graph has its casts already
                result = run_node(self.node, operands)
        except Exception as error:
            raise TorchKilnError(
                f"{origin_of(self.node)} runs in PyTorch, and raised {reason(error)}",
                code=Code.MODEL_RAISED,
                stage="run",
                hint="Check the sizes and values of the inputs.",
            ) from error
        self.results.store(result, values, sizes)

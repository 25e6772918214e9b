"""Alias analysis for branches and loops: the operands that they write to, and those that they may return."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from torchkiln.frontend.program import control


class Aliases:
    """May-alias sets for roots, the nodes that are not views. A root may be any of its `sources`."""

    def __init__(self, root_of: Callable[[fx.Node], fx.Node]) -> None:
        self._root_of = root_of
        self._sources: dict[fx.Node, set[Hashable]] = {}

    def sources(self, value: Any) -> set[Hashable]:
        if not isinstance(value, fx.Node) or not hasattr(value.meta.get("val"), "shape"):
            return set()
        root = self._root_of(value)
        return self._sources.get(root, {root})

    def others(self, root: fx.Node) -> list[fx.Node]:
        """The other roots that a write to this one may reach."""
        mine = self.sources(root)
        merged = [node for node, sources in self._sources.items() if not sources.isdisjoint(mine)]
        return [node for node in (*merged, *mine) if isinstance(node, fx.Node) and node is not root]

    def overlap(self, value: Any, others: Iterable[Any]) -> bool:
        return any(not self.sources(value).isdisjoint(self.sources(other)) for other in others)

    def merge(self, node: fx.Node, sources: Sequence[set[Hashable]]) -> None:
        """`sources` has an entry for each result of a branch or loop."""
        for user in node.users:
            if user.target is operator.getitem:
                self._sources[user] = {user, *sources[user.args[1]]}  # type: ignore[index]


@dataclass(frozen=True)
class Effects:
    """The writes and aliases of one body. A source is a placeholder's index, or memory that the body made."""

    changed: dict[int, fx.Node]
    listed: set[int]
    results: list[set[Hashable]]
    listed_results: set[int]

    @classmethod
    def of(
        cls,
        body: control.Body,
        changed: Mapping[fx.Node, fx.Node],
        listed: set[Hashable],
        results: Sequence[set[Hashable]],
    ) -> "Effects":
        places: dict[Hashable, int] = {node: place for place, node in enumerate(body.placeholders)}
        return cls(
            {places[node]: value for node, value in changed.items()},
            {places[source] for source in listed if source in places},
            [{places.get(source, (source,)) for source in sources} for sources in results],
            {place for place, sources in enumerate(results) if not listed.isdisjoint(sources)},
        )

    def repeats_safely(self, carried: int) -> bool:
        """Whether what one iteration writes to is, in the next, known under one name only."""
        for place in self.changed:
            mine = self.results[place] - {place} if place < carried else set()
            others = set().union(*self.results[:place], *self.results[place + 1 :])
            is_borrowed = any(isinstance(source, int) for source in mine)
            if is_borrowed or others & {place, *mine} or place in self.listed | self.listed_results:
                return False
        return True


def result_sources(
    effects: Sequence[Effects], given: Sequence[set[Hashable]], carried: int
) -> list[set[Hashable]]:
    """`given` has the operands' sources. A loop may run zero times, or pass a tensor from slot to slot."""
    found = [set().union(*each) for each in zip(*(effect.results for effect in effects), strict=True)]
    for _ in range(carried):
        found = [
            sources.union({place}, *(found[n] for n in sources if isinstance(n, int) and n < carried))
            for place, sources in enumerate(found)
        ]
    return [set().union(*(given[n] if isinstance(n, int) else {n} for n in sources)) for sources in found]


def with_written_operands(
    node: fx.Node, effects: Sequence[Effects], written: Sequence[int]
) -> dict[int, fx.Node | None]:
    """Makes a result of each written operand. What a loop carried at first is left with no known value."""
    bodies, head, operands = node.args
    assert isinstance(operands, tuple | list)
    carried: list[Any] = list(head) if node.target is control.loop else []  # type: ignore[arg-type]
    moved = [place for place in written if place >= len(carried)]
    for body, effect in zip(control.bodies_of(node), effects, strict=True):
        placeholders = body.placeholders
        if not carried or effect is effects[1]:
            last = [effect.changed.get(place, placeholders[place]) for place in moved]
            body.graph.output_node().args = ((*body.results, *last),)
        for place in reversed(moved if carried else ()):
            placeholders[len(carried) - 1].append(placeholders[place])
    given, count = [*carried, *operands], len(node.meta["val"])
    if carried:
        rest = tuple(given[place] for place in range(len(carried), len(given)) if place not in moved)
        node.args = (bodies, (*carried, *(given[place] for place in moved)), rest)
    node.meta["val"] = [*node.meta["val"], *(given[place].meta["val"] for place in moved)]
    values: dict[int, fx.Node | None] = dict.fromkeys(written)
    for index, place in enumerate(moved, count):
        values[place] = result = node.graph.call_function(operator.getitem, (node, index))
        result.meta = {**node.meta, "val": node.meta["val"][index]}
    return values

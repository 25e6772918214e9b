"""Branches and loops that are decided at run time: every path is traced, each into a region of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from torchkiln._torch.shapes import GuardOnDataDependentSymNode, assume
from torchkiln.frontend.program.symbols import expression_of, from_data
from torchkiln.frontend.torchscript.abstract_values import (
    AbstractContainer,
    AbstractTensor,
    AbstractValue,
    Invariant,
    Joiner,
    JoinError,
    unpacked,
)
from torchkiln.frontend.torchscript.scopes import OuterVariables, RegionScope
from torchkiln.frontend.torchscript.values import ModelException, Uninitialised
from torchkiln.frontend.tracing.marking import Marker

# Runs a block on its arguments, given how it is to see each variable from outside it.
RunBlock = Callable[[Sequence[Any], Callable[[Any], Any]], list[Any]]

_FLAG, _COUNTER = AbstractTensor(torch.bool, (), bool), AbstractTensor(torch.int64, (), int)


@dataclass(frozen=True)
class _TracedPath:
    """One path through a region. `state` is its results, then the contents of the outer containers."""

    region: int
    scope: RegionScope
    state: Any
    form: AbstractValue


class ControlFlowTracer:
    """Traces one branch or loop. `failure` gives the message for an error of the traced operation."""

    def __init__(self, marker: Marker, around: OuterVariables, failure: Callable[[Exception], str]) -> None:
        self._marker, self._around, self._failure = marker, around, failure
        self._joiner = Joiner(marker)

    def branch(self, condition: torch.SymBool, blocks: Sequence[RunBlock], *, only_sizes: bool) -> list[Any]:
        before, expression = self._before(()), condition.node.expr
        on_inputs = not all(map(from_data, expression.free_symbols))

        def side(block: RunBlock, holds: sympy.Basic) -> _TracedPath:
            region = self._marker.new_region()
            with self._marker.inside(region):
                scope = RegionScope(self._marker, self._around, rename_inputs=on_inputs)
                assumed = scope.inward_size(holds)
                if assumed.free_symbols and assumed.free_symbols.isdisjoint(holds.free_symbols):
                    assume(self._marker.number(assumed))
                errors = (ModelException,) if on_inputs else (RuntimeError, IndexError, ZeroDivisionError)
                return self._run(region, scope, unpacked(before, iter(()), scope.inward), block, errors)

        paths = side(blocks[0], expression), side(blocks[1], sympy.Not(expression))
        if only_sizes and (truths := self._truths(expression, paths, before)) is not None:
            sources = [condition, *(value for path in paths for value in path.state[0])]
            return [self._marker.number(truth, *sources) for truth in truths]
        form = self._joiner.joined(*(path.form for path in paths))
        for path in paths:
            with self._marker.inside(path.region):
                self._marker.mark("yield", *self._joiner.packed(form, path.state))
        leaves = self._marker.mark(
            "branch", [path.region for path in paths], condition, gives=self._joiner.fakes(form)
        )
        return self._after(form, leaves)

    def _truths(
        self, condition: sympy.Basic, paths: Sequence[_TracedPath], before: AbstractContainer
    ) -> list[Any] | None:
        """The results as expressions, if the branch is only an `and` or `or` of conditions on sizes."""
        if not all(
            isinstance(path.form, AbstractContainer) and path.form.forms[1:] == before.forms[1:]
            for path in paths
        ):
            return None
        truths = []
        for values in zip(*(path.state[0] for path in paths), strict=True):
            if not all(isinstance(value, bool | torch.SymBool) for value in values):
                return None
            yes, no = (path.scope.outward_size(value) for path, value in zip(paths, values, strict=True))
            if yes is None or no is None:
                return None
            truths.append(condition | no if yes == sympy.true else (condition & yes) | (~condition & no))
        return truths

    def loop(self, first: int, count: Any, proceed: Any, carried: Sequence[Any], body: RunBlock) -> list[Any]:
        """Traces a loop from iteration `first`, again and again until its carried values are stable."""
        marker, joiner = self._marker, self._joiner
        form: AbstractValue = self._before(carried)
        while True:
            iteration, head = self._iteration(form, count, body)
            form, narrower = joiner.joined(form, iteration.form), form
            if form == narrower:
                break
        with marker.inside(iteration.region):
            marker.mark("yield", *head, *joiner.packed(form, iteration.state))
        test = marker.new_region()
        with marker.inside(test):
            marker.mark("yield", marker.mark("carried", gives=joiner.fakes(_with_head(form)))[0])
        if isinstance(count, torch.SymInt):  # Export takes a dynamic size to be positive, but 0 is admitted.
            count = marker.mark("renamed", count, gives=marker.new_number(int))
        initial = joiner.packed(form, (tuple(carried), *self._around.contents()))
        start = [continues(proceed, first, count), first, *initial]
        leaves = marker.mark("loop", [test, iteration.region], start, gives=joiner.fakes(_with_head(form)))
        return self._after(form, leaves[2:])

    def _iteration(self, form: AbstractValue, count: Any, body: RunBlock) -> tuple[_TracedPath, list[Any]]:
        """Traces the body. Also returns whether there is a next iteration, and its index."""
        marker, proceed = self._marker, False
        region = marker.new_region()

        def step(carried: Sequence[Any], inward: Callable[[Any], Any]) -> list[Any]:
            nonlocal proceed
            proceed, *results = body([index, *carried], inward)
            return results

        with marker.inside(region):
            scope = RegionScope(marker, self._around)
            fakes = self._joiner.fakes(_with_head(form), scope.inward_size)
            _, index, *leaves = marker.mark("carried", gives=fakes)
            limit = scope.inward(count)
            assume(index >= 0)
            if limit is not None:
                assume(index < marker.number(_positive_count(expression_of(limit))))
            path = self._run(
                region, scope, unpacked(form, iter(leaves), scope.inward), step, (ModelException,)
            )
            return path, [continues(proceed, index + 1, limit), index + 1]

    def _before(self, arguments: Sequence[Any]) -> AbstractContainer:
        parts = [_unchanged(part) for part in (tuple(arguments), *self._around.contents())]
        return AbstractContainer(tuple, tuple(range(len(parts))), tuple(parts))

    def _run(
        self,
        region: int,
        scope: RegionScope,
        state: Any,
        block: RunBlock,
        errors: tuple[type[Exception], ...],
    ) -> _TracedPath:
        """Traces one path. One of the `errors` becomes a check, which fails only the calls that take it."""
        before = self._around.contents()
        try:
            self._around.fill(state[1:])
            state = (tuple(block(state[0], scope.inward)), *self._around.contents())
        except GuardOnDataDependentSymNode:
            raise
        except errors as error:
            self._marker.sizes.pending_fresh_unbacked_symbols.clear()
            self._marker.mark("require", False, self._failure(error))
            state = Uninitialised()
        finally:
            self._around.fill(before)
        return _TracedPath(region, scope, state, scope.described(state))

    def _after(self, form: AbstractValue, leaves: Sequence[Any]) -> list[Any]:
        if not isinstance(form, AbstractContainer):
            raise ModelException("every path through a branch raises")
        for container, now in zip(self._around.containers, form.forms[1:], strict=True):
            if id(container) in self._joiner.copied and now != _unchanged(container):
                raise JoinError("changes a list or dict in place on one path and replaces it on another")
        results, *contents = unpacked(form, iter(leaves))
        self._around.fill(contents)
        return list(results)


def continues(proceed: Any, index: Any, count: Any) -> Any:
    if count is None or proceed is False:
        return proceed
    within = index < count
    return within if proceed is True or within is False else proceed if within is True else proceed & within


def _unchanged(container: Any) -> AbstractContainer:
    keys = tuple(container if isinstance(container, dict) else range(len(container)))
    parts = (item if isinstance(item := container[key], Uninitialised) else Invariant(item) for key in keys)
    return AbstractContainer(type(container), keys, tuple(parts))


def _with_head(form: AbstractValue) -> AbstractValue:
    return AbstractContainer(tuple, (0, 1, 2), (_FLAG, _COUNTER, form))


def _positive_count(count: sympy.Basic) -> sympy.Basic:
    """Simplifies a range's length, `max(0, n)`, to the `n` that it is inside the loop."""
    if type(count).__name__ == "Max" and len(count.args) == 2 and 0 in count.args:
        return next(term for term in count.args if term != 0)
    return count

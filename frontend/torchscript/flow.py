"""Branches and loops that are decided at run time: every path is traced, each into a region of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from torchkiln._torch.shapes import GuardOnDataDependentSymNode, assume
from torchkiln.frontend.program.symbols import expression_of, from_data
from torchkiln.frontend.torchscript.forms import Form, Forms, Items, Mismatch, Same, Shaped, unpacked
from torchkiln.frontend.torchscript.scopes import Scope, Surroundings
from torchkiln.frontend.torchscript.values import Raised, Unset
from torchkiln.frontend.tracing.marking import Marker

# Runs a block on its arguments, given how it is to see each variable from outside it.
Block = Callable[[Sequence[Any], Callable[[Any], Any]], list[Any]]

_FLAG, _COUNTER = Shaped(torch.bool, (), bool), Shaped(torch.int64, (), int)


@dataclass(frozen=True)
class _Path:
    """`state` is the block's results, then the contents of the cells around it."""

    region: int
    scope: Scope
    state: Any
    form: Form


class ControlFlowTracer:
    """One branch or loop. `failure` words an error of the operation that is being traced."""

    def __init__(self, marker: Marker, around: Surroundings, failure: Callable[[Exception], str]) -> None:
        self._marker, self._around, self._failure = marker, around, failure
        self._forms = Forms(marker)

    def branch(self, condition: torch.SymBool, blocks: Sequence[Block], *, only_numbers: bool) -> list[Any]:
        before, expression = self._before(()), condition.node.expr
        on_inputs = not all(map(from_data, expression.free_symbols))

        def side(block: Block, holds: sympy.Basic) -> _Path:
            region = self._marker.new_region()
            with self._marker.inside(region):
                scope = Scope(self._marker, self._around, rename_inputs=on_inputs)
                assumed = scope.inward_size(holds)
                if assumed.free_symbols and assumed.free_symbols.isdisjoint(holds.free_symbols):
                    assume(self._marker.number(assumed))
                errors = (Raised,) if on_inputs else (RuntimeError, IndexError, ZeroDivisionError)
                return self._run(region, scope, unpacked(before, iter(()), scope.inward), block, errors)

        paths = side(blocks[0], expression), side(blocks[1], sympy.Not(expression))
        if only_numbers and (truths := self._truths(expression, paths, before)) is not None:
            sources = [condition, *(value for path in paths for value in path.state[0])]
            return [self._marker.number(truth, *sources) for truth in truths]
        form = self._forms.joined(*(path.form for path in paths))
        for path in paths:
            with self._marker.inside(path.region):
                self._marker.mark("yield", *self._forms.packed(form, path.state))
        leaves = self._marker.mark(
            "branch", [path.region for path in paths], condition, gives=self._forms.fakes(form)
        )
        return self._after(form, leaves)

    def _truths(self, condition: sympy.Basic, paths: Sequence[_Path], before: Items) -> list[Any] | None:
        """`a and b` on sizes is a branch in TorchScript, but needs none in compiled code."""
        if not all(
            isinstance(path.form, Items) and path.form.forms[1:] == before.forms[1:] for path in paths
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

    def loop(self, first: int, count: Any, proceed: Any, carried: Sequence[Any], body: Block) -> list[Any]:
        """From turn `first` to `count`, if any. The body is traced until all that it changes is carried."""
        marker, forms = self._marker, self._forms
        form: Form = self._before(carried)
        while True:
            turn, head = self._turn(form, count, body)
            form, narrower = forms.joined(form, turn.form), form
            if form == narrower:
                break
        with marker.inside(turn.region):
            marker.mark("yield", *head, *forms.packed(form, turn.state))
        test = marker.new_region()
        with marker.inside(test):
            marker.mark("yield", marker.mark("carried", gives=forms.fakes(_with_head(form)))[0])
        if isinstance(count, torch.SymInt):  # Export takes a dynamic size to be positive, but 0 is admitted.
            count = marker.mark("renamed", count, gives=marker.new_number(int))
        initial = forms.packed(form, (tuple(carried), *self._around.contents()))
        start = [goes_on(proceed, first, count), first, *initial]
        leaves = marker.mark("loop", [test, turn.region], start, gives=forms.fakes(_with_head(form)))
        return self._after(form, leaves[2:])

    def _turn(self, form: Form, count: Any, body: Block) -> tuple[_Path, list[Any]]:
        """Also gives whether there is a next turn, and its index."""
        marker, proceed = self._marker, False
        region = marker.new_region()

        def step(carried: Sequence[Any], inward: Callable[[Any], Any]) -> list[Any]:
            nonlocal proceed
            proceed, *results = body([index, *carried], inward)
            return results

        with marker.inside(region):
            scope = Scope(marker, self._around)
            fakes = self._forms.fakes(_with_head(form), scope.inward_size)
            _, index, *leaves = marker.mark("carried", gives=fakes)
            limit = scope.inward(count)
            assume(index >= 0)
            if limit is not None:
                assume(index < marker.number(_above_zero(expression_of(limit))))
            path = self._run(region, scope, unpacked(form, iter(leaves), scope.inward), step, (Raised,))
            return path, [goes_on(proceed, index + 1, limit), index + 1]

    def _before(self, arguments: Sequence[Any]) -> Items:
        parts = [_unchanged(part) for part in (tuple(arguments), *self._around.contents())]
        return Items(tuple, tuple(range(len(parts))), tuple(parts))

    def _run(
        self, region: int, scope: Scope, state: Any, block: Block, errors: tuple[type[Exception], ...]
    ) -> _Path:
        """One of the `errors` fails the calls that take this path, and no others."""
        before = self._around.contents()
        try:
            self._around.fill(state[1:])
            state = (tuple(block(state[0], scope.inward)), *self._around.contents())
        except GuardOnDataDependentSymNode:
            raise
        except errors as error:
            self._marker.sizes.pending_fresh_unbacked_symbols.clear()
            self._marker.mark("require", False, self._failure(error))
            state = Unset()
        finally:
            self._around.fill(before)
        return _Path(region, scope, state, scope.described(state))

    def _after(self, form: Form, leaves: Sequence[Any]) -> list[Any]:
        if not isinstance(form, Items):
            raise Raised("every path through a branch raises")
        for cell, now in zip(self._around.cells, form.forms[1:], strict=True):
            if id(cell) in self._forms.copied and now != _unchanged(cell):
                raise Mismatch("changes a list or dict in place on one path and replaces it on another")
        results, *contents = unpacked(form, iter(leaves))
        self._around.fill(contents)
        return list(results)


def goes_on(proceed: Any, index: Any, count: Any) -> Any:
    if count is None or proceed is False:
        return proceed
    within = index < count
    return within if proceed is True or within is False else proceed if within is True else proceed & within


def _unchanged(container: Any) -> Items:
    keys = tuple(container if isinstance(container, dict) else range(len(container)))
    parts = (item if isinstance(item := container[key], Unset) else Same(item) for key in keys)
    return Items(type(container), keys, tuple(parts))


def _with_head(form: Form) -> Form:
    return Items(tuple, (0, 1, 2), (_FLAG, _COUNTER, form))


def _above_zero(count: sympy.Basic) -> sympy.Basic:
    """The length of a range is `max(0, n)`, which is `n` for as long as the loop runs."""
    if type(count).__name__ == "Max" and len(count.args) == 2 and 0 in count.args:
        return next(term for term in count.args if term != 0)
    return count

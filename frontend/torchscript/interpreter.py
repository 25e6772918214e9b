"""Walks a ScriptModule's inlined graph, calling each operation, so that a tracer records them.

A branch or loop on constants and static sizes is followed here. `control_flow` traces any other.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.shapes import GuardOnDataDependentSymNode, statically_known_true
from torchkiln.frontend.program.bugs import internal_error, raised_by_torchkiln
from torchkiln.frontend.program.evaluation import reason
from torchkiln.frontend.program.origins import attributed_to
from torchkiln.frontend.program.program import Origin
from torchkiln.frontend.program.symbols import from_data, symbols_in
from torchkiln.frontend.torchscript import batch_norm, blocks, lists, operations, wrapped_numbers
from torchkiln.frontend.torchscript.abstract_values import JoinError
from torchkiln.frontend.torchscript.attributes import ModuleAttributes
from torchkiln.frontend.torchscript.control_flow import ControlFlowTracer, RunBlock, continues
from torchkiln.frontend.torchscript.scopes import OuterVariables
from torchkiln.frontend.torchscript.sources import SourceLocator
from torchkiln.frontend.torchscript.values import (
    ModelException,
    RuntimeOptional,
    ScriptInstance,
    UnsupportedScript,
)
from torchkiln.frontend.tracing.export import depends_on_data
from torchkiln.frontend.tracing.marking import TOP, Marker

MAX_UNROLLED_STEPS = 100_000
_LONG_LOOP = 256  # More iterations than this, over a whole nest of loops, compile faster as a loop.
_SHORT_LOOP = 16  # An inner loop of no more than this is unrolled, however often it is entered.
_NO_LIMIT = 2**63 - 1  # the count of a `while`
_MAX_PEELED_ITERATIONS = 2
_MAX_FORKS = 16
_UNTRACEABLE = (UnsupportedScript, TorchKilnError, RuntimeError, IndexError, TypeError)
_PROGRAMMING_ERRORS = (TypeError, AttributeError, AssertionError, NameError, StopIteration)


class _InterpreterBug(Exception):
    """Carries a node and its error past the handlers that fall back to unrolling."""


class ScriptInterpreter:
    """Interprets one call.

    With `duplicate_tails`, the code after a branch is traced on each side, so that it knows what it aliases.
    """

    def __init__(
        self,
        attributes: ModuleAttributes,
        constants: dict[int, Any],
        sources: SourceLocator,
        duplicate_tails: bool,
    ) -> None:
        self._attributes, self._constants, self._sources, self._duplicate_tails = (
            attributes,
            constants,
            sources,
            duplicate_tails,
        )
        self._forks = itertools.count()
        self._marker = Marker()
        self._values: dict[int, Any] = {}
        self._unrolled = 0  # iterations so far; a loop that was kept counts as a short one
        self._repeats = 1  # the product of the constant counts of the enclosing loops
        self._node: Any = None
        self._special: dict[str, Callable[[Any, list[Any]], Sequence[Any]]] = {
            "prim::Constant": self._constant,
            "prim::GetAttr": lambda node, inputs: [attributes.get(node, inputs[0])],
            "prim::SetAttr": lambda node, inputs: attributes.set(node.s("name"), *inputs),
            "prim::CreateObject": lambda node, _: [ScriptInstance()],
            "prim::Loop": self._loop,
            **operations.STRUCTURAL,
        }

    def run(self, graph: Any, arguments: Sequence[Any]) -> Any:
        try:
            (result,) = self._block(graph.block(), arguments)
        except _InterpreterBug as bug:
            failed, error = bug.args
            raise internal_error(self._sources.origin(failed), error) from error
        if node := self._attributes.changed_container():
            raise _refusal(self._sources.origin(node), "reads a list or dict that the call then changes")
        return self._attributes.write_back(
            _returned(result, self._sources.origin(self._node or graph.return_node()))
        )

    def _block(self, block: Any, arguments: Sequence[Any]) -> list[Any]:
        self._values.update(zip((value.unique() for value in block.inputs()), arguments, strict=True))
        return self._run([*block.nodes(), block.returnNode()])

    def _run(self, nodes: Sequence[Any]) -> list[Any]:
        """Runs the rest of a block, and returns the inputs of its last node."""
        for place, node in enumerate(nodes[:-1]):
            self._node, inputs = node, [self._values[value.unique()] for value in node.inputs()]
            try:
                if node.kind() != "prim::If":
                    self._define(node, self._special.get(node.kind(), self._operation)(node, inputs))
                elif (results := self._branch(nodes[place:], _simplified(inputs[0]))) is not None:
                    return results
            except GuardOnDataDependentSymNode as error:
                raise depends_on_data(self._sources.origin(node)) from error
            except UnsupportedScript as error:
                raise _refusal(self._sources.origin(node), str(error) or "is not supported") from error
            except _PROGRAMMING_ERRORS as error:
                if raised_by_torchkiln(error):
                    raise _InterpreterBug(node, error) from error
                raise
        return [self._values[value.unique()] for value in nodes[-1].inputs()]

    def _define(self, node: Any, results: Sequence[Any]) -> None:
        self._values.update(zip((value.unique() for value in node.outputs()), results, strict=True))

    def _operation(self, node: Any, inputs: list[Any]) -> Sequence[Any]:
        with attributed_to(self._sources.origin(node)):
            result = operations.call(
                node, batch_norm.with_explicit_updates(node, inputs) if self._duplicate_tails else inputs
            )
        count = node.outputsSize()
        return [result] if count == 1 else result if count else []

    def _constant(self, node: Any, _: list[Any]) -> list[Any]:
        key = node.output().unique()
        return [self._attributes.with_weights(f"constant_{key}", self._constants[key])]

    def _branch(self, nodes: Sequence[Any], condition: Any) -> list[Any] | None:
        """Runs the branch that `nodes` start with. If it has to run them all, it gives their results."""
        node, sides = nodes[0], list(nodes[0].blocks())
        raising = [blocks.always_raises(side) for side in sides]
        # The signature checks a condition on the inputs' sizes, before anything runs.
        is_precondition = any(raising) and not _on_data(condition) and self._marker.region == TOP
        if not isinstance(condition, bool) and not is_precondition:
            with attributed_to(self._sources.origin(node)):
                if raising.count(True) == 1:
                    holds = torch.sym_not(condition) if raising[0] else condition
                    self._marker.mark("require", holds, self._message_of(node, sides[raising[1]]))
                    condition = raising[1]
                else:
                    try:
                        return self._both_sides(nodes, condition)
                    except _UNTRACEABLE:
                        if _on_data(condition):
                            raise
        # On a dynamic size this leaves a check, which refuses the calls that would take the other side.
        self._define(node, self._block(sides[not condition], []))
        return None

    def _both_sides(self, nodes: Sequence[Any], condition: Any) -> list[Any] | None:
        """Traces both sides. If their values cannot be joined, each side takes the rest of the block too."""
        node = nodes[0]

        def kept(span: Sequence[Any], run: Callable[[Any, Sequence[Any]], list[Any]]) -> list[Any]:
            paths = [self._within(span, partial(run, side)) for side in node.blocks()]
            return self._flow(span).branch(condition, paths, only_sizes=blocks.only_sizes(span))

        def to_the_end(side: Any, _: Sequence[Any]) -> list[Any]:
            self._define(node, self._block(side, []))
            return self._run(nodes[1:])

        if not self._duplicate_tails or next(self._forks) >= _MAX_FORKS:
            try:
                self._define(node, kept([node], self._block))
                return None
            except JoinError:
                if len(nodes) == 2 or next(self._forks) >= _MAX_FORKS:
                    raise
        return kept(nodes, to_the_end)

    def _message_of(self, node: Any, block: Any) -> str:
        """The message that a block raises, found by running it in a region that nothing uses."""
        around = self._around([node])
        before = around.contents()
        try:
            with self._marker.inside(self._marker.new_region()):
                self._block(block, [])
        except ModelException as error:
            return self._failure(error)
        except _UNTRACEABLE:
            pass
        finally:
            around.fill(before)
        return f"the model raises an exception at {self._sources.origin(node).source}"

    def _loop(self, node: Any, inputs: list[Any]) -> list[Any]:
        count, proceed, *carried = inputs
        count = None if isinstance(count, int) and count == _NO_LIMIT else count
        repeats = self._repeats
        self._repeats *= max(count, 1) if isinstance(count, int) else 1
        try:
            return self._unroll_or_keep(node, count, proceed, carried)
        finally:
            self._repeats = repeats

    def _is_long(self, count: Any, index: int, unrolled: int) -> bool:
        """Whether a loop is too long to unroll, when its first `index` iterations have cost `unrolled`."""
        if count is None:
            return index > _LONG_LOOP or (index > _SHORT_LOOP and unrolled > _LONG_LOOP)
        if isinstance(count, torch.SymInt) or (count > _SHORT_LOOP and self._repeats > _LONG_LOOP):
            return True
        return bool(count - index > 1 and unrolled * count > _LONG_LOOP * index)

    def _unroll_or_keep(self, node: Any, count: Any, proceed: Any, carried: list[Any]) -> list[Any]:
        (body,), start = node.blocks(), self._unrolled
        may_keep, peeled = True, 0
        for index in itertools.count():
            condition = _simplified(continues(proceed, index, count))
            if condition is False:
                break
            is_long = self._is_long(count, index, self._unrolled - start)
            if _on_data(condition) or (may_keep and (condition is not True or is_long)):
                self._unrolled += _SHORT_LOOP - 1
                try:
                    with attributed_to(self._sources.origin(node)):
                        iteration = self._within([node], partial(self._block, body))
                        return self._flow([node], proceed, *carried).loop(
                            index, count, proceed, carried, iteration
                        )
                except _UNTRACEABLE as error:
                    # A total that starts as a 0-d or empty tensor gets its rank in the first iteration.
                    peeled += 1
                    may_keep = isinstance(error, JoinError) and peeled <= _MAX_PEELED_ITERATIONS
                    if _on_data(condition) and not may_keep:
                        raise
            if _on_data(condition):
                what = f"{self._sources.origin(node)} must run, since it changes a tensor's rank or dtype"
                self._marker.mark("require", condition, what)
            elif not condition:  # A dynamic count is fixed here, which the signature then enforces.
                break
            self._unrolled += 1
            if self._unrolled > MAX_UNROLLED_STEPS:
                raise UnsupportedScript(f"unrolls to more than {MAX_UNROLLED_STEPS} steps")
            proceed, *carried = self._block(body, [index, *carried])
        return carried

    def _around(self, nodes: Sequence[Any], *more: Any) -> OuterVariables:
        assigned = [self._attributes.tensors] if blocks.sets_attributes(nodes) else []
        return OuterVariables([*(self._values[key] for key in blocks.outer_values(nodes)), *assigned, *more])

    def _flow(self, nodes: Sequence[Any], *more: Any) -> ControlFlowTracer:
        return ControlFlowTracer(self._marker, self._around(nodes, *more), self._failure)

    def _within(self, nodes: Sequence[Any], run: Callable[[Sequence[Any]], list[Any]]) -> RunBlock:
        def block(arguments: Sequence[Any], inward: Callable[[Any], Any]) -> list[Any]:
            outer = {key: self._values[key] for key in blocks.outer_values(nodes)}
            self._values.update({key: inward(value) for key, value in outer.items()})
            try:
                return run(arguments)
            finally:
                self._values.update(outer)

        return block

    def _failure(self, error: Exception) -> str:
        text = str(error) if isinstance(error, ModelException) else reason(error)
        place = self._sources.origin(self._node).source
        return f"the model raises '{text}'" + (f" at {place}" if place else "")


def _on_data(number: Any) -> bool:
    return any(map(from_data, symbols_in(number)))


def _simplified(condition: Any) -> Any:
    """The condition as a bool if it is constant. Export's ranges omit 0 and 1, so they are not used."""
    symbols = symbols_in(condition)
    if not symbols:
        return bool(condition)
    if all(map(from_data, symbols)):
        return statically_known_true(condition) or (
            not statically_known_true(torch.sym_not(condition)) and condition
        )
    return condition


def _returned(value: Any, origin: Origin) -> Any:
    if isinstance(value, RuntimeOptional):
        raise _refusal(origin, "returns a value that is None or not, depending on the data")
    try:
        value = lists.expanded(value)
    except GuardOnDataDependentSymNode as error:
        raise _refusal(origin, "returns a list whose length depends on the data; stack it") from error
    if isinstance(value, dict):
        return {key: _returned(item, origin) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_returned(item, origin) for item in value)
    return wrapped_numbers.as_tensor(value)


def _refusal(origin: Origin, what: str) -> TorchKilnError:
    return TorchKilnError(
        f"{origin} {what}.",
        code=Code.UNSUPPORTED_OPERATION,
        hint="Rewrite that line with tensor operations, or save the model with torch.export.",
    )

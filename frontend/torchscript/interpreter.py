"""Walks a ScriptModule's inlined graph, calling each operation, so that a tracer records them.

A branch or loop on constants and static sizes is followed here. For any other, `flow` keeps every path.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.shapes import GuardOnDataDependentSymNode, statically_known_true
from torchkiln.frontend.program.evaluation import reason
from torchkiln.frontend.program.origins import attributed_to
from torchkiln.frontend.program.program import Origin
from torchkiln.frontend.program.symbols import from_data, symbols_in
from torchkiln.frontend.torchscript import blocks, lists, numbers, operations, updates
from torchkiln.frontend.torchscript.attributes import Attributes
from torchkiln.frontend.torchscript.flow import Block, ControlFlowTracer, goes_on
from torchkiln.frontend.torchscript.forms import Mismatch
from torchkiln.frontend.torchscript.scopes import Surroundings
from torchkiln.frontend.torchscript.sources import Sources
from torchkiln.frontend.torchscript.values import Maybe, Raised, ScriptInstance, UnsupportedScript
from torchkiln.frontend.tracing.export import depends_on_data
from torchkiln.frontend.tracing.marking import TOP, Marker

MAX_UNROLLED_STEPS = 100_000
_LONG_LOOP = 256  # More turns than this compile faster as a loop.
_NO_LIMIT = 2**63 - 1  # the count of a `while`
_MOST_PEELED_TURNS = 2
_MOST_FORKS = 16
_CANNOT_KEEP = (UnsupportedScript, TorchKilnError, RuntimeError, IndexError, TypeError)


class Interpreter:
    """With `apart`, what follows a branch is traced on each side, which then knows what it writes to."""

    def __init__(
        self, attributes: Attributes, constants: dict[int, Any], sources: Sources, apart: bool
    ) -> None:
        self._attributes, self._constants, self._sources, self._apart = attributes, constants, sources, apart
        self._forks = itertools.count()
        self._marker = Marker()
        self._values: dict[int, Any] = {}
        self._steps = itertools.count()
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
        (result,) = self._block(graph.block(), arguments)
        if node := self._attributes.changed_container():
            raise _refusal(self._sources.origin(node), "reads a list or dict that the call then changes")
        return self._attributes.settled(
            _returned(result, self._sources.origin(self._node or graph.return_node()))
        )

    def _block(self, block: Any, arguments: Sequence[Any]) -> list[Any]:
        self._values.update(zip((value.unique() for value in block.inputs()), arguments, strict=True))
        return self._run([*block.nodes(), block.returnNode()])

    def _run(self, nodes: Sequence[Any]) -> list[Any]:
        """The rest of a block, up to the node that lists its results."""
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
        return [self._values[value.unique()] for value in nodes[-1].inputs()]

    def _define(self, node: Any, results: Sequence[Any]) -> None:
        self._values.update(zip((value.unique() for value in node.outputs()), results, strict=True))

    def _operation(self, node: Any, inputs: list[Any]) -> Sequence[Any]:
        with attributed_to(self._sources.origin(node)):
            result = operations.call(node, updates.spelled_out(node, inputs) if self._apart else inputs)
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
                    except _CANNOT_KEEP:
                        if _on_data(condition):
                            raise
        # On a dynamic size this leaves a check, which refuses the calls that would take the other side.
        self._define(node, self._block(sides[not condition], []))
        return None

    def _both_sides(self, nodes: Sequence[Any], condition: Any) -> list[Any] | None:
        """Values that cannot meet after the branch, such as two dtypes, may still at the end of its block."""
        node = nodes[0]

        def kept(stretch: Sequence[Any], run: Callable[[Any, Sequence[Any]], list[Any]]) -> list[Any]:
            paths = [self._within(stretch, partial(run, side)) for side in node.blocks()]
            return self._flow(stretch).branch(condition, paths, only_numbers=blocks.only_numbers(stretch))

        def to_the_end(side: Any, _: Sequence[Any]) -> list[Any]:
            self._define(node, self._block(side, []))
            return self._run(nodes[1:])

        if not self._apart or next(self._forks) >= _MOST_FORKS:
            try:
                self._define(node, kept([node], self._block))
                return None
            except Mismatch:
                if len(nodes) == 2 or next(self._forks) >= _MOST_FORKS:
                    raise
        return kept(nodes, to_the_end)

    def _message_of(self, node: Any, block: Any) -> str:
        """What a block raises. It runs in a region that nothing uses."""
        around = self._around([node])
        before = around.contents()
        try:
            with self._marker.inside(self._marker.new_region()):
                self._block(block, [])
        except Raised as error:
            return self._failure(error)
        except _CANNOT_KEEP:
            pass
        finally:
            around.fill(before)
        return f"the model raises an exception at {self._sources.origin(node).source}"

    def _loop(self, node: Any, inputs: list[Any]) -> list[Any]:
        (body,), (count, proceed, *carried) = node.blocks(), inputs
        count = None if isinstance(count, int) and count == _NO_LIMIT else count
        may_keep, peeled = True, 0
        for index in itertools.count():
            going = _simplified(goes_on(proceed, index, count))
            if going is False:
                break
            is_long = isinstance(count, torch.SymInt) or (count or index) > _LONG_LOOP
            if _on_data(going) or (may_keep and (going is not True or is_long)):
                try:
                    with attributed_to(self._sources.origin(node)):
                        turn = self._within([node], partial(self._block, body))
                        return self._flow([node], proceed, *carried).loop(
                            index, count, proceed, carried, turn
                        )
                except _CANNOT_KEEP as error:
                    # A total that starts as a 0-d or empty tensor gets its lasting rank in the first turn.
                    peeled += 1
                    may_keep = isinstance(error, Mismatch) and peeled <= _MOST_PEELED_TURNS
                    if _on_data(going) and not may_keep:
                        raise
            if _on_data(going):
                what = f"{self._sources.origin(node)} must run, since it changes a tensor's rank or dtype"
                self._marker.mark("require", going, what)
            elif not going:  # A dynamic count is fixed here, which the signature then enforces.
                break
            if next(self._steps) > MAX_UNROLLED_STEPS:
                raise UnsupportedScript(f"unrolls to more than {MAX_UNROLLED_STEPS} steps")
            proceed, *carried = self._block(body, [index, *carried])
        return carried

    def _around(self, nodes: Sequence[Any], *more: Any) -> Surroundings:
        assigned = [self._attributes.tensors] if blocks.sets_attributes(nodes) else []
        return Surroundings([*(self._values[key] for key in blocks.outer_values(nodes)), *assigned, *more])

    def _flow(self, nodes: Sequence[Any], *more: Any) -> ControlFlowTracer:
        return ControlFlowTracer(self._marker, self._around(nodes, *more), self._failure)

    def _within(self, nodes: Sequence[Any], run: Callable[[Sequence[Any]], list[Any]]) -> Block:
        def block(arguments: Sequence[Any], inward: Callable[[Any], Any]) -> list[Any]:
            outer = {key: self._values[key] for key in blocks.outer_values(nodes)}
            self._values.update({key: inward(value) for key, value in outer.items()})
            try:
                return run(arguments)
            finally:
                self._values.update(outer)

        return block

    def _failure(self, error: Exception) -> str:
        text = str(error) if isinstance(error, Raised) else reason(error)
        place = self._sources.origin(self._node).source
        return f"the model raises '{text}'" + (f" at {place}" if place else "")


def _on_data(number: Any) -> bool:
    return any(map(from_data, symbols_in(number)))


def _simplified(condition: Any) -> Any:
    """A bool if it is one on every call. What export knows of the inputs' sizes leaves out 0 and 1."""
    symbols = symbols_in(condition)
    if not symbols:
        return bool(condition)
    if all(map(from_data, symbols)):
        return statically_known_true(condition) or (
            not statically_known_true(torch.sym_not(condition)) and condition
        )
    return condition


def _returned(value: Any, origin: Origin) -> Any:
    if isinstance(value, Maybe):
        raise _refusal(origin, "returns a value that is None or not, depending on the data")
    try:
        value = lists.spelled_out(value)
    except GuardOnDataDependentSymNode as error:
        raise _refusal(origin, "returns a list whose length depends on the data; stack it") from error
    if isinstance(value, dict):
        return {key: _returned(item, origin) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_returned(item, origin) for item in value)
    return numbers.as_tensor(value)


def _refusal(origin: Origin, what: str) -> TorchKilnError:
    return TorchKilnError(
        f"{origin} {what}.",
        code=Code.UNSUPPORTED_OPERATION,
        hint="Rewrite that line with tensor operations, or save the model with torch.export.",
    )

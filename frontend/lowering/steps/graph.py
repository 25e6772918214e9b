"""The step graph: a program decomposed into steps, each a primitive operation that has a rule."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy
import torch
from torch import fx

from torchkiln._torch.ops import OpOverload

Size: TypeAlias = Any  # an int, or a sympy expression over dynamic sizes and numbers read from data
Shape: TypeAlias = tuple[Size, ...]


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor in the program. Two are the same tensor only if they are the same object."""

    shape: Shape
    dtype: torch.dtype

    @classmethod
    def like(cls, tensor: torch.Tensor) -> "Value":
        return cls(tuple(plain(size) for size in tensor.shape), tensor.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    @property
    def empty(self) -> bool:
        return 0 in self.shape


@dataclass(frozen=True)
class Step:
    """One primitive operation.

    `args` holds every argument of `op` by name, in the schema's order, with defaults filled in.
    """

    op: OpOverload
    args: dict[str, Any]
    results: tuple[Value, ...]

    @property
    def operands(self) -> list[Value]:
        return [leaf for leaf in leaves(list(self.args.values())) if isinstance(leaf, Value)]


@dataclass(frozen=True)
class Block:
    """The body of a branch or loop. Each argument and result is a Value or a number."""

    arguments: tuple[Any, ...]
    operations: tuple["SourceOperation", ...]
    results: tuple[Any, ...]


@dataclass(frozen=True)
class ControlFlow:
    """A branch, whose `head` is its condition, or a loop, whose `head` is its initial carried values."""

    blocks: tuple[Block, ...]
    head: Any
    operands: list[Any]
    results: list[Any]


@dataclass(frozen=True)
class SourceOperation:
    """One operation of the model and the steps that it became. A branch or loop has `flow` instead."""

    node: fx.Node
    steps: tuple[Step, ...]
    flow: ControlFlow | None = None


def every_operation(operations: Sequence[SourceOperation]) -> Iterator[SourceOperation]:
    for operation in operations:
        yield operation
        for block in operation.flow.blocks if operation.flow else ():
            yield from every_operation(block.operations)


@dataclass(frozen=True)
class StepGraph:
    """A decomposed program. `refusals` gives the reason for each node that could not be decomposed.

    If a step is random, the last argument is `seed`.
    """

    arguments: tuple[Value, ...]
    weight_count: int
    seed: Value | None
    operations: tuple[SourceOperation, ...]
    results: tuple[Value, ...]
    refusals: dict[fx.Node, str]
    example_sizes: dict[sympy.Symbol, int]


def plain(number: Any) -> Any:
    """A symbolic number as a sympy expression, or as a Python number if it is constant."""
    if isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        number = number.node.expr
    if isinstance(number, sympy.Basic) and not number.free_symbols:
        if number.is_Boolean or number.is_Relational:
            return bool(number)
        return int(number) if number.is_integer else float(number)
    return number


def renaming(symbols: Mapping[sympy.Symbol, sympy.Symbol]) -> Callable[[Any], Any]:
    """A function that replaces these symbols in an expression, and leaves anything else as it is."""
    replace = functools.cache(lambda expression: plain(expression.xreplace(symbols)))
    return lambda leaf: replace(leaf) if symbols and isinstance(leaf, sympy.Basic) else leaf


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: map_leaves(function, item) for name, item in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_leaves(function, item) for item in tree]
    return function(tree)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple):
        for item in tree:
            yield from leaves(item)
    else:
        yield tree


def free_symbols(tree: Any) -> set[sympy.Symbol]:
    """The symbols in a tree of numbers and tensors."""
    if isinstance(tree, sympy.Basic):
        return set(tree.free_symbols)
    items = tree.shape if isinstance(tree, Value) else list(tree.values()) if isinstance(tree, dict) else tree
    return set().union(*map(free_symbols, items)) if isinstance(items, list | tuple) else set()

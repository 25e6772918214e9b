"""Finds the dynamic sizes that are equal in every call that succeeds, so that one symbol can stand for them.

Export gives each tensor of a decoder's cache a length of its own. With one symbol its layers are alike, and
share their traces and kernels. Inputs whose sizes have one symbol are checked to agree on each call.
"""

import ast
from collections.abc import Collection, Iterator, Sequence

import sympy
import torch

from torchkiln.frontend.calling.sizes import size_name
from torchkiln.frontend.lowering.steps.graph import SourceOperation
from torchkiln.frontend.lowering.steps.operators import REQUIRE
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.symbols import expression_of

aten = torch.ops.aten

_CHECKS = (aten._assert_scalar.default, REQUIRE)
_PRODUCTS = (aten.matmul.default, aten.mm.default, aten.bmm.default)
_ARITHMETIC = (ast.BinOp, ast.Add, ast.Sub, ast.Mult, ast.Name, ast.Load, ast.Constant)


class EqualSizes:
    """Classes of equal symbols among `symbols`. The earliest in each stands for it."""

    def __init__(self, symbols: Collection[sympy.Symbol]) -> None:
        self._ranks = {symbol: rank for rank, symbol in enumerate(symbols)}
        self.replacements: dict[sympy.Symbol, sympy.Symbol] = {}

    def learn_from_contract(self, program: Program) -> None:
        if self._ranks and program.signature.binder:
            for difference in _zero_by_contract(program):
                self._learn(difference)

    def learn_from_checks(self, operations: Sequence[SourceOperation]) -> bool:
        """Whether these show more. A check inside a branch or loop may never run, and shows nothing."""
        known = len(self.replacements)
        for step in (step for operation in operations for step in operation.steps):
            if step.op in _CHECKS and isinstance(condition := next(iter(step.args.values())), sympy.Eq):
                self._learn(condition.lhs - condition.rhs)
            elif step.op in _PRODUCTS:
                left, right = step.operands
                self._learn(sympy.sympify(left.shape[-1] - right.shape[-min(2, right.rank)]))
        return len(self.replacements) > known

    def _learn(self, zero: sympy.Expr) -> None:
        if len(zero.free_symbols) < 2:
            return
        terms = sympy.expand(zero.xreplace(self.replacements)).as_coefficients_dict()
        if len(terms) == 2 and terms.keys() <= self._ranks.keys() and sum(terms.values()) == 0:
            kept, dropped = sorted(terms, key=self._ranks.__getitem__)
            merged = {old: kept if new == dropped else new for old, new in self.replacements.items()}
            self.replacements = merged | {dropped: kept}


def _zero_by_contract(program: Program) -> Iterator[sympy.Expr]:
    """The difference between the sides of each rule that equates two polynomials."""
    sizes = {
        size_name(index, axis): expression_of(size)
        for index, node in enumerate(program.inputs)
        for axis, size in enumerate(node.meta["val"].shape)
    }
    for rule in program.binder.contract.rules:
        match ast.parse(rule, mode="eval").body:
            case ast.Compare(left, [ast.Eq()], [right]):
                parts = [part for side in (left, right) for part in ast.walk(side)]
                names = {part.id for part in parts if isinstance(part, ast.Name)}
                if all(isinstance(part, _ARITHMETIC) for part in parts) and names <= sizes.keys():
                    yield sympy.sympify(eval(f"({ast.unparse(left)}) - ({ast.unparse(right)})", {}, sizes))

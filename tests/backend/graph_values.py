"""The values of a random graph, and the rules that keep its results well conditioned.

An exact value must equal eager's. Only exact values reach a step that jumps, such as a comparison. Any other
has shadows, worked out with noise in the place of each rounding, and a step is drawn again if they stray.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import torch

from torchkiln._parity.judge import RELATIVE_TOLERANCE

HALVES = (torch.float16, torch.bfloat16)
_SHADOWS = 3
_NOISE_ULPS = 4
_SHARE_OF_TOLERANCE = 0.25
_LARGEST_FLOAT = 1e4
_SMALLEST_TYPICAL = 1e-3


class Kind(Enum):
    MOVES = auto()  # or picks, or casts
    JUMPS = auto()
    SUMS = auto()  # of products: exact in any order if the numbers have few enough bits
    ROUNDS = auto()


@dataclass(frozen=True, eq=False)
class Value:
    """`cases` holds a tensor for each call that is tried. Dynamic sizes differ between them."""

    cases: tuple[torch.Tensor, ...]
    shadows: tuple[tuple[torch.Tensor, ...], ...] = ()

    @property
    def is_exact(self):
        return not self.shadows

    @property
    def dtype(self):
        return self.cases[0].dtype

    @property
    def rank(self):
        return self.cases[0].dim()

    @property
    def shape(self):
        """None for a dynamic size."""
        axes = zip(*(case.shape for case in self.cases), strict=True)
        return [sizes[0] if len(set(sizes)) == 1 else None for sizes in axes]

    @property
    def least(self):
        return [min(sizes) for sizes in zip(*(case.shape for case in self.cases), strict=True)]


@dataclass(frozen=True)
class ControlStep:
    """Given the operands' absolute values, `terms` bounds what is added up to make each element."""

    kind: Kind
    function: Callable
    operands: tuple[Value, ...]
    terms: Callable | None = None


class Unsuitable(Exception):
    """Draw another step."""


def evaluate(step):
    if step.kind is Kind.JUMPS and not all(operand.is_exact for operand in step.operands):
        raise Unsuitable
    arguments = list(zip(*(operand.cases for operand in step.operands), strict=True))
    try:
        cases = tuple(step.function(*each) for each in arguments)
    except (RuntimeError, IndexError) as refusal:  # eager has no such operation for these types or shapes
        raise Unsuitable from refusal
    dtype = cases[0].dtype
    # One rounding that falls the other way uses up half of a 16-bit float's tolerance.
    rounded_halves = {x.dtype for x in step.operands if x.dtype in HALVES and not x.is_exact}
    if rounded_halves and (step.kind is not Kind.MOVES or rounded_halves != {dtype}):
        raise Unsuitable
    if not dtype.is_floating_point or not cases[0].numel():
        return Value(cases)
    if not all(case.abs().max() <= _LARGEST_FLOAT for case in cases):
        raise Unsuitable
    terms = [_terms(step, each, case) for each, case in zip(arguments, cases, strict=True)]
    if all(x.is_exact for x in step.operands) and all(map(_is_exact, [step] * len(cases), arguments, terms)):
        return Value(cases)
    return Value(cases, tuple(_shadow(step, number, cases, terms) for number in range(_SHADOWS)))


def allowed_error(expected):
    """The parity rule."""
    sizes = expected.double().abs()
    return RELATIVE_TOLERANCE[expected.dtype] * (sizes + _typical(sizes))


def _typical(sizes):
    return float(sizes[sizes != 0].median()) if sizes.any() else 0.0


def _terms(step, arguments, result):
    if step.kind in (Kind.MOVES, Kind.JUMPS):
        return torch.zeros(())
    terms = step.terms or step.function
    return terms(*(argument.double().abs() for argument in arguments)) + result.double().abs()


def _is_exact(step, arguments, terms):
    if step.kind is not Kind.SUMS:
        return step.kind is not Kind.ROUNDS
    return terms.max() * math.prod(map(_denominator, arguments)) < 2**24


def _denominator(tensor):
    wide = tensor.double()
    return next((2**bits for bits in range(0, 24, 2) if not (wide * 2**bits).frac().any()), math.inf)


def _shadow(step, number, cases, terms):
    dtype, shadow = cases[0].dtype, []
    noise = _NOISE_ULPS * torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    for position, case in enumerate(cases):
        operands = (x.cases if x.is_exact else x.shadows[number] for x in step.operands)
        signs = torch.randn(case.shape).sign()
        noisy = step.function(*(each[position] for each in operands)) + signs * noise * terms[position]
        shadow.append(noisy.to(dtype))
        error = (shadow[-1].double() - case.double()).abs()
        is_tiny = _typical(case.double().abs()) < _SMALLEST_TYPICAL
        if is_tiny or not (error <= _SHARE_OF_TOLERANCE * allowed_error(case)).all():
            raise Unsuitable
    return tuple(shadow)

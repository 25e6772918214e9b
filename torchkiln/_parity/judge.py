"""Judge one output against eager's."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from torchkiln._dtypes import dtype_name
from torchkiln._parity.errors import ErrorStats, Tolerance, as_real, blocks, relative_error, typical_magnitude
from torchkiln._parity.summary import SummaryBuilder
from torchkiln._schemas.report import Float64Errors, NonFinite, OutputParity, Verdict

__all__ = ["RELATIVE_TOLERANCE", "Tolerance", "judge_output"]

RELATIVE_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
FLOAT64_FACTOR = 4

_Lazy = Callable[[], torch.Tensor | None]


def judge_output(
    name: str,
    compiled: torch.Tensor,
    eager: torch.Tensor,
    tolerance: Tolerance | None = None,
    exact: _Lazy = lambda: None,
    near_ties: _Lazy = lambda: None,
    summarise: bool = True,
) -> OutputParity:
    """Compare one output with eager's. A `tolerance`, if given, alone decides.

    Further evidence is asked for only if elements differ, and is None where it cannot be had: `exact`
    is this output computed in float64, and `near_ties` marks the integers that rounding can change.
    """
    if compiled.shape != eager.shape or compiled.dtype != eager.dtype:
        return OutputParity(
            name=name,
            verdict="fail",
            reason=f"Eager gives {_type_of(eager)}, but the compiled model gives {_type_of(compiled)}.",
            elements=eager.numel(),
            mismatched=eager.numel(),
            max_abs_error=0.0,
            max_rel_error=0.0,
            rms_error=0.0,
        )
    compiled, eager = as_real(compiled), as_real(eager)
    typical = typical_magnitude(eager)
    rtol = RELATIVE_TOLERANCE.get(eager.dtype, 0.0)
    applied = tolerance or Tolerance(rtol, rtol * typical)
    summariser = SummaryBuilder(compiled, eager) if summarise else None
    totals = _measure(compiled, eager, applied, typical, summariser)

    verdict: Verdict = "fail"
    float64 = None
    differing = f"{totals.mismatched:,} of {eager.numel():,} elements"
    if not totals.mismatched:
        verdict, reason = "pass", _agreement(eager, totals, tolerance)
    elif totals.misplaced:
        reason = (
            f"NaN or infinity is in different places, at {totals.misplaced:,} of {eager.numel():,} elements."
        )
    elif tolerance:
        reason = f"{differing} are outside {_given(tolerance)}, by up to {totals.absolute.largest:.3g}."
    elif eager.is_floating_point():
        verdict, finding, float64 = _against_float64(compiled, eager, exact(), typical, rtol)
        reason = f"{differing} are outside the tolerance, by up to {totals.absolute.largest:.3g}, {finding}."
    elif (ties := near_ties()) is not None and bool(ties[compiled != eager].all()):
        verdict = "inconclusive"
        reason = f"{differing} differ, each at a near-tie of floats that rounding can turn either way."
    else:
        reason = f"{differing} differ, and {dtype_name(eager.dtype)} must match exactly."

    return OutputParity(
        name=name,
        verdict=verdict,
        reason=reason,
        elements=eager.numel(),
        mismatched=0 if verdict == "pass" else totals.mismatched,
        max_abs_error=totals.absolute.largest,
        max_rel_error=totals.max_relative,
        rms_error=totals.absolute.rms,
        rtol=applied.rtol,
        atol=applied.atol,
        eager_non_finite=_non_finite(eager) if totals.non_finite else NonFinite(),
        compiled_non_finite=_non_finite(compiled) if totals.non_finite else NonFinite(),
        float64=float64,
        summary=summariser.summary() if summariser else None,
    )


@dataclass
class _Totals:
    absolute: ErrorStats
    max_relative: float = 0.0
    mismatched: int = 0
    non_finite: int = 0
    misplaced: int = 0  # non-finite and mismatched


def _measure(
    compiled: torch.Tensor,
    eager: torch.Tensor,
    tolerance: Tolerance,
    typical: float,
    summariser: SummaryBuilder | None,
) -> _Totals:
    totals = _Totals(ErrorStats())
    for block in blocks(compiled, eager, tolerance):
        totals.absolute.add(block.error)
        totals.max_relative = max(totals.max_relative, float(relative_error(block, typical).max()))
        totals.mismatched += int(np.count_nonzero(block.mismatched))
        totals.non_finite += int(np.count_nonzero(~block.finite))
        totals.misplaced += int(np.count_nonzero(block.mismatched & ~block.finite))
        if summariser:
            summariser.add(block)
    return totals


def _against_float64(
    compiled: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor | None, typical: float, rtol: float
) -> tuple[Verdict, str, Float64Errors | None]:
    """Whether the compiled output is about as near to float64 as eager's is."""
    if exact is None or (exact := as_real(exact)).shape != eager.shape:
        return "fail", "and no float64 result can be had to tell rounding from a fault", None
    if not bool((exact.isfinite() | ~eager.isfinite() | (compiled == eager)).all()):
        return "fail", "and float64 gives NaN or infinity there", None
    typical = typical or typical_magnitude(exact)
    ours, ours_far = _distance(compiled, exact, typical, FLOAT64_FACTOR * rtol)
    theirs, theirs_far = _distance(eager, exact, typical, rtol)
    errors = Float64Errors(
        compiled_rms=ours.rms, compiled_max=ours.largest, eager_rms=theirs.rms, eager_max=theirs.largest
    )
    figures = (
        f"RMS {ours.rms:.2g} and worst {ours.largest:.2g} against {theirs.rms:.2g} and {theirs.largest:.2g}"
    )
    if ours.rms > FLOAT64_FACTOR * theirs.rms or ours.largest > FLOAT64_FACTOR * theirs.largest:
        return "fail", f"and over {FLOAT64_FACTOR} times as far from float64 as eager ({figures})", errors
    # One ill-conditioned element makes both of eager's figures large, and would excuse the rest.
    if ours_far > FLOAT64_FACTOR * (theirs_far + 1):
        return "fail", f"and {ours_far:,} are far from float64, against {theirs_far:,} of eager's", errors
    return "pass", f"but that is rounding: they are about as near to float64 as eager's ({figures})", errors


def _distance(side: torch.Tensor, exact: torch.Tensor, typical: float, far: float) -> tuple[ErrorStats, int]:
    """Relative errors against float64, and how many of them exceed `far`."""
    stats, count = ErrorStats(), 0
    for block in blocks(side, exact, Tolerance()):
        errors = relative_error(block, typical)
        stats.add(errors)
        count += int(np.count_nonzero(errors > far))
    return stats, count


def _agreement(eager: torch.Tensor, totals: _Totals, tolerance: Tolerance | None) -> str:
    if not eager.numel():
        return "Both sides are empty."
    if not totals.absolute.largest:
        return "Every element equals eager's."
    within = _given(tolerance) if tolerance else f"the tolerance for {dtype_name(eager.dtype)}"
    return f"Every element is within {within}; the largest error is {totals.absolute.largest:.3g}."


def _given(tolerance: Tolerance) -> str:
    return f"the given rtol={tolerance.rtol:g} and atol={tolerance.atol:g}"


def _type_of(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def _non_finite(tensor: torch.Tensor) -> NonFinite:
    return NonFinite(nan=int(tensor.isnan().count_nonzero()), infinite=int(tensor.isinf().count_nonzero()))

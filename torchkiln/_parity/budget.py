"""Judges by the relative error of whole outputs: at a lower precision, or where a budget is given."""

import math

import torch

from torchkiln._parity.errors import Tolerance, as_real
from torchkiln._parity.judge import judge_output
from torchkiln._parity.relative_error import distance
from torchkiln._schemas.report import OutputParity, Parity, Verdict


def judge_by_error(
    name: str,
    compiled: torch.Tensor,
    eager: torch.Tensor,
    tolerance: Tolerance | None,
    summarise: bool,
    *,
    max_error: float | None,
    is_beside_floats: bool,
) -> OutputParity:
    """No budget excuses another shape, a NaN out of place, or an element outside a given tolerance."""
    judged = judge_output(name, compiled, eager, tolerance, summarise=summarise)
    if judged.verdict == "fail" and (tolerance or not _is_comparable(compiled, eager)):
        return judged
    verdict: Verdict
    if not eager.numel():
        return judged
    if as_real(eager).is_floating_point():
        verdict, reason = _against(distance(compiled, eager)[0], max_error, "The relative error")
    elif judged.verdict == "fail":
        verdict = "pass" if is_beside_floats and max_error is not None else "inconclusive"
        reason = (
            f"{judged.mismatched:,} of {judged.elements:,} integers differ, and a budget bounds only floats."
        )
    else:
        return judged
    mismatched = judged.mismatched if verdict == "fail" else 0
    return judged.model_copy(update={"verdict": verdict, "reason": reason, "mismatched": mismatched})


def with_mean_error(parity: Parity, mean: float, samples: int, max_error: float | None) -> Parity:
    """The verdict on a dataset. `parity` is that of the given input, judged without the bound."""
    verdict, reason = _against(mean, max_error, f"The mean relative error of {samples:,} samples")
    if parity.verdict == "fail" or (parity.verdict == "inconclusive" and verdict == "pass"):
        verdict, reason = parity.verdict, f"{parity.reason} {reason}"
    return parity.model_copy(update={"verdict": verdict, "reason": reason})


def _against(error: float, max_error: float | None, subject: str) -> tuple[Verdict, str]:
    finding = f"{subject} is {error:.3g}"
    if max_error is None:
        return "inconclusive", f"{finding}. Precision was lowered, so a verdict needs max_error."
    if math.isinf(max_error):
        return "pass", f"{finding}."
    if error <= max_error:
        return "pass", f"{finding}, within max_error={max_error:g}."
    return "fail", f"{finding}, over max_error={max_error:g}."


def _is_comparable(compiled: torch.Tensor, eager: torch.Tensor) -> bool:
    if (compiled.shape, compiled.dtype) != (eager.shape, eager.dtype):
        return False
    odd = ~(compiled.isfinite() & eager.isfinite())
    return bool(torch.allclose(compiled[odd], eager[odd], equal_nan=True))

"""`assert_parity`, for use in tests."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torchkiln._api import DatasetSource, Inputs, ModelSource, PlanSource, prepare
from torchkiln._diagnosis.engine import diagnose_job
from torchkiln._errors import Code, TorchKilnError
from torchkiln._run import RunRequest, run_job
from torchkiln._schemas.options import RunOptions, TrialKind
from torchkiln._schemas.precision import Precision
from torchkiln._schemas.report import Parity, Report
from torchkiln._system.cache_dir import default_cache_dir

__tracebackhide__ = True  # pytest ends the traceback at the caller's own line,
__unittest = True  # and so does unittest.


class ParityError(AssertionError, TorchKilnError):
    """Raised by `assert_parity`. Test runners count it as a failure, not as an error."""

    def __init__(self, message: str, *, code: str = Code.PARITY_FAILED) -> None:
        TorchKilnError.__init__(self, message, code=code, stage="parity")


def assert_parity(
    model: ModelSource,
    inputs: Inputs = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    threads: int | None = None,
    pipeline: str = "tuned",
    target: str | Sequence[str] | None = None,
    artifact: str | os.PathLike[str] | None = None,
    fallback: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    trials: Sequence[TrialKind] = (),
    trial_seeds: int = 3,
    seed: int = 0,
    dataset: DatasetSource = None,
    precision: Precision = "exact",
    max_error: float | None = None,
    plan: PlanSource = None,
) -> Report:
    """Raise an AssertionError that names the first diverging operation, unless parity passes.

    The arguments are those of `compare`, and nothing is timed. An inconclusive verdict is no pass. A model
    that cannot be compiled or run raises a `TorchKilnError`, as anywhere else.
    """
    arguments: dict[str, Any] = dict(locals(), timing_budget_s=0)
    job, options = prepare(example_inputs=arguments.pop("inputs"), **arguments)
    result = run_job(job, options, cache_dir=default_cache_dir())
    report = result.report
    if report.parity.verdict == "inconclusive":
        message = f"Parity with eager is inconclusive, which is not a pass. {report.parity.reason}"
        raise ParityError(message, code=Code.PARITY_INCONCLUSIVE)
    if report.parity.verdict == "fail" and report.precision != "exact":  # No operation is at fault.
        raise ParityError(
            f"Parity with eager fails at the precision {report.precision}. {report.parity.reason}"
        )
    if report.parity.verdict == "fail":
        job = replace(job, dataset=iter([result.worst_samples[0].sample]) if result.worst_samples else None)
        raise ParityError(_failure_message(report.parity, job, options))
    return report


def _failure_message(parity: Parity, job: RunRequest, options: RunOptions) -> str:
    if job.artifact:  # A diagnosis would be of new code.
        return f"The artifact {job.artifact} fails parity with eager. {parity.reason}"
    try:
        diagnosis = diagnose_job(job, options, cache_dir=default_cache_dir())
    except TorchKilnError as error:
        return f"Parity with eager fails. {parity.reason}\nThe cause could not be found: {error.message}"
    first = diagnosis.first_divergence
    if first is None:
        return f"Parity with eager fails. {parity.reason}\nNo single operation diverges."
    lines = [
        f"Parity with eager fails. {diagnosis.summary}",
        f"  operation: {first.op} (node {first.node})",
        f"  module:    {first.module or '(top level)'}",
        f"  source:    {first.source or '(not recorded)'}",
        f"  outputs:   {parity.reason}",
        *(f"  note:      {note}" for note in diagnosis.notes),
    ]
    return "\n".join(lines)

"""The kinds of job, and the files that each must produce. `worker.tasks` has the other half."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from torchkiln._artifact.format import is_artifact
from torchkiln._check.report import Check
from torchkiln._diagnosis.report import Diagnosis
from torchkiln._schemas.precision import PrecisionPlan
from torchkiln._schemas.report import IR_STAGES, Report
from torchkiln._workbench.report import LoweringReport
from torchkiln.service.core.settings import MB
from torchkiln.service.jobs.executor import invalid_reply
from torchkiln.service.jobs.folders import plain_files
from torchkiln.service.jobs.protocol import CHOSEN_PLAN, SAMPLE_ROLES
from torchkiln.service.store.files import StagedFile
from torchkiln.service.store.records import Job, Summary

RUN = "run"
DIAGNOSIS = "diagnosis"
ARTIFACT = "artifact"
LOWERING = "lowering"
CHECK = "check"

_RESULT_BYTES = 128 * MB  # the server parses it
_IR_BYTES = 256 * MB
_HEADER_BYTES = 8 * MB


@dataclass(frozen=True)
class _Kind:
    """Maps each file's role to its largest size, or to None where the scratch limit is enough."""

    required: Mapping[str, int | None]
    optional: Mapping[str, int | None]
    check: Callable[[Mapping[str, Path]], Summary]


def collect(job: Job, made: Path) -> tuple[Summary, dict[str, StagedFile]]:
    """Validates and stages a finished worker's files. Only the roles in `_KINDS` are taken."""
    kind = _KINDS[job.kind]
    required = {**kind.required, **({} if job.model_id else {"model": None})}
    found = plain_files(made)
    if missing := [role for role in required if role not in found]:
        raise invalid_reply(f"it lacks {', '.join(missing)}", "store")
    limits = {**required, **kind.optional}
    kept = {role: found[role] for role in limits if role in found}
    for role, path in kept.items():
        limit = limits[role]
        if limit is not None and path.stat().st_size > limit:
            raise invalid_reply(f"its {role} is over {limit // MB} MB", "store")
    try:
        summary = kind.check(kept)
    except ValidationError as error:
        raise invalid_reply(
            f"its result breaks the schema in {error.error_count()} places", "store"
        ) from None
    return summary, {role: StagedFile.of(path) for role, path in kept.items()}


def _check_run(made: Mapping[str, Path]) -> Summary:
    report = Report.model_validate_json(made["result"].read_bytes())
    for role, outputs in (("outputs.compiled", report.outputs), ("outputs.eager", report.eager_outputs)):
        if _shapes(made[role]) != {output.name: output.shape for output in outputs}:
            raise invalid_reply(f"its {role} are not the tensors in its report", "store")
    plan = PrecisionPlan.model_validate_json(made[CHOSEN_PLAN].read_bytes()) if CHOSEN_PLAN in made else None
    if plan != report.plan:
        raise invalid_reply("its plan is not the one in its report", "store")
    compiled, eager = report.timing.compiled_ms, report.timing.eager_ms
    return Summary(
        model_format=report.model.format,
        verdict=report.parity.verdict,
        max_abs_error=(report.parity.worst or report.parity).max_abs_error,
        speedup=report.timing.speedup,
        compiled_ms=compiled.median if compiled else None,
        compiled_p05_ms=compiled.p05 if compiled else None,
        compiled_p95_ms=compiled.p95 if compiled else None,
        eager_ms=eager.median if eager else None,
        overlapped=report.timing.overlapped if compiled else None,
        precision=report.precision,
        relative_error=report.relative_error,
    )


def _check_diagnosis(made: Mapping[str, Path]) -> Summary:
    if Diagnosis.model_validate_json(made["result"].read_bytes()).has_subgraph != ("subgraph" in made):
        raise invalid_reply("its subgraph does not match its result", "store")
    return Summary()


def _check_artifact(made: Mapping[str, Path]) -> Summary:
    if not is_artifact(made["artifact"]):
        raise invalid_reply("its file is not an artifact", "store")
    return Summary()


def _check_routes(made: Mapping[str, Path]) -> Summary:
    Check.model_validate_json(made["result"].read_bytes())
    return Summary()


def _check_lowering(made: Mapping[str, Path]) -> Summary:
    outputs = LoweringReport.model_validate_json(made["result"].read_bytes()).outputs
    shapes = _shapes(made["outputs"]) if "outputs" in made else None
    if outputs is not None and shapes != {output.name: output.shape for output in outputs}:
        raise invalid_reply("its outputs are not the tensors in its report", "store")
    return Summary()


def _shapes(path: Path) -> dict[str, list[int]] | None:
    with path.open("rb") as file:
        if int.from_bytes(file.read(8), "little") > _HEADER_BYTES:
            return None
    try:
        with safe_open(path, framework="numpy") as tensors:
            return {name: tensors.get_slice(name).get_shape() for name in tensors.keys()}  # noqa: SIM118
    except SafetensorError:
        return None


_KINDS = {
    RUN: _Kind(
        required={"result": _RESULT_BYTES, "outputs.compiled": None, "outputs.eager": None},
        optional={f"ir.{stage}": _IR_BYTES for stage in IR_STAGES}
        | dict.fromkeys(SAMPLE_ROLES)
        | {CHOSEN_PLAN: _RESULT_BYTES},
        check=_check_run,
    ),
    LOWERING: _Kind(
        required={"result": _RESULT_BYTES, "trace": _IR_BYTES},
        optional={"outputs": None},
        check=_check_lowering,
    ),
    ARTIFACT: _Kind(required={"artifact": None}, optional={}, check=_check_artifact),
    CHECK: _Kind(required={"result": _RESULT_BYTES}, optional={}, check=_check_routes),
    DIAGNOSIS: _Kind(required={"result": _RESULT_BYTES}, optional={"subgraph": None}, check=_check_diagnosis),
}

"""Keeps the steps that a lowering recorded before its worker died."""

from pathlib import Path

from pydantic import ValidationError

from torchkiln._errors import Code, TorchKilnError
from torchkiln._workbench.journal import DOING, RESULT, after_crash
from torchkiln._workbench.report import LoweringReport
from torchkiln.service.core.settings import MB
from torchkiln.service.jobs.folders import plain_files

_ENDINGS = (Code.WORKER_CRASHED, Code.TIMEOUT, Code.MEMORY_LIMIT, Code.JOB_FAILED)
_READ_BYTES = 32 * MB


def keep_steps(made: Path, error: TorchKilnError) -> bool:
    """Turns the worker's last report into a final one. False if there is nothing to keep."""
    found = plain_files(made)
    if error.code not in _ENDINGS or RESULT not in found:
        return False
    try:
        report = LoweringReport.model_validate_json(_head(found[RESULT]))
    except ValidationError:
        return False
    doing = _head(found[DOING]) if DOING in found else b""
    found[RESULT].write_text(after_crash(report, doing, error.message).model_dump_json())
    return True


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_READ_BYTES)

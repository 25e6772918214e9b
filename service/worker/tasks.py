"""What a confined worker does for each kind of job. `jobs.kinds` checks what it leaves."""

import zipfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from torchkiln._check.engine import check_files
from torchkiln._diagnosis.engine import diagnose_files
from torchkiln._examples.catalogue import EXAMPLES
from torchkiln._run import run_files
from torchkiln._schemas.report import IR_STAGES
from torchkiln.service.jobs.protocol import CHOSEN_PLAN, SAMPLE_ROLES, Task
from torchkiln.service.worker.lowering import lower
from torchkiln.service.worker.serving.loop import serve


class ServerCalls(Protocol):
    """What a task can ask of the server."""

    def begin(self, stage: str) -> None: ...

    def lease(self) -> AbstractContextManager[None]: ...

    def ready(self) -> int:
        """Makes the worker persistent, and returns its channel's descriptor."""


def inputs_are_data(task: Task) -> bool:
    """False if reading the inputs may unpickle, which can run their author's code."""
    return all(map(_is_data, filter(None, map(task.folder.given_file, ("inputs", "dataset")))))


def _is_data(inputs: Path) -> bool:
    with inputs.open("rb") as file:
        head = file.read(2)
    if head != b"PK":
        return not head.startswith(b"\x80")
    try:
        with zipfile.ZipFile(inputs) as archive:
            return all(name.endswith(".npy") for name in archive.namelist())
    except Exception:  # reading the inputs will say what is wrong with them
        return False


def _run(task: Task, server: ServerCalls) -> None:
    made, model = task.folder.made, task.folder.given / "model"
    if task.example:
        server.begin("export")
        model = made / "model"
        EXAMPLES[task.example].save(model)
    result = run_files(
        model,
        task.folder.given_file("inputs"),
        task.with_plan(task.options),
        model_name=task.model_filename,
        limits=task.limits,
        dataset=task.folder.given_file("dataset"),
        cache_dir=task.folder.cache,
        on_stage=server.begin,
        timing_lease=server.lease,
    )
    (made / "result").write_text(result.report.model_dump_json())
    if result.report.plan:
        result.report.plan.save(made / CHOSEN_PLAN)
    result.save_outputs(made / "outputs.compiled", of="compiled")
    result.save_outputs(made / "outputs.eager", of="eager")
    for rank, role in enumerate(SAMPLE_ROLES[: len(result.worst_samples)]):
        result.save_sample(rank, made / role)
    for stage in IR_STAGES:
        (made / f"ir.{stage}").write_text(result.ir(stage), errors="replace")


def _diagnose(task: Task, server: ServerCalls) -> None:
    folder = task.folder
    diagnosis = diagnose_files(
        folder.given / "model",
        task.folder.given_file("inputs"),
        task.with_plan(task.options),
        limits=task.limits,
        dataset=folder.given_file("dataset"),
        cache_dir=folder.cache,
        on_stage=server.begin,
    )
    (folder.made / "result").write_text(diagnosis.model_dump_json())
    if diagnosis.has_subgraph:
        diagnosis.save_subgraph(folder.made / "subgraph")


def _artifact(task: Task, server: ServerCalls) -> None:
    folder = task.folder
    result = run_files(
        folder.given / "model",
        task.folder.given_file("inputs"),
        task.with_plan(task.options).model_copy(update={"timing_budget_s": 0}),
        limits=task.limits,
        dataset=folder.given_file("dataset"),
        cache_dir=folder.cache,
        on_stage=server.begin,
    )
    result.save_artifact(folder.made / "artifact")


def _check(task: Task, server: ServerCalls) -> None:
    check = check_files(
        task.folder.given / "model",
        task.folder.given_file("inputs"),
        task.options,
        model_name=task.model_filename,
        limits=task.limits,
        on_stage=server.begin,
    )
    (task.folder.made / "result").write_text(check.model_dump_json())


TASKS: dict[str, Callable[[Task, ServerCalls], None]] = {
    "run": _run,
    "diagnosis": _diagnose,
    "check": _check,
    "artifact": _artifact,
    "lowering": lambda task, server: lower(task, server.begin, server.lease),
    "serve": lambda task, server: serve(task, server.begin, server.ready),
}

"""Serves a model: makes a run of it, and rolls it out once that has passed parity."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import structlog
from pydantic import Field

from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.options import RunOptions
from torchkiln._schemas.served import NewlyServedModel, ServeOptions
from torchkiln.service.core.errors import explain, not_found
from torchkiln.service.core.schemas import FinishedRun, Run, Schema, Status
from torchkiln.service.jobs.handles import JobHandle
from torchkiln.service.jobs.scheduler import Scheduler
from torchkiln.service.operations.runs import Runs, Uploads
from torchkiln.service.serving.registry import Registry
from torchkiln.service.store.records import Failure, as_posted
from torchkiln.service.store.rollouts import RolloutOutcome, RolloutPlan, RolloutTable
from torchkiln.service.store.served import Definition, ServedRecord, ServedTable
from torchkiln.service.store.store import JobStore

# These belong to the name, and last from version to version. The others belong to one model file.
_LASTING = ("check_rate", "max_batch_size", "threads")
_OF_ONE_REQUEST = {"name", "wait", "model_id", "run_id", "timing_budget_s"}
_POLL_S = 1


class Rollout(Schema):
    """A request to serve a model that was not waited for."""

    id: str = Field(description="Its run's.")
    name: str
    status: Status = Field(description="`done` once the model is served.")
    model: NewlyServedModel | None = Field(default=None, description="As it was when it took over.")
    problem: Failure | None = Field(default=None, description="Why it is not served.")


class Models:
    def __init__(self, store: JobStore, scheduler: Scheduler, runs: Runs, registry: Registry) -> None:
        self._store = store
        self._scheduler = scheduler
        self._runs = runs
        self._registry = registry
        self._rollouts = RolloutTable(store)
        self._due = asyncio.Event()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Keeps the models served, and carries out stored rollouts, for the duration of the block."""
        async with self._registry.running():
            task = asyncio.create_task(self._roll_out_stored())
            try:
                yield
            finally:
                task.cancel()

    def submit(self, name: str, files: Uploads, options: ServeOptions) -> tuple[JobHandle, RolloutPlan]:
        """Queues the model's run. Unless the caller will wait, the rollout is stored with it."""
        earlier = ServedTable(self._store).get(name)
        before, posted = earlier.definition.options if earlier else {}, as_posted(options)
        kept = {key: before[key] for key in _LASTING if key in before and key not in posted}
        of_run = {key: value for key, value in (kept | posted).items() if key in RunOptions.model_fields}
        run_options = RunOptions.model_validate(of_run | {"name": options.name or name})
        if options.run_id is None:
            job, uses = self._runs.prepare(files, run_options)
        else:
            job, uses = self._runs.prepare_repeat(options.run_id, files, run_options, same_plan=True)
        inherited = {key: value for key, value in job.request.options.items() if key not in _OF_ONE_REQUEST}
        served = inherited | kept | posted
        dropped = sorted(before.keys() - served.keys() - _OF_ONE_REQUEST)
        plan = RolloutPlan(name=name, options=served, kept=list(kept), dropped=dropped)
        if options.wait:
            return self._scheduler.submit(job, uses), plan
        return self._scheduler.submit(job, uses, also=lambda db: self._rollouts.add(db, job.id, plan)), plan

    def expedite(self, handle: JobHandle) -> None:
        """Has a stored rollout begin as soon as its run ends, without waiting for the next poll."""
        asyncio.wrap_future(handle.outcome).add_done_callback(lambda _: self._due.set())

    async def roll_out(self, run_id: str, plan: RolloutPlan) -> NewlyServedModel:
        """Serves the model of a run that has ended, if it passed."""
        run, record = await asyncio.to_thread(self._passed, run_id, plan)
        deployment = self._registry.deployments.get(plan.name)
        if (
            deployment is None or deployment.record.run_id != run_id
        ):  # else an interrupted attempt got that far
            deployment = await self._registry.put(record, checks_optional="check_rate" in plan.kept)
        described = deployment.describe()
        notes = _notes(plan, lost_checks="check_rate" in plan.kept and "check_rate" not in described.options)
        return NewlyServedModel(**dict(described), parity=run.parity, timing=run.timing, notes=notes)

    def rollout(self, name: str, run_id: str) -> Rollout:
        run = self._runs.get(run_id)
        plan, outcome = self._rollouts.get(run_id) or (None, None)
        if plan is None or plan.name != name:
            message = f"The run {run_id} is no rollout of {name[:150]!r}."
            raise not_found(message, "PUT /v1/models/{name} with `wait` false makes one.")
        if outcome is None:
            return Rollout(id=run_id, name=name, status="queued" if run.status == "queued" else "running")
        status: Status = "done" if outcome.model else "cancelled" if run.status == "cancelled" else "failed"
        return Rollout(id=run_id, name=name, status=status, model=outcome.model, problem=outcome.failure)

    def _passed(self, run_id: str, plan: RolloutPlan) -> tuple[FinishedRun, ServedRecord]:
        job, files = self._runs.job(run_id), self._store.files_of(run_id)
        if job.problem:
            raise job.problem.as_error()
        run = _require_pass(self._runs.get(run_id))
        role = "dataset" if "dataset" in files and "inputs" not in files else "inputs"
        definition = Definition(
            options=plan.options,
            model_filename=job.request.model_filename,
            threads=job.threads,
            inputs_role=role,
            precision=run.precision,
            plan=run.plan,
            relative_error=run.relative_error,
            example_error=run.parity.relative_error,
        )
        return run, ServedRecord(
            name=plan.name,
            run_id=run_id,
            model_id=job.model_id,
            inputs_id=files.get(role),
            definition=definition,
        )

    async def _roll_out_stored(self) -> None:
        while True:
            try:
                while claimed := await asyncio.to_thread(self._rollouts.claim):
                    await asyncio.to_thread(self._rollouts.finish, claimed[0], await self._outcome(*claimed))
            except Exception as fault:
                structlog.get_logger().warning("rollouts will be retried", cause=type(fault).__name__)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), _POLL_S)
            self._due.clear()

    async def _outcome(self, run_id: str, plan: RolloutPlan) -> RolloutOutcome:
        try:
            return RolloutOutcome(model=await self.roll_out(run_id, plan))
        except Exception as fault:
            error = explain(fault, "serve")
            if error.code in (Code.DATABASE_UNAVAILABLE, Code.STOPPING):
                raise
            return RolloutOutcome(failure=Failure.of(error, run_id))


def _notes(plan: RolloutPlan, *, lost_checks: bool) -> list[str]:
    kept = [f"{key} = {plan.options[key]}" for key in plan.kept if not (lost_checks and key == "check_rate")]
    notes = [f"Kept from the version before: {', '.join(kept)}."] if kept else []
    if plan.dropped:
        notes.append(
            f"Not kept from the version before: {', '.join(plan.dropped)}. Post them to use them again."
        )
    if lost_checks:
        notes.append(
            "Live checks have stopped: check_rate was not kept, since this model changes its buffers."
        )
    return notes


def _require_pass(run: Run) -> FinishedRun:
    if not isinstance(run, FinishedRun):
        raise TorchKilnError(
            "The model is not served: its run was cancelled.", code=Code.CANCELLED, hint="Put it again."
        )
    if run.parity.verdict != "pass":
        raise TorchKilnError(
            f"The model is not served, since its parity verdict is {run.parity.verdict}. {run.parity.reason}",
            code=Code.PARITY_FAILED if run.parity.verdict == "fail" else Code.PARITY_INCONCLUSIVE,
            stage="parity",
            hint="Give max_error, such as 0.01 for 1%, to serve a model at lower precision."
            if run.precision != "exact" and run.max_error is None and run.parity.verdict != "fail"
            else f"GET /v1/runs/{run.id} has the report, and a POST to its /diagnosis finds the cause.",
        )
    return run

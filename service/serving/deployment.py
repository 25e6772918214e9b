"""One version of a served model in this process: its workers, queue and statistics."""

import asyncio
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.options import RunOptions
from torchkiln._schemas.served import Batching, ServedModel, State
from torchkiln.service.core.settings import MB
from torchkiln.service.serving.batching import Batcher
from torchkiln.service.serving.sampling import RecentErrors, Sampler
from torchkiln.service.serving.statistics import Statistics
from torchkiln.service.serving.tensors import RawTensor
from torchkiln.service.serving.workers import WarmWorker, WorkerPool
from torchkiln.service.store.records import Job, JobRequest, pipeline_label
from torchkiln.service.store.served import ServedRecord

_SERVE = "serve"
_EXAMPLE_MARGIN = 1.5
_INLINE_BYTES = 2**16

_Result = TypeVar("_Result")


def worker_for(pool: WorkerPool, record: ServedRecord, *, serves: bool = True) -> WarmWorker:
    """A worker for the model. With `serves` false it checks samples, on one thread."""
    definition = record.definition
    options = {name: value for name, value in definition.options.items() if name in RunOptions.model_fields}
    if definition.plan:
        options["plan"] = definition.plan
    if options.get("max_error") is not None:
        # The worker checks the example alone, and the budget is for a mean.
        options["max_error"] = max(options["max_error"], _EXAMPLE_MARGIN * (definition.example_error or 0))
    job = Job(
        kind=_SERVE,
        name=record.name,
        model_id=record.model_id,
        pipeline=pipeline_label(definition.serve_options.pipeline),
        threads=definition.threads if serves else 1,
        request=JobRequest(options=options, model_filename=definition.model_filename),
    )
    return WarmWorker(pool, job, record.uses, definition.interface, serves=serves)


class Deployment:
    """A served model. It counts the requests in flight, so that `drain` can wait for them."""

    def __init__(self, pool: WorkerPool, record: ServedRecord, worker: WarmWorker | None = None) -> None:
        definition, options = record.definition, record.definition.serve_options
        assert definition.interface
        self.record = record
        self.run_stored = True
        self.interface = definition.interface
        self.statistics = Statistics()
        self.worker = worker or worker_for(pool, record)
        self.max_rows = min(self.interface.max_rows, options.max_batch_size)
        self.batcher = Batcher(pool, self.worker, self.interface, self.max_rows, self.statistics)
        errors = RecentErrors(options.max_error, definition.relative_error)
        self.sampler = Sampler(pool, worker_for(pool, record, serves=False), options.check_rate, errors)
        # One thread, since more would only share the GIL. Its own, so that other models do not queue behind.
        self._converter = ThreadPoolExecutor(1, "convert")
        self._requests = 0
        self._unused = asyncio.Event()

    def acquire(self) -> None:
        self._requests += 1

    def release(self) -> None:
        self._requests -= 1
        if not self._requests:
            self._unused.set()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release()

    @contextmanager
    def request(self, started: float) -> Iterator[None]:
        """Surrounds one inference request, and counts it. `started` is by `time.perf_counter`."""
        answered = False
        try:
            with self.in_use():
                self.require_loaded()
                yield
            answered = True
        finally:
            self.statistics.count_request(time.perf_counter() - started, answered=answered)

    async def infer(self, inputs: Sequence[RawTensor]) -> list[RawTensor]:
        outputs = await self.batcher.infer(inputs)
        self.sampler.offer(inputs, outputs)
        return outputs

    async def convert(self, size: int, work: Callable[[], _Result]) -> _Result:
        """Parses or writes `size` bytes of text, off the event loop unless that is little."""
        if size <= _INLINE_BYTES:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._converter, work)

    @property
    def state(self) -> State:
        if not self.record.loaded:
            return "unloaded"
        if self.worker.running:
            return "ready"
        return "failed" if self.worker.failure else "loading" if self.worker.wanted else "asleep"

    @property
    def memory_bytes(self) -> int:
        return self.worker.memory_bytes + self.sampler.worker.memory_bytes

    def require_loaded(self) -> None:
        if not self.record.loaded:
            raise self._not_ready(
                "is unloaded", f"POST /v2/repository/models/{self.record.name}/load loads it."
            )

    def require_ready(self) -> None:
        """Raises unless it takes requests. A model that is asleep does: the first wakes it."""
        self.require_loaded()
        if self.state == "loading":
            raise self._not_ready("is loading", "Ask again shortly. Requests to it wait until it has loaded.")
        if failure := self.worker.failure:
            raise self._not_ready(f"cannot be loaded: {failure.message.removesuffix('.')}", failure.hint)

    async def drain(self) -> None:
        """Waits for the requests in flight, then stops the workers."""
        if self._requests:
            self._unused.clear()
            await self._unused.wait()
        await asyncio.gather(self.worker.stop(), self.sampler.stop())

    def describe(self) -> ServedModel:
        record, failure = self.record, self.worker.failure
        reason = self.interface.why_unbatched or ("A batch may have only one row." * (self.max_rows < 2))
        return ServedModel(
            **record.model_dump(include={"name", "created_at", "run_id", "model_id"}),
            version=str(record.version),
            state=self.state,
            error=failure.message if failure else None,
            options=record.definition.options,
            threads=record.definition.threads,
            precision=record.definition.precision,
            max_error=record.definition.options.get("max_error"),
            relative_error=record.definition.relative_error,
            inputs=self.interface.inputs,
            outputs=self.interface.outputs,
            smallest_shapes=(self.worker.interface or self.interface).smallest_shapes,
            run_stored=self.run_stored,
            batching=Batching(enabled=self.max_rows > 1, max_batch_size=max(self.max_rows, 1), reason=reason),
            memory_mb=round(self.memory_bytes / MB, 1),
            traffic=self.statistics.traffic(self.worker.losses),
            checks=self.sampler.summary(),
        )

    def _not_ready(self, finding: str, hint: str) -> TorchKilnError:
        message = f"The model {self.record.name!r} {finding}."
        return TorchKilnError(message, code=Code.MODEL_NOT_READY, hint=hint)

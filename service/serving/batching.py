"""A model's request queue. A batch is whatever arrived during the previous call, so batching adds no wait."""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.errors import explain
from torchkiln.service.core.schemas import ModelInterface
from torchkiln.service.core.settings import MB
from torchkiln.service.serving import frames
from torchkiln.service.serving.results import ResultReader
from torchkiln.service.serving.statistics import Statistics
from torchkiln.service.serving.tensors import RawTensor, expectation, shapes_of
from torchkiln.service.serving.workers import WarmWorker, WorkerLost, WorkerPool

_WAITING_BYTES = 8  # the queue's capacity, in requests of the largest size
_BAD_INPUT = (Code.BAD_INPUT, Code.CHECK_FAILED, Code.MODEL_RAISED)
_SHARE_OF_TIMEOUT = 0.1  # the most of the time limit that one batch should use


@dataclass(eq=False, slots=True)
class _QueuedRequest:
    inputs: Sequence[RawTensor]
    shapes: frames.Shapes
    rows: int
    size: int
    answer: asyncio.Future[list[RawTensor]]
    arrived: float
    retried: bool = False  # it was in a call that lost its worker

    @property
    def batch_key(self) -> Hashable:
        """Equal for requests that may share a call. None for one that must run alone."""
        if self.retried or not self.rows or any(shape[0] != self.rows for shape in self.shapes):
            return None
        return tuple(shape[1:] for shape in self.shapes)


class Batcher:
    def __init__(
        self,
        pool: WorkerPool,
        worker: WarmWorker,
        interface: ModelInterface,
        max_rows: int,
        statistics: Statistics,
    ) -> None:
        self._pool = pool
        self._worker = worker
        self._interface = interface
        self._max_rows = max_rows
        self._statistics = statistics
        self._waiting: deque[_QueuedRequest] = deque()
        self._reader = ResultReader(interface.outputs)
        self._queued_bytes = 0
        self._max_bytes = _WAITING_BYTES * pool.settings.max_request_mb * MB
        self._max_waiting = pool.settings.max_waiting_requests
        self._batch_rows = max_rows
        self._batch_s = _SHARE_OF_TIMEOUT * pool.settings.infer_timeout_s
        self._dispatching = False

    def infer(self, inputs: Sequence[RawTensor]) -> asyncio.Future[list[RawTensor]]:
        """Queues a request. The inputs' memory must not change until the future resolves."""
        shapes, size = shapes_of(inputs), sum([len(tensor.data) for tensor in inputs])
        rows = shapes[0][0] if self._max_rows > 1 else 1
        request = _QueuedRequest(inputs, shapes, rows, size, asyncio.Future(), time.perf_counter())
        if len(self._waiting) >= self._max_waiting:
            request.answer.set_exception(self._full("max_waiting_requests", ""))
        elif self._queued_bytes + size > self._max_bytes:
            request.answer.set_exception(
                self._full("max_request_mb", f", at {_WAITING_BYTES} times a request")
            )
        else:
            self._waiting.append(request)
            self._queued_bytes += size
            if not self._dispatching:
                self._dispatching = True
                self._pool.spawn(self._dispatch())
        return request.answer

    async def _dispatch(self) -> None:
        while self._waiting:
            batch = self._take()
            try:
                await self._call(batch)
            except WorkerLost as lost:
                self._retry(batch, lost.error)
            except Exception as fault:
                error = explain(fault, "serve")
                for request in batch:
                    self._resolve(request, error)
        self._dispatching = False

    def _take(self) -> list[_QueuedRequest]:
        """Removes the oldest request and those that can be batched with it."""
        batch = [self._waiting.popleft()]
        room = self._batch_rows - batch[0].rows
        if room > 0 and self._waiting and (batch_key := batch[0].batch_key) is not None:
            for request in self._waiting:
                if request.rows <= room and request.batch_key == batch_key:
                    batch.append(request)
                    if not (room := room - request.rows):
                        break
            for request in batch[1:]:
                self._waiting.remove(request)
        return batch

    async def _call(self, batch: list[_QueuedRequest]) -> None:
        header = frames.infer_header(tuple([request.shapes for request in batch]))
        data = [request.inputs[at].data for at in range(len(batch[0].inputs)) for request in batch]
        read = functools.partial(self._reader.read, len(batch))
        sent = time.perf_counter()
        outcomes, batched, seconds = await self._worker.exchange(frames.frame(header, data), read)
        for request, outcome in zip(batch, outcomes, strict=True):
            self._resolve(
                request, self._refused(outcome) if isinstance(outcome, frames.CallError) else outcome
            )
        waited_s = sum([sent - request.arrived for request in batch])
        rows = [request.rows for request in batch]
        self._statistics.count_call(rows, batched, waited_s, seconds)
        self._batch_rows = min(self._max_rows, int(sum(rows) * self._batch_s / (seconds or 1e-9)))

    def _retry(self, batch: list[_QueuedRequest], error: TorchKilnError) -> None:
        """Requeues each request to run alone. One that has already been retried gets the error."""
        for request in reversed(batch):
            if request.retried or (error.code == Code.TIMEOUT and len(batch) == 1):
                self._resolve(request, error)
            else:
                request.retried = True
                self._waiting.appendleft(request)

    def _refused(self, refusal: frames.CallError) -> TorchKilnError:
        return TorchKilnError(
            f"{refusal.error} {expectation(self._interface.inputs)}",
            code=refusal.code,
            stage="run",
            hint="Check the sizes and values of the inputs.",
            status=400 if refusal.code in _BAD_INPUT else 413 if refusal.code == Code.LIMIT_EXCEEDED else 422,
        )

    def _full(self, setting: str, detail: str) -> TorchKilnError:
        finding = f"The model's queue is full{detail}"
        return self._pool.settings.exceeded(setting, finding, code=Code.QUEUE_FULL)

    def _resolve(self, request: _QueuedRequest, outcome: list[RawTensor] | TorchKilnError) -> None:
        self._queued_bytes -= request.size
        if request.answer.done():  # cancelled, as the server stops
            return
        if isinstance(outcome, TorchKilnError):
            request.answer.set_exception(outcome)
        else:
            request.answer.set_result(outcome)

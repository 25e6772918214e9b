"""A model's queue. Nothing waits for company: a batch is whatever arrived during the call before it."""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torchkiln._errors import TorchKilnError
from torchkiln._served import TensorSpec
from torchkiln.service.faults import explain
from torchkiln.service.serving import frames
from torchkiln.service.serving.statistics import Statistics
from torchkiln.service.serving.tensors import Tensor, admits, byte_size, expectation
from torchkiln.service.serving.workers import Pool, WarmWorker, WorkerLost
from torchkiln.service.settings import MB

_WAITING_BYTES = 8  # in requests of the largest size
_BAD_INPUT = ("bad_input", "check_failed")

_Outcome = list[Tensor] | frames.Refusal


@dataclass(eq=False, slots=True)
class _Request:
    inputs: Sequence[Tensor]
    answer: asyncio.Future[list[Tensor]]
    arrived: float
    suspect: bool = False  # it was in a call that lost its worker

    @property
    def rows(self) -> int:
        return self.inputs[0].shape[0] if self.inputs and self.inputs[0].shape else 1

    @property
    def company(self) -> Hashable:
        """Equal for requests that may share a call. None for one that must go alone."""
        shapes, rows = [tensor.shape for tensor in self.inputs], self.rows
        if self.suspect or not rows or any(shape[:1] != (rows,) for shape in shapes):
            return None
        return tuple(shape[1:] for shape in shapes)


class Batcher:
    def __init__(
        self,
        pool: Pool,
        worker: WarmWorker,
        interface: frames.Interface,
        max_rows: int,
        statistics: Statistics,
    ) -> None:
        self._pool = pool
        self._worker = worker
        self._interface = interface
        self._max_rows = max_rows
        self._statistics = statistics
        self._waiting: deque[_Request] = deque()
        self._held_bytes = 0
        self._pumping = False

    async def infer(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        settings = self._pool.settings
        size = sum(len(tensor.data) for tensor in inputs)
        heavy = self._held_bytes + size > _WAITING_BYTES * settings.max_request_mb * MB
        if heavy or len(self._waiting) >= settings.max_waiting_requests:
            setting = "max_request_mb" if heavy else "max_waiting_requests"
            finding = "The model's queue is full" + (f", at {_WAITING_BYTES} times a request's size" * heavy)
            raise settings.exceeded(setting, finding, code="queue_full", stage="queue", status=429)
        request = _Request(inputs, asyncio.get_running_loop().create_future(), time.perf_counter())
        self._waiting.append(request)
        if not self._pumping:
            self._pumping = True
            self._pool.spawn(self._pump())
        self._held_bytes += size
        try:
            return await request.answer
        finally:
            self._held_bytes -= size

    async def _pump(self) -> None:
        while self._waiting:
            batch = self._take()
            try:
                await self._call(batch)
            except WorkerLost as lost:
                self._retry(batch, lost.error)
            except Exception as fault:
                error = explain(fault, "serve")
                for request in batch:
                    _settle(request, error)
        self._pumping = False

    def _take(self) -> list[_Request]:
        """The oldest request, and those behind it that fit beside it."""
        batch = [self._waiting.popleft()]
        room = self._max_rows - batch[0].rows
        if room > 0 and self._waiting and (company := batch[0].company) is not None:
            for request in self._waiting:
                if request.rows <= room and request.company == company:
                    batch.append(request)
                    if not (room := room - request.rows):
                        break
            for request in batch[1:]:
                self._waiting.remove(request)
        return batch

    async def _call(self, batch: list[_Request]) -> None:
        order = frames.Infer(calls=[[tensor.shape for tensor in request.inputs] for request in batch])
        data = [request.inputs[at].data for at in range(len(batch[0].inputs)) for request in batch]
        read = functools.partial(read_answers, self._interface.outputs, len(batch))
        sent = time.perf_counter()
        answers, outcomes = await self._worker.exchange(frames.frame(order, data), read)
        for request, outcome in zip(batch, outcomes, strict=True):
            _settle(request, self._refused(outcome) if isinstance(outcome, frames.Refusal) else outcome)
        self._statistics.count_call(
            [request.rows if self._max_rows > 1 else 1 for request in batch],
            batched=answers.batched,
            waited_s=sum(sent - request.arrived for request in batch),
            computed_s=answers.seconds,
        )

    def _retry(self, batch: list[_Request], error: TorchKilnError) -> None:
        """Each is tried once more, alone, on a new worker: only one that brings that down too is to blame."""
        for request in reversed(batch):
            if request.suspect or (error.code == "timeout" and len(batch) == 1):
                _settle(request, error)
            else:
                request.suspect = True
                self._waiting.appendleft(request)

    def _refused(self, refusal: frames.Refusal) -> TorchKilnError:
        return TorchKilnError(
            f"{refusal.error} {expectation(self._interface.inputs)}",
            code=refusal.code,
            stage="run",
            hint="Check the sizes and values of the inputs.",
            status=400 if refusal.code in _BAD_INPUT else 413 if refusal.code == "limit_exceeded" else 422,
        )


def _settle(request: _Request, outcome: list[Tensor] | TorchKilnError) -> None:
    if request.answer.done():  # cancelled, as the server stops
        return
    if isinstance(outcome, TorchKilnError):
        request.answer.set_exception(outcome)
    else:
        request.answer.set_result(outcome)


def read_answers(
    specs: Sequence[TensorSpec], count: int, header: bytearray, data: memoryview
) -> tuple[frames.Answers, list[_Outcome]]:
    answers = frames.Answers.model_validate_json(header)
    outcomes: list[_Outcome] = []
    end = 0
    for shapes in answers.calls:
        if isinstance(shapes, frames.Refusal):
            outcomes.append(shapes)
            continue
        if len(shapes) != len(specs) or not all(map(admits, specs, shapes)):
            raise ValueError("its outputs are not the model's")
        tensors = []
        for spec, shape in zip(specs, shapes, strict=True):
            start, end = end, end + byte_size(spec, shape)
            tensors.append(Tensor(shape, data[start:end]))
        outcomes.append(tensors)
    if len(outcomes) != count or end != len(data):
        raise ValueError("it does not hold one answer for each request")
    return answers, outcomes

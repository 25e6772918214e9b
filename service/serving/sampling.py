"""Checks a sample of live requests against eager, after they are answered and in a worker of its own."""

import random
from collections import Counter, deque
from collections.abc import Sequence
from datetime import UTC, datetime

import structlog

from torchkiln._errors import TorchKilnError
from torchkiln._schemas.report import Verdict
from torchkiln._schemas.served import LiveChecks, LiveFinding
from torchkiln.service.core.settings import MB
from torchkiln.service.serving import frames
from torchkiln.service.serving.tensors import Bytes, RawTensor, shapes_of
from torchkiln.service.serving.workers import WarmWorker, WorkerLost, WorkerPool

_RECENT, _FEWEST = 128, 16
_BACKLOG = 256
_BACKLOG_BYTES = 64 * MB

_log = structlog.get_logger()


class RecentErrors:
    """The relative errors of the last requests that were checked. A budget bounds their mean."""

    def __init__(self, budget: float | None, of_run: float | None) -> None:
        self.budget = budget
        self._live: deque[float] = deque(maxlen=_RECENT)
        self._of_run = of_run or 0.0

    @property
    def mean(self) -> float | None:
        return sum(error / len(self._live) for error in self._live) if self._live else None

    def exceed_budget_with(self, error: float) -> bool:
        """Adds one. The run's error stands in for the first few, so that one odd request decides little."""
        self._live.append(error)
        errors = [*self._live, *[self._of_run] * (_FEWEST - len(self._live))]
        return self.budget is not None and min(error, sum(errors) / len(errors)) > self.budget


class Sampler:
    """Queues sampled requests for checking. Once the backlog is full, samples are counted as skipped."""

    def __init__(self, pool: WorkerPool, worker: WarmWorker, rate: float, errors: RecentErrors) -> None:
        self._errors = errors
        self.worker = worker
        self.counts: Counter[str] = Counter(dict.fromkeys(("pass", "fail", "inconclusive", "skipped"), 0))
        self._pool = pool
        self._rate = rate
        self._backlog: deque[list[Bytes]] = deque()
        self._backlog_bytes = 0
        self._checking = self._stopping = False
        self._max_abs_error: float | None = None
        self._finding: LiveFinding | None = None

    def offer(self, inputs: Sequence[RawTensor], outputs: Sequence[RawTensor]) -> None:
        if random.random() >= self._rate:
            return
        if len(self._backlog) >= _BACKLOG or self._backlog_bytes >= _BACKLOG_BYTES:
            self.counts["skipped"] += 1
            return
        request = frames.CheckRequest(inputs=shapes_of(inputs), outputs=shapes_of(outputs))
        # Copies, since the next request may arrive in the same memory.
        frame = frames.frame(frames.header_of(request), [bytes(each.data) for each in (*inputs, *outputs)])
        self._backlog.append(frame)
        self._backlog_bytes += sum(map(len, frame))
        if not self._checking:
            self._checking = True
            self._pool.spawn(self._check_backlog())

    async def stop(self) -> None:
        self.counts["skipped"] += len(self._backlog)
        self._backlog.clear()
        self._backlog_bytes = 0
        self._stopping = True
        await self.worker.abandon()
        self._stopping = False

    def summary(self) -> LiveChecks:
        return LiveChecks(
            rate=self._rate,
            passed=self.counts["pass"],
            failed=self.counts["fail"],
            inconclusive=self.counts["inconclusive"],
            skipped=self.counts["skipped"],
            max_abs_error=self._max_abs_error,
            relative_error=self._errors.mean,
            last_finding=self._finding,
        )

    async def _check_backlog(self) -> None:
        while self._backlog:
            frame = self._backlog.popleft()
            self._backlog_bytes -= sum(map(len, frame))
            try:
                self._record(await self.worker.exchange(frame, _read_check_reply))
            except (WorkerLost, TorchKilnError) as fault:
                error = fault.error if isinstance(fault, WorkerLost) else fault
                self.counts["skipped"] += 1
                if not self._stopping:
                    self._note("inconclusive", f"A sampled request could not be checked. {error.message}")
        self._checking = False

    def _record(self, reply: frames.CheckReply) -> None:
        error, errors = reply.relative_error, self._errors
        if error is not None and errors.exceed_budget_with(error) and reply.verdict != "fail":
            reason = (
                f"The relative error is {error:.3g}, and that of recent requests {errors.mean:.3g}, "
                f"over max_error={errors.budget:g}."
            )
            reply = reply.model_copy(update={"verdict": "fail", "reason": reason})
        self.counts[reply.verdict] += 1
        self._max_abs_error = max(self._max_abs_error or 0.0, reply.max_abs_error)
        if reply.verdict == "fail":
            _log.warning("a live request differs from eager", model=self.worker.name)
        if reply.verdict != "pass":
            self._note(reply.verdict, reply.reason)

    def _note(self, verdict: Verdict, reason: str) -> None:
        if verdict == "fail" or not self.counts["fail"]:
            self._finding = LiveFinding(at=datetime.now(UTC), verdict=verdict, reason=reason)


def _read_check_reply(frame: frames.ReplyFrame) -> frames.CheckReply:
    return frames.CheckReply.model_validate_json(frame.header)

"""Checks a sample of live requests against eager, after they are answered and in a worker of its own."""

import random
from collections import Counter, deque
from collections.abc import Sequence
from datetime import UTC, datetime

import structlog

from torchkiln._errors import TorchKilnError
from torchkiln._schemas.report import Verdict
from torchkiln._schemas.served import LiveChecks, LiveFinding
from torchkiln.service.serving import frames
from torchkiln.service.serving.tensors import Bytes, Tensor, shapes_of
from torchkiln.service.serving.workers import Pool, WarmWorker, WorkerLost
from torchkiln.service.settings import MB

_BACKLOG = 256
_BACKLOG_BYTES = 64 * MB

_log = structlog.get_logger()


class Sampler:
    """Samples that eager has not kept up with are skipped, and counted, once the backlog is full."""

    def __init__(self, pool: Pool, worker: WarmWorker, rate: float) -> None:
        self.worker = worker
        self.counts: Counter[str] = Counter(dict.fromkeys(("pass", "fail", "inconclusive", "skipped"), 0))
        self._pool = pool
        self._rate = rate
        self._backlog: deque[list[Bytes]] = deque()
        self._backlog_bytes = 0
        self._checking = self._stopping = False
        self._max_abs_error: float | None = None
        self._finding: LiveFinding | None = None

    def offer(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        if random.random() >= self._rate:
            return
        if len(self._backlog) >= _BACKLOG or self._backlog_bytes >= _BACKLOG_BYTES:
            self.counts["skipped"] += 1
            return
        order = frames.Check(inputs=shapes_of(inputs), outputs=shapes_of(outputs))
        # Copies, since the next request may arrive in the same memory.
        frame = frames.frame(frames.header_of(order), [bytes(each.data) for each in (*inputs, *outputs)])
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
            last_finding=self._finding,
        )

    async def _check_backlog(self) -> None:
        while self._backlog:
            frame = self._backlog.popleft()
            self._backlog_bytes -= sum(map(len, frame))
            try:
                self._record(await self.worker.exchange(frame, _read_judgement))
            except (WorkerLost, TorchKilnError) as fault:
                error = fault.error if isinstance(fault, WorkerLost) else fault
                self.counts["skipped"] += 1
                if not self._stopping:
                    self._note("inconclusive", f"A sampled request could not be checked. {error.message}")
        self._checking = False

    def _record(self, judgement: frames.Judgement) -> None:
        self.counts[judgement.verdict] += 1
        self._max_abs_error = max(self._max_abs_error or 0.0, judgement.max_abs_error)
        if judgement.verdict == "fail":
            _log.warning("a live request differs from eager", model=self.worker.name)
        if judgement.verdict != "pass":
            self._note(judgement.verdict, judgement.reason)

    def _note(self, verdict: Verdict, reason: str) -> None:
        if verdict == "fail" or not self.counts["fail"]:
            self._finding = LiveFinding(at=datetime.now(UTC), verdict=verdict, reason=reason)


def _read_judgement(frame: frames.Frame) -> frames.Judgement:
    return frames.Judgement.model_validate_json(frame.header)

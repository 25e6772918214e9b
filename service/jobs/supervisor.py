"""Supervises one worker: validates its messages and enforces its limits."""

import errno
import os
import select
import selectors
import shutil
import signal
import socket
import time
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.errors import disk_full
from torchkiln.service.core.settings import MB, exceeded
from torchkiln.service.jobs import protocol
from torchkiln.service.jobs.cores import CoreAllocator, Tenant
from torchkiln.service.jobs.executor import Execution, Interrupted, invalid_reply
from torchkiln.service.jobs.forker import Worker

_TICK_S = 0.05
_PERSISTENT_TICK_MS = 200  # each check takes the GIL from requests
_MAX_MESSAGES = 500
_MAX_LEASE_S = 60  # in all; after it the job times beside the others, so that it cannot starve them
_FULL_DISK_BYTES = 2**18
_UNEXPLAINED = (Code.JOB_FAILED, Code.INTERNAL_ERROR)
_OUT_OF_MEMORY = ("bad_alloc", "out of memory", "MemoryError", "annot allocate memory")


class Supervisor:
    def __init__(
        self,
        worker: Worker,
        pid: int,
        task: protocol.Task,
        execution: Execution,
        cores: CoreAllocator,
    ) -> None:
        self._worker = worker
        self._proc = Path("/proc", str(pid))
        self._task = task
        self._execution = execution
        self._cores = cores
        self._tenant = Tenant(task.threads, self._set_paused, self._grant)
        self._inherited_bytes = resident_bytes(self._counters("status"))
        # Some libraries size their pools by the host's cores, whatever the job asked for.
        self._max_threads = 64 + 8 * max(task.threads, os.cpu_count() or 1)
        self._unread = b""
        self._messages = 0
        self._ran_s = 0.0
        self._leased_s = 0.0
        self._last: protocol.Done | protocol.Ready | None = None
        self.memory_bytes = 0

    def watch(self, goal: type[protocol.Done | protocol.Ready]) -> None:
        """Handles messages until `goal` arrives. The worker is then killed, unless that is `Ready`."""
        exit_code = None
        with self._cores.shared_with(self._tenant):
            try:
                self._follow()
            finally:
                # Its files are safe to read, and its cores free, only once it is dead.
                if goal is protocol.Done or not isinstance(self._last, goal):
                    exit_code = self._kill()
        if self._last is None:
            raise self._death(exit_code)
        if not isinstance(self._last, goal):
            raise invalid_reply("it came out of order", self._execution.stage)
        self._set_paused(False)  # it may have been paused just as it sent its last message
        self._grant()

    def guard(self) -> TorchKilnError:
        """Enforces a persistent worker's limits until it exits, and returns the reason."""
        ended = select.poll()
        ended.register(self._worker.control, select.POLLIN)
        try:
            while not ended.poll(_PERSISTENT_TICK_MS):
                self._enforce_use(("write_bytes",))  # wchar would count its replies
        except TorchKilnError as excess:
            self._kill()
            return excess
        return self._death(self._worker.receive_number())

    def _kill(self) -> int | None:
        self._worker.signal(signal.SIGKILL)
        return self._worker.receive_number()

    def _follow(self) -> None:
        channel = self._worker.channel
        with suppress(ConnectionError):
            channel.sendall(self._task.model_dump_json().encode() + b"\n")
        with selectors.PollSelector() as selector:
            selector.register(channel, selectors.EVENT_READ)
            selector.register(self._worker.control, selectors.EVENT_READ)
            before = time.monotonic()
            while self._last is None:
                ready = [key.fileobj for key, _ in selector.select(_TICK_S)]
                if self._execution.interrupt.is_set():
                    raise Interrupted
                if channel in ready:
                    if not self._read():
                        selector.unregister(channel)
                elif ready:
                    return
                now = time.monotonic()
                self._enforce(now - before)
                before = now

    def _read(self) -> bool:
        try:
            received = self._worker.channel.recv(65536)
        except ConnectionError:
            return False
        *lines, self._unread = (self._unread + received).split(b"\n")
        if len(self._unread) > protocol.MAX_MESSAGE_BYTES or self._messages + len(lines) > _MAX_MESSAGES:
            raise invalid_reply("it is too long", self._execution.stage)
        for line in lines:
            try:
                reply = protocol.REPLIES.validate_json(line)
            except ValidationError:
                raise invalid_reply("it is no message of ours", self._execution.stage) from None
            self._handle(reply)
            self._messages += 1
        return bool(received)

    def _handle(self, reply: protocol.Reply) -> None:
        match reply:
            case protocol.Confined() if self._messages:
                raise invalid_reply("it came out of order", self._execution.stage)
            case protocol.Failed() if (
                not self._messages or reply.code in _UNEXPLAINED
            ) and self._disk_is_full():
                raise self._exhausted("disk")
            case protocol.Failed() if not self._messages:
                raise RuntimeError(f"a worker failed before it touched the upload: {reply.error}")
            case protocol.Confined():
                self._execution.inputs_are_data = reply.inputs_are_data
            case protocol.StageBegan():
                self._execution.begin(reply.stage)
            case protocol.Lease(wanted=True):
                self._cores.request(self._tenant)
            case protocol.Lease():
                self._cores.release(self._tenant)
            case protocol.Failed():
                raise TorchKilnError(
                    reply.error, code=reply.code, stage=reply.stage, hint=reply.hint, status=reply.status
                )
            case protocol.Exhausted():
                raise self._exhausted(reply.resource)
            case protocol.Done() | protocol.Ready():
                self._last = reply

    def _enforce(self, seconds: float) -> None:
        self._ran_s += 0 if self._tenant.paused else seconds
        self._leased_s += seconds if self._tenant.holding else 0
        if self._tenant.holding and self._leased_s > _MAX_LEASE_S:
            self._cores.release(self._tenant)
        if self._ran_s > self._task.timeout_s:
            raise self._over("job_timeout_s", self._task.timeout_s, Code.TIMEOUT, "The job timed out")
        self._enforce_use(("wchar", "write_bytes"))

    def _enforce_use(self, writes: tuple[str, ...]) -> None:
        status = self._counters("status")
        self.memory_bytes = max(0, resident_bytes(status) - self._inherited_bytes)
        if self.memory_bytes > self._task.memory_bytes:
            raise self._exhausted("memory")
        if status.get("Threads", 0) > self._max_threads:
            raise TorchKilnError(
                f"The job started more than {self._max_threads} threads.",
                code=Code.THREAD_LIMIT,
                stage=self._execution.stage,
                hint="The model's own code starts them. Export it with torch.export, which leaves that out.",
            )
        written = self._counters("io")
        if max(written.get(counter, 0) for counter in writes) > self._task.scratch_bytes:
            raise self._exhausted("scratch")

    def _counters(self, name: str) -> dict[str, int]:
        try:
            rows = [line.split() for line in (self._proc / name).read_text(errors="replace").splitlines()]
        except OSError:
            return {}
        return {row[0].rstrip(":"): int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}

    def _set_paused(self, paused: bool) -> None:
        self._worker.signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def _grant(self) -> None:
        with suppress(OSError):
            self._worker.channel.send(b"\n", socket.MSG_DONTWAIT)

    def _exhausted(self, resource: str) -> TorchKilnError:
        if resource == "memory":
            limit = self._task.memory_bytes / MB
            return self._over("job_memory_mb", limit, Code.MEMORY_LIMIT, "The job needed too much memory")
        if resource == "scratch":
            return over_scratch(self._task, self._execution.stage)
        return disk_full(self._execution.stage)

    def _over(self, setting: str, limit: float, code: Code, finding: str) -> TorchKilnError:
        return exceeded(setting, limit, finding, code=code, stage=self._execution.stage)

    def _disk_is_full(self) -> bool:
        """On a full disk LLVM aborts, PyTorch raises unrelated errors, and the log cannot say why."""
        return shutil.disk_usage(self._task.folder.root).free < _FULL_DISK_BYTES

    def _death(self, exit_code: int | None) -> TorchKilnError:
        log_tail = ""
        with suppress(OSError), self._task.folder.log.open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - 600))
            log_tail = log.read().decode(errors="replace").strip()
        if any(sign in log_tail for sign in _OUT_OF_MEMORY):
            return self._exhausted("memory")
        if os.strerror(errno.ENOSPC) in log_tail or self._disk_is_full():
            return self._exhausted("disk")
        return _worker_died(
            -signal.SIGKILL if exit_code is None else exit_code, self._execution.stage, log_tail
        )


def over_scratch(task: protocol.Task, stage: str) -> TorchKilnError:
    limit, finding = task.scratch_bytes / MB, "The job wrote too much to disk"
    return exceeded("max_scratch_mb", limit, finding, code=Code.SCRATCH_LIMIT, stage=stage)


def resident_bytes(status: dict[str, int]) -> int:
    # gVisor gives only the total, which also counts mapped files.
    counters = ("RssAnon", "RssShmem", "VmSwap") if "RssAnon" in status else ("VmRSS",)
    return 1024 * sum(status.get(name, 0) for name in counters)


def _worker_died(exit_code: int, stage: str, log_tail: str) -> TorchKilnError:
    how = f"exited with status {exit_code}"
    if exit_code < 0:
        how = f"was killed by signal {-exit_code} ({signal.strsignal(-exit_code)})"
    hint = "The model or the compiler crashed it. The pipeline `reference` may get through."
    if exit_code == -signal.SIGKILL:
        hint = "The machine may have run out of memory. Try again, or serve with fewer --workers."
    return TorchKilnError(
        f"The worker {how} in the stage {stage}." + (f" It last printed: {log_tail}" if log_tail else ""),
        code=Code.WORKER_CRASHED,
        stage=stage,
        hint=hint,
    )

"""Served models' workers: started on demand, restarted when they die, and stopped at the memory limit."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import structlog
from pydantic import ValidationError

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.errors import explain, stopping
from torchkiln.service.core.schemas import ModelInterface
from torchkiln.service.core.settings import MB
from torchkiln.service.jobs.executor import Execution, Interrupted, PersistentWorker, invalid_reply
from torchkiln.service.jobs.launcher import Launcher
from torchkiln.service.serving.frames import ReplyFrame
from torchkiln.service.serving.link import WorkerLink
from torchkiln.service.serving.tensors import Bytes
from torchkiln.service.store.records import Job

Reply = TypeVar("Reply")

_MAX_RETRY_S = 60
_COPIED_BYTES = 36 * MB  # copy-on-write pages of the parent, which the worker's own count leaves out

_log = structlog.get_logger()


class WorkerLost(Exception):
    """The worker died, hung or broke the protocol. The next exchange starts another."""

    def __init__(self, error: TorchKilnError) -> None:
        self.error = error


class WorkerPool:
    """All the warm workers of this process."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.settings = launcher.settings
        self.bound_bytes = self.settings.serving_memory_mb * MB
        self.wanted: set[WarmWorker] = set()
        self.starters = ThreadPoolExecutor(self.settings.workers, "serve")
        self.closed = False
        self._tasks: set[asyncio.Task[None]] = set()
        self._trimming = asyncio.Lock()

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Starts a background task, and keeps a reference, since the event loop's is weak."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def maintain(self) -> None:
        for worker in self.wanted:
            if worker.due:
                self.spawn(worker.try_warming())
        if not self._trimming.locked():
            self.spawn(self.trim())

    async def trim(self) -> None:
        """Stops the least recently used, each after its call: checkers first, and models with state last."""
        async with self._trimming:
            while sum(worker.memory_bytes for worker in self.wanted) > self.bound_bytes:
                running = (worker for worker in self.wanted if worker.memory_bytes)
                worker = min(running, key=lambda each: (each.serves, each.stateful, each.last_used))
                _log.info("a model is put to sleep at the memory bound", model=worker.name)
                await worker.stop()

    async def close(self) -> None:
        self.closed = True
        await asyncio.gather(*(worker.abandon() for worker in list(self.wanted)))
        for task in self._tasks:
            task.cancel()
        self.starters.shutdown(wait=False, cancel_futures=True)


class WarmWorker:
    """A model's worker, used by one caller at a time. `interface` is what it must report, once known."""

    def __init__(
        self,
        pool: WorkerPool,
        job: Job,
        uses: dict[str, str],
        interface: ModelInterface | None,
        *,
        serves: bool,
    ) -> None:
        self.name = job.name
        self.serves = serves
        self.interface = interface
        self.failure: TorchKilnError | None = None
        self.losses = 0
        self.last_used = 0.0
        self._pool, self._job, self._uses = pool, job, uses
        self._lock = asyncio.Lock()
        self._execution = Execution()
        self._persistent: PersistentWorker | None = None
        self._link: WorkerLink | None = None
        self._retry_at, self._retry_s = 0.0, 1.0

    @property
    def running(self) -> bool:
        return self._link is not None and self._link.open

    @property
    def wanted(self) -> bool:
        return self in self._pool.wanted

    @property
    def due(self) -> bool:
        return not (self.running or self._lock.locked()) and time.monotonic() >= self._retry_at

    @property
    def stateful(self) -> bool:
        return self.interface is not None and self.interface.stateful

    @property
    def memory_bytes(self) -> int:
        return self._persistent.memory_bytes + _COPIED_BYTES if self._persistent and self.running else 0

    async def warm(self) -> None:
        """Starts the worker now, ignoring the back-off after a failed start."""
        async with self._lock:
            self._retry_at = 0
            await self._connected()

    async def try_warming(self) -> None:
        """Starts the worker if it is wanted. An error is left in `failure`."""
        async with self._lock:
            with suppress(TorchKilnError):
                if self.wanted:
                    await self._connected()

    async def exchange(self, frame: Sequence[Bytes], read: Callable[[ReplyFrame], Reply]) -> Reply:
        """Sends a frame and parses the reply with `read`, which raises `ValueError` to reject it."""
        async with self._lock:
            link = await self._connected()
            link.send(frame)
            return await self._reply(link, read)

    async def stop(self) -> None:
        async with self._lock:
            self._pool.wanted.discard(self)
            self.failure, self._retry_at = None, 0
            await self._reap()

    async def abandon(self) -> None:
        """Like `stop`, but interrupts a start or call in progress."""
        self._execution.interrupt.set()
        if self._link:
            self._link.close()
        await self.stop()

    async def _connected(self) -> WorkerLink:
        self.last_used = time.monotonic()
        if self._link is not None and self._link.open:
            return self._link
        if self.failure and self.last_used < self._retry_at:
            raise self.failure.with_traceback(None)
        self._pool.wanted.add(self)
        if self._persistent:
            await self._lose(None)
        try:
            link = await self._start()
        except Exception as fault:
            await self._reap()
            self.failure = (
                stopping(stage="serve") if isinstance(fault, Interrupted) else explain(fault, "serve")
            )
            self._retry_at = time.monotonic() + self._retry_s
            self._retry_s = min(2 * self._retry_s, _MAX_RETRY_S)
            _log.warning("a model cannot be loaded", model=self.name, code=self.failure.code)
            raise self.failure from None
        self.failure, self._retry_s, self.last_used = None, 1.0, time.monotonic()
        return link

    async def _start(self) -> WorkerLink:
        pool, settings = self._pool, self._pool.settings
        if pool.closed:
            raise Interrupted
        self._execution = Execution(started=time.monotonic())
        self._persistent = persistent = await asyncio.get_running_loop().run_in_executor(
            pool.starters, pool.launcher.start_persistent, self._job, self._uses, self._execution
        )
        if (needed := persistent.memory_bytes + _COPIED_BYTES) > pool.bound_bytes:
            finding = f"The model needs {needed / MB:,.0f} MB to stay loaded"
            raise settings.exceeded(
                "serving_memory_mb",
                finding,
                code=Code.MEMORY_LIMIT,
            )
        self._link = await WorkerLink.over(persistent.channel, int(settings.job_memory_mb * MB))
        try:
            self.interface = await self._reply(self._link, self._read_interface)
        except WorkerLost as lost:
            raise lost.error from None
        return self._link

    def _read_interface(self, frame: ReplyFrame) -> ModelInterface:
        found, known = ModelInterface.model_validate_json(frame.header), self.interface
        if known and (found.inputs, found.outputs) != (known.inputs, known.outputs):
            raise ValueError("the model no longer has the inputs and outputs that it was served with")
        return found

    async def _reply(self, link: WorkerLink, read: Callable[[ReplyFrame], Reply]) -> Reply:
        settings = self._pool.settings
        alarm = asyncio.get_running_loop().call_later(settings.infer_timeout_s, link.close, TimeoutError())
        error = None
        try:
            return read(await link.reply)
        except TimeoutError:
            finding = "The model did not answer in time"
            error = settings.exceeded("infer_timeout_s", finding, code=Code.TIMEOUT)
        except ValidationError:
            error = invalid_reply("it is no message of ours", "serve")
        except ValueError as broken:
            error = invalid_reply(str(broken), "serve")
        except ConnectionError:
            pass
        finally:
            alarm.cancel()
        raise WorkerLost(await self._lose(error))

    async def _lose(self, error: TorchKilnError | None) -> TorchKilnError:
        exit_error = await self._reap()
        error = error or exit_error or invalid_reply("it hung up", "serve")
        self.losses += 1
        _log.warning("a model's worker was lost", model=self.name, code=error.code)
        return error

    async def _reap(self) -> TorchKilnError | None:
        link, persistent, self._link, self._persistent = self._link, self._persistent, None, None
        if link:
            link.close()
        return await asyncio.to_thread(persistent.stop) if persistent else None

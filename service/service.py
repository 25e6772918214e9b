"""Puts the store, the executor and the queue together over one data folder."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from torchkiln._errors import TorchKilnError
from torchkiln.service.jobs.attempt import Attempts
from torchkiln.service.jobs.cache import UploadCaches
from torchkiln.service.jobs.folders import remove_tree
from torchkiln.service.jobs.local import LocalExecutor
from torchkiln.service.jobs.scheduler import Scheduler
from torchkiln.service.lowerings import Lowerings
from torchkiln.service.metrics import Metrics
from torchkiln.service.runs import Runs
from torchkiln.service.schemas import Protections
from torchkiln.service.settings import MB, Settings, is_loopback
from torchkiln.service.store.database import open_database
from torchkiln.service.store.files import FileStore
from torchkiln.service.store.store import Store


@dataclass(frozen=True)
class Service:
    """`work` is for files in passing. It is on the store's disk, and emptied at each start."""

    settings: Settings
    runs: Runs
    lowerings: Lowerings
    scheduler: Scheduler
    attempts: Attempts
    metrics: Metrics
    protections: Protections
    work: Path


@contextmanager
def open_service(settings: Settings) -> Iterator[Service]:
    with ExitStack() as cleanup:
        work = _claim_folder(settings.data, cleanup)
        engine = open_database(settings.database)
        cleanup.callback(engine.dispose)
        store = Store(
            engine, FileStore(settings.data / "files"), lambda total: _check_stored(total, settings)
        )

        private = [settings.data, settings.cache]
        if engine.name == "sqlite" and engine.url.database:
            private += [Path(engine.url.database + part).resolve() for part in ("", "-wal", "-shm")]
        executor = LocalExecutor(settings, work, private)
        cleanup.callback(executor.close)
        protections = executor.start()
        _check_exposure(settings, protections)

        metrics = Metrics()
        caches = UploadCaches(settings.cache, settings.max_cache_mb * MB)
        attempts = Attempts(store, executor, caches, work, settings)
        scheduler = Scheduler(attempts, metrics)
        cleanup.callback(scheduler.stop)
        metrics.running.set_function(lambda: scheduler.counts()[0])
        metrics.queued.set_function(lambda: scheduler.counts()[1])
        metrics.stored_bytes.set_function(lambda: store.stored_bytes)
        scheduler.recover()
        yield Service(
            settings,
            Runs(store, scheduler, caches, settings),
            Lowerings(store, scheduler, settings),
            scheduler,
            attempts,
            metrics,
            protections,
            work,
        )


def _check_exposure(settings: Settings, protections: Protections) -> None:
    if protections.missing and not is_loopback(settings.host) and not settings.allow_unconfined:
        raise TorchKilnError(
            f"Refusing to listen on {settings.host}: workers cannot be confined here "
            f"({'; '.join(protections.missing)}).",
            code="unconfined",
            stage="start",
            hint="Use Linux 5.13 or later with Landlock and libseccomp, or listen on 127.0.0.1. If you trust "
            "everyone who has the key, pass --allow-unconfined (TORCHKILN_ALLOW_UNCONFINED=1).",
        )


def _claim_folder(data: Path, cleanup: ExitStack) -> Path:
    work = data / "torchkiln-work"  # a name that no folder of the user's has, since it is emptied
    try:
        data.mkdir(mode=0o700, parents=True, exist_ok=True)
        fcntl.flock(cleanup.enter_context((data / "torchkiln.lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        if work.exists():
            remove_tree(work)
        work.mkdir()
    except OSError as error:
        reason = "another server is using it" if isinstance(error, BlockingIOError) else error.strerror
        raise TorchKilnError(
            f"The data folder {data} cannot be used: {reason}.",
            code="data_folder",
            stage="start",
            hint="Choose another with --data.",
        ) from None
    return work


def _check_stored(total: int, settings: Settings) -> None:
    if total > settings.max_stored_mb * MB:
        finding = f"The store is full, as this would bring it to {total / MB:,.2f} MB"
        raise settings.exceeded("max_stored_mb", finding, code="store_full", stage="store", status=413)

"""Assembles the store, the executor, the scheduler and the model registry over one data folder."""

import asyncio
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import sqlalchemy as sa

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.resources import available_resources
from torchkiln.service.cluster.broker_client import BrokerClient
from torchkiln.service.cluster.executor import ClusterExecutor
from torchkiln.service.core.metrics import Metrics
from torchkiln.service.core.schemas import Protections
from torchkiln.service.core.settings import MB, Settings, is_loopback
from torchkiln.service.jobs.cache import UploadCaches
from torchkiln.service.jobs.executor import Executor
from torchkiln.service.jobs.launcher import Launcher
from torchkiln.service.jobs.local import LocalExecutor
from torchkiln.service.jobs.scheduler import Scheduler
from torchkiln.service.operations.checks import Checks
from torchkiln.service.operations.lowerings import Lowerings
from torchkiln.service.operations.models import Models
from torchkiln.service.operations.runs import Runs
from torchkiln.service.serving.collector import ModelsCollector
from torchkiln.service.serving.registry import DATABASE_WAIT_S, Registry
from torchkiln.service.store.opening import open_store, private_paths
from torchkiln.service.store.store import JobStore


@dataclass(frozen=True)
class Service:
    """What the routes use. `work` is a folder for temporary files, emptied at each start."""

    settings: Settings
    store: JobStore
    runs: Runs
    lowerings: Lowerings
    checks: Checks
    models: Models
    scheduler: Scheduler
    registry: Registry
    metrics: Metrics
    protections: Protections
    work: Path

    async def update_metrics(self) -> None:
        """Reads what only the database knows. While that is down or slow, the last value stands."""
        if self.registry.database_up:
            with suppress(TimeoutError, sa.exc.SQLAlchemyError):
                reading = asyncio.to_thread(lambda: self.store.stored_bytes)
                self.metrics.stored_bytes.set(await asyncio.wait_for(reading, DATABASE_WAIT_S))


@contextmanager
def open_service(settings: Settings) -> Iterator[Service]:
    with ExitStack() as cleanup:
        store, work = cleanup.enter_context(open_store(settings)), settings.work
        executor = _executor(settings, store)
        cleanup.callback(executor.close)
        protections = executor.start()
        _check_exposure(settings, protections)

        metrics = Metrics()
        caches = UploadCaches(settings.cache, settings.max_cache_mb * MB)
        launcher = Launcher(store, executor, caches, work, settings)
        scheduler = Scheduler(launcher, metrics)
        cleanup.callback(scheduler.stop)
        metrics.running.set_function(lambda: scheduler.counts()[0])
        metrics.queued.set_function(lambda: scheduler.counts()[1])
        metrics.database_up.set_function(lambda: registry.database_up)
        scheduler.start()
        registry = Registry(launcher)
        metrics.registry.register(ModelsCollector(registry))
        runs = Runs(store, scheduler, caches, settings)
        yield Service(
            settings,
            store,
            runs,
            Lowerings(store, scheduler, settings),
            Checks(store, scheduler, runs),
            Models(store, scheduler, runs, registry),
            scheduler,
            registry,
            metrics,
            protections,
            work,
        )


def _executor(settings: Settings, store: JobStore) -> Executor:
    if settings.ray_address is None:
        return LocalExecutor(settings.work, private_paths(settings, store), available_resources().cores)
    log = settings.work / "broker.log"
    return ClusterExecutor(
        BrokerClient(settings.ray_address, log, allow_unconfined=settings.allow_unconfined)
    )


def _check_exposure(settings: Settings, protections: Protections) -> None:
    if protections.missing and not is_loopback(settings.host) and not settings.allow_unconfined:
        raise TorchKilnError(
            f"Refusing to listen on {settings.host}: workers cannot be confined here "
            f"({'; '.join(protections.missing)}).",
            code=Code.UNCONFINED,
            hint="Use Linux 5.13 or later with Landlock and libseccomp, or listen on 127.0.0.1. If you trust "
            "everyone who has the key, pass --allow-unconfined (TORCHKILN_ALLOW_UNCONFINED=1).",
        )

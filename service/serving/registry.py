"""The served models by name, kept in step with the store, which other API processes may change too."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import sqlalchemy as sa
import structlog

from torchkiln._errors import TorchKilnError
from torchkiln.service.core.errors import bad_request, is_database_away, not_found
from torchkiln.service.jobs.launcher import Launcher
from torchkiln.service.serving.deployment import Deployment, worker_for
from torchkiln.service.serving.workers import WorkerPool
from torchkiln.service.store.served import ServedRecord, ServedTable

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,127}")
_RESERVED = "stats"  # GET /v2/models/stats is the protocol's
_TICK_S = 1
DATABASE_WAIT_S = 5  # for readers that can go on without the database; less than a scrape's usual time limit

_log = structlog.get_logger()


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or name == _RESERVED:
        raise bad_request(
            f"Expected a model's name to be at most 128 letters, digits, '.', '_' and '-', to start with "
            f"neither '.' nor '-', and not to be {_RESERVED!r}, but got {name[:150]!r}.",
            "Choose a name such as resnet-50.",
        )


class Registry:
    """The deployments of this process. Use it only from the event loop, inside `running`."""

    def __init__(self, launcher: Launcher) -> None:
        self.deployments: dict[str, Deployment] = {}
        self._pool = WorkerPool(launcher)
        self._table = ServedTable(launcher.store)
        # What the store last said. A replacement gets into `deployments` only once it is warm.
        self._newest: dict[str, Deployment] = {}
        self._changing = asyncio.Lock()
        self.database_up = True

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.refresh()
        self._pool.spawn(self._maintain_forever())
        try:
            yield
        finally:
            await self._pool.close()

    async def find(self, name: str, version: str | None = None) -> Deployment:
        """Looks a model up, reading the store only if this process does not have it loaded."""
        found = self._match(name, version)
        if found is None or not found.record.loaded:
            await (self._try_refresh() if found else self.refresh())
            found = self._match(name, version)
        if found:
            return found
        if name in self._newest:
            current = self._newest[name].record.version
            message = (
                f"The model {name!r} has no version {(version or '')[:40]!r}: it is at version {current}."
            )
            raise not_found(message, "Only the newest version is served. Leave the version out to get it.")
        names = ", ".join(map(repr, sorted(self._newest)[:20])) or "none"
        raise not_found(
            f"There is no served model named {name[:150]!r}. Those served are: {names}.",
            "PUT /v1/models/{name} serves one.",
        )

    async def latest(self, name: str, version: str | None = None) -> Deployment:
        """Like `find`, but first takes in what other servers have changed, if the database is up."""
        await self._try_refresh()
        return await self.find(name, version)

    def require_ready(self) -> None:
        """Raises while a model is loading. One that cannot be loaded does not hold the others back."""
        for model in self.deployments.values():
            if model.state == "loading":
                model.require_ready()

    async def current(self) -> list[Deployment]:
        await self._try_refresh()
        return [self.deployments[name] for name in sorted(self.deployments)]

    async def put(self, record: ServedRecord, *, checks_optional: bool = False) -> Deployment:
        """Starts the model's worker, then stores the model and switches requests to it.

        A model with state and a `check_rate` is refused, or with `checks_optional` loses that option.
        """
        worker = worker_for(self._pool, record)
        try:
            await worker.warm()
            options = dict(record.definition.options)
            if worker.stateful and options.get("check_rate"):
                if not checks_optional:
                    raise bad_request(
                        "The model changes its buffers in each call, so eager cannot check sampled calls.",
                        "Leave out `check_rate`.",
                    )
                del options["check_rate"]
            found = {"options": options, "interface": worker.interface, "memory_bytes": worker.memory_bytes}
            record = record.model_copy(update={"definition": record.definition.model_copy(update=found)})
            async with self._changing:
                record = await asyncio.to_thread(self._table.put, record)
                self._newest[record.name] = deployment = Deployment(self._pool, record, worker)
        except Exception:
            await worker.stop()
            raise
        await self._take_over(deployment)
        await self._pool.trim()
        return deployment

    async def load(self, name: str) -> None:
        deployment = await self._set_loaded(name, True)
        with deployment.in_use():
            await deployment.worker.warm()
        await self._pool.trim()

    async def unload(self, name: str) -> None:
        await (await self._set_loaded(name, False)).drain()

    async def delete(self, name: str) -> None:
        deployment = await self.find(name)
        await asyncio.to_thread(self._table.delete, name)
        await self.refresh()
        await deployment.drain()

    async def refresh(self) -> None:
        async with self._changing:
            outline = await asyncio.to_thread(self._table.outline)
            known = {name: (each.record.run_id, each.record.loaded) for name, each in self._newest.items()}
            if {name: (each.run_id, each.loaded) for name, each in outline.items()} != known:
                records = await asyncio.to_thread(self._table.all)
                for name in known.keys() - {record.name for record in records}:
                    del self._newest[name]
                    if removed := self.deployments.pop(name, None):
                        self._pool.spawn(removed.drain())
                for record in records:
                    if known.get(record.name) != (record.run_id, record.loaded):
                        self._follow(record)
            for name in outline.keys() & self._newest.keys():
                self._newest[name].run_stored = outline[name].run_stored
        self.database_up = True

    async def _try_refresh(self) -> None:
        """Goes on with what is known if the database is down or slow. The periodic refresh sees it return."""
        if not self.database_up:
            return
        try:
            await asyncio.wait_for(self.refresh(), DATABASE_WAIT_S)
        except TimeoutError:
            self.database_up = False
        except sa.exc.SQLAlchemyError as fault:
            if not is_database_away(fault):
                raise
            self.database_up = False

    def _follow(self, record: ServedRecord) -> None:
        deployment = self._newest.get(record.name)
        if deployment is None or deployment.record.run_id != record.run_id:
            self._newest[record.name] = deployment = Deployment(self._pool, record)
        deployment.record = record
        before = self.deployments.setdefault(record.name, deployment)
        if not record.loaded:
            self.deployments[record.name] = deployment
            for each in {before, deployment}:
                self._pool.spawn(each.drain())
        elif before is not deployment and before.worker.running:
            self._pool.wanted.add(deployment.worker)
            self._pool.spawn(self._take_over(deployment))
        else:
            self.deployments[record.name] = deployment
            if before is not deployment:
                self._pool.spawn(before.drain())
            if self._has_room_for(record):
                self._pool.wanted.add(deployment.worker)
                self._pool.spawn(deployment.worker.try_warming())

    async def _take_over(self, deployment: Deployment) -> None:
        await deployment.worker.try_warming()
        name = deployment.record.name
        leaving: Deployment | None = deployment  # if it has itself been replaced or deleted meanwhile
        if self._newest.get(name) is deployment:
            before, self.deployments[name] = self.deployments.get(name), deployment
            leaving = None if before is deployment else before
        if leaving:
            await leaving.drain()

    async def _set_loaded(self, name: str, loaded: bool) -> Deployment:
        await self.find(name)
        await asyncio.to_thread(self._table.set_loaded, name, loaded)
        await self.refresh()
        return await self.find(name)

    def _match(self, name: str, version: str | None) -> Deployment | None:
        for each in (self.deployments.get(name), self._newest.get(name)):
            if each and version in (None, str(each.record.version)):
                return each
        return None

    def _has_room_for(self, record: ServedRecord) -> bool:
        warm = (each.record for each in self.deployments.values() if each.worker.wanted)
        return sum(each.definition.memory_bytes for each in (*warm, record)) <= self._pool.bound_bytes

    async def _maintain_forever(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            self._pool.maintain()
            try:
                await self.refresh()
            except (sa.exc.SQLAlchemyError, TorchKilnError) as fault:
                self.database_up = False
                _log.warning("the served models cannot be read just now", cause=type(fault).__name__)

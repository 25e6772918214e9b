"""Several servers' stores on one database: claims, leases, files and migrations."""

import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from tests.service.ftp import PASSWORD, Ftp
from tests.service.postgres import new_database
from tests.service.server import eventually
from tests.service.stores import queued_ids
from torchkiln._errors import TorchKilnError
from torchkiln.service.core.errors import explain
from torchkiln.service.core.settings import Settings
from torchkiln.service.store import migrations, tables
from torchkiln.service.store.database import open_database
from torchkiln.service.store.files import FileStore
from torchkiln.service.store.membership import ServerIdentity
from torchkiln.service.store.opening import open_store
from torchkiln.service.store.records import Job
from torchkiln.service.store.remote import open_files
from torchkiln.service.store.store import JobStore


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/db"
    return new_database(request.getfixturevalue("postgres"))


@pytest.fixture
def join(database, tmp_path):
    """Gives a store with connections of its own, whose lease only the test renews."""
    with ExitStack() as cleanup:

        def joined(**server):
            engine = open_database(database)
            cleanup.callback(engine.dispose)
            store = JobStore(
                engine, FileStore(tmp_path / "files"), lambda total: None, ServerIdentity(**server)
            )
            store.membership.renew()
            return store

        yield joined


@pytest.fixture(scope="module")
def ftp(tmp_path_factory):
    with Ftp(tmp_path_factory.mktemp("ftp")) as running:
        yield running


@pytest.fixture(params=["file", "ftp"])
def files_url(request, tmp_path):
    """With the folder that is behind it."""
    if request.param == "file":
        return f"file://{tmp_path}/shared files", tmp_path / "shared files"
    ftp = request.getfixturevalue("ftp")
    name = request.node.name.replace("[", "-").replace("]", "")
    return f"{ftp.url}/{name}", ftp.folder / "store" / name


def add(store, uses=None):
    job = Job(kind="run", name="net")
    store.add(job, uses or {})
    return job


def contents(folder):
    return sorted(path.read_bytes() for path in folder.glob("??/*"))


def let_lapse(store):
    with store.writing() as connection:
        own = tables.servers.c.id == store.membership.server.id
        connection.execute(tables.servers.update().where(own).values(lease_ends=0))


def test_each_job_is_claimed_once(join):
    stores = [join() for _ in range(4)]
    jobs = [add(stores[0]).id for _ in range(15)]
    with ThreadPoolExecutor(4) as pool:
        claims = pool.map(lambda store: [job for job in jobs if store.queue.claim(job)], stores)
    assert sorted(job for claimed in claims for job in claimed) == sorted(jobs)


def test_a_server_that_lost_its_lease_can_write_nothing(join, stage, tmp_path):
    stalled, other = join(), join()
    first = stalled.queue.claim(add(stalled).id)
    assert other.membership.renew() == [] and other.queue.requeue_orphans() == 0
    let_lapse(stalled)
    assert other.membership.renew() == [stalled.membership.server.id] and other.queue.requeue_orphans() == 1

    def late():
        stalled.queue.release(first.id, first.attempts)
        return stalled.finish(first.id, "done", attempt=first.attempts, made={"result": stage(b"late")})

    assert not late()
    second = stalled.queue.claim(first.id)  # not even when it has the job again
    assert not late()
    assert not other.finish(first.id, "done", attempt=second.attempts)
    assert stalled.finish(first.id, "done", attempt=second.attempts, made={"result": stage(b"right")})
    assert contents(tmp_path / "files") == [b"right"]


def test_a_restart_on_the_same_folder_takes_back_its_jobs_at_once_and_no_others(join):
    killed, bystander = join(folder_id="a" * 16), join()
    mine, theirs = (store.queue.claim(add(store).id) for store in (killed, bystander))
    restarted = join(folder_id="a" * 16)
    restarted.queue.requeue_orphans()
    assert [restarted.get(job.id).status for job in (mine, theirs)] == ["queued", "running"]


class Slow:
    """Stops one method of a file store at a gate."""

    def __init__(self, files, name):
        self.reached, self.gate, self._method = threading.Event(), threading.Event(), getattr(files, name)
        setattr(files, name, self)

    def __call__(self, argument):
        self._method(argument)
        self.reached.set()
        assert self.gate.wait(60)


@pytest.mark.parametrize("alive", [True, False])
def test_a_file_on_its_way_in_is_swept_only_if_its_server_is_dead(join, stage, tmp_path, alive):
    writer, sweeper = join(), join()
    put = Slow(writer.files, "put")
    with ThreadPoolExecutor() as pool:
        adding = pool.submit(add, writer, {"model": stage(b"model")})
        assert put.reached.wait(60)
        if not alive:
            let_lapse(writer)
        sweeper.membership.renew()
        sweeper.ledger.sweep()
        put.gate.set()
    assert getattr(adding.exception(), "code", None) == (None if alive else "store_busy")
    assert (contents(tmp_path / "files"), sweeper.stored_bytes) == (([b"model"], 5) if alive else ([], 0))


def test_a_file_on_its_way_out_can_be_posted_again(join, stage, tmp_path):
    remover, writer = join(), join()
    file = stage(b"model")
    job = add(remover, {"model": file})
    remove = Slow(remover.files, "remove")
    with ThreadPoolExecutor() as pool:
        pool.submit(remover.delete, job.id)
        assert remove.reached.wait(60)
        with pytest.raises(TorchKilnError, match="deleted"):
            add(writer, {"model": file.sha256})
        adding = pool.submit(add, writer, {"model": stage(b"model")})
        with pytest.raises(TimeoutError):
            adding.result(0.2)
        remove.gate.set()
    assert writer.files_of(adding.result().id) == {"model": file.sha256}
    assert (contents(tmp_path / "files"), writer.stored_bytes) == ([b"model"], 5)


def opened(tmp_path, name, database, url=None):
    return open_store(Settings(data=tmp_path / name, database_url=database, files_url=url))


def test_servers_that_add_and_delete_at_once_never_lose_a_shared_file(database, files_url, stage, tmp_path):
    url, folder = files_url

    def churn(store, file):
        job = add(store, {"model": file})
        assert contents(folder) == [b"shared"] == [store.files.path(file.sha256).read_bytes()]
        store.delete(job.id)

    with opened(tmp_path, "a", database, url) as a, opened(tmp_path, "b", database, url) as b:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(churn, [a, b] * 8, [stage(b"shared") for _ in range(16)]))
        assert a.stored_bytes == 0
    assert [path for path in folder.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize("shared", [(False, False), (True, False), (False, True), (True, True)])
def test_servers_on_one_database_must_have_the_same_files(tmp_path, shared):
    database = f"sqlite:///{tmp_path}/db"
    first, second = (f"file://{tmp_path}/{n}" if own else None for n, own in enumerate(shared))
    with opened(tmp_path, "a", database, first), pytest.raises(TorchKilnError, match="files elsewhere"):
        opened(tmp_path, "b", database, second).__enter__()


def test_setting_a_url_takes_the_stored_files_along(files_url, stage, tmp_path):
    url, folder = files_url
    file = stage(b"from before")
    with opened(tmp_path, "data", None) as store:
        add(store, {"model": file})
    with opened(tmp_path, "data", None, url) as store:
        assert contents(folder) == [b"from before"] == [store.files.path(file.sha256).read_bytes()]


def test_a_file_store_that_is_away_says_so_and_is_tidied_once_back(stage, tmp_path):
    (tmp_path / "ftp").mkdir()
    ftp, kept = Ftp(tmp_path / "ftp"), stage(b"kept")
    with ExitStack() as stack:
        with ftp:
            store = stack.enter_context(opened(tmp_path, "data", None, ftp.url))
            add(store, {"model": kept})
            doomed = add(store, {"model": stage(b"doomed")})
            cold = open_files(ftp.url, "0" * 32, tmp_path / "mirror", 2**20)
        for attempt in (
            lambda: add(store, {"model": stage(b"new")}),
            lambda: cold.path(kept.sha256),
            lambda: opened(tmp_path, "other", None, ftp.url).__enter__(),
        ):
            with pytest.raises(TorchKilnError, match="refused") as caught:
                attempt()
            assert (caught.value.code, caught.value.status) == ("files_unavailable", 503)
            assert PASSWORD not in str(caught.value)
        store.delete(doomed.id)
        with ftp:
            store.ledger.sweep()
            assert (contents(tmp_path / "ftp/store"), store.stored_bytes) == ([b"kept"], 4)
            assert not cold.path("0" * 64).exists()
            next((tmp_path / "ftp/store").glob("??/*")).write_bytes(b"rot")
            with pytest.raises(TorchKilnError, match="does not have that hash"):
                cold.path(kept.sha256)


def test_the_mirror_drops_what_was_used_longest_ago(ftp, stage, tmp_path, monkeypatch):
    monkeypatch.setattr("torchkiln.service.store.remote._IN_USE_S", 0)
    files = open_files(f"{ftp.url}/mirrored", "0" * 32, tmp_path / "mirror", 10)
    first, second, third = (stage(content) for content in (b"first", b"other", b"third"))
    files.put(first)
    files.put(second)
    files.path(first.sha256)
    files.put(third)
    assert {path.name for path in (tmp_path / "mirror").iterdir()} == {first.sha256, third.sha256}
    assert files.path(second.sha256).read_bytes() == b"other"


@pytest.mark.parametrize("url", ["nosuch://me:hunter2@host/x", "file:///dev/null/x"])
def test_a_url_that_cannot_work_is_refused_at_the_start(tmp_path, url):
    with pytest.raises(TorchKilnError, match="file store cannot be used") as caught:
        opened(tmp_path, "data", None, url).__enter__()
    assert "hunter2" not in str(caught.value)


def test_a_database_that_is_away_is_a_503(tmp_path):
    with pytest.raises(sa.exc.DBAPIError) as caught:
        sa.create_engine(f"postgresql+psycopg://me@/db?host={tmp_path}").connect()
    assert explain(caught.value, "request").code == "database_unavailable"


def fill_at_v1(database, data, file):
    """As the first release left it when it was killed."""
    engine = sa.create_engine(database.replace("postgresql:", "postgresql+psycopg:"))
    config = Config()
    config.set_main_option("script_location", str(Path(migrations.__file__).parent))
    jobs = [
        Job(kind="run", name=status, status=status, attempts=1) for status in ("done", "running", "queued")
    ]
    problem = {"error": "e", "code": "c", "stage": "s", "hint": "h"}
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "1")
        failed = Job(kind="run", name="failed", status="failed").model_dump() | {"problem": problem}
        columns = [column["name"] for column in sa.inspect(connection).get_columns("jobs")]
        rows = [*(job.model_dump() for job in jobs), failed]
        known = [{name: row[name] for name in columns if name in row} for row in rows]
        connection.execute(tables.jobs.insert(), known)
        connection.execute(tables.files.insert().values(sha256=file.sha256, size=file.size))
        links = [{"job_id": job.id, "role": "model", "sha256": file.sha256} for job in jobs]
        connection.execute(tables.job_files.insert(), links)
    engine.dispose()
    (data / "files" / file.sha256[:2]).mkdir(parents=True)
    shutil.copy(file.path, data / "files" / file.sha256[:2] / file.sha256)
    (data / "torchkiln.lock").touch()
    return [*(job.id for job in jobs), failed["id"]]


MIGRATE = """
import sys
from torchkiln.service.store.database import open_database
print(flush=True)
sys.stdin.read()
open_database(sys.argv[1])
"""


def test_servers_that_start_together_upgrade_a_first_releases_store_whole(database, stage, tmp_path):
    file = stage(b"model")
    done, running, queued, failed = fill_at_v1(database, tmp_path / "data", file)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        command = [sys.executable, "-c", MIGRATE, database]
        starters = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(3)]
        for starter in starters:
            starter.stdout.readline()
        for starter in starters:
            starter.stdin.close()
        assert [starter.wait() for starter in starters] == [0, 0, 0]

    with opened(tmp_path, "data", database) as store:
        eventually(lambda: not store.ledger.needs_sweep)
        assert queued_ids(store) == [running, queued]
        assert store.queue.claim(running).attempts == 2
        assert (store.get(done).status, store.get(failed).problem.error) == ("done", "e")
        assert store.files.path(store.files_of(done)["model"]).read_bytes() == b"model"
        assert store.stored_bytes == 5

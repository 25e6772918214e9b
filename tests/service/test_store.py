"""Each test runs on SQLite and on PostgreSQL."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from tests.service.stores import queued_ids
from torchkiln._errors import TorchKilnError
from torchkiln.service.core.schemas import Progress, RunFilter
from torchkiln.service.store import tables
from torchkiln.service.store.database import open_database
from torchkiln.service.store.files import FileStore
from torchkiln.service.store.listing import list_jobs
from torchkiln.service.store.records import Failure, Job, JobRequest, Summary
from torchkiln.service.store.store import JobStore


@pytest.fixture(params=["sqlite", "postgresql"])
def engine(request, tmp_path):
    url = f"sqlite:///{tmp_path}/db" if request.param == "sqlite" else request.getfixturevalue("postgres")
    engine = open_database(url)
    yield engine
    with engine.begin() as connection:
        for table in (tables.jobs, tables.file_holds, tables.files, tables.servers):
            connection.execute(table.delete())
        connection.execute(tables.totals.update().values(stored_bytes=0))
    engine.dispose()


@pytest.fixture
def reopen(engine, tmp_path):
    return lambda check_total=lambda total: None: JobStore(engine, FileStore(tmp_path / "files"), check_total)


@pytest.fixture
def store(reopen):
    return reopen()


def on_disk(tmp_path):
    return sorted(path.read_bytes() for path in (tmp_path / "files").rglob("*") if path.is_file())


def add(store, uses=None, **fields):
    job = Job(**{"kind": "run", "name": "net"} | fields)
    store.add(job, uses or {})
    return job


def test_migrations_build_the_tables_as_declared(engine):
    with engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), tables.metadata) == []


def test_a_job_reads_back_as_written(store):
    request = JobRequest(options={"name": "a\0b", "seed": 2**62}, model_filename="模型'; --.pt2")
    job = add(store, name="Robert'); DROP TABLE jobs; -- 💥", request=request)
    assert store.get(job.id) == job
    assert store.get("0" * 32) is None


def test_only_the_first_ending_counts(store, stage, tmp_path):
    job = add(store)
    assert store.queue.claim(job.id) and not store.queue.claim(job.id)
    assert store.finish(job.id, "cancelled", progress=[Progress(stage="load", elapsed_s=0.5)])
    assert not store.finish(job.id, "done", summary=Summary(verdict="pass"), made={"result": stage(b"late")})
    store.queue.release(job.id, 1)
    ended = store.get(job.id)
    assert (ended.status, ended.verdict, ended.attempts, ended.progress[0].stage) == (
        "cancelled",
        None,
        1,
        "load",
    )
    assert on_disk(tmp_path) == []


def test_a_failure_keeps_its_reason(store):
    job, problem = add(store), Failure(error="nul \0 inside", code="c", stage="s", hint="h", status=413)
    store.finish(job.id, "failed", problem=problem)
    assert store.get(job.id).problem == problem
    assert queued_ids(store) == []


def test_deleting_frees_only_what_no_other_job_uses(store, stage, tmp_path):
    first = add(store, {"model": stage(b"shared"), "inputs": stage(b"own")})
    second = add(store, {"model": stage(b"shared")})
    child = add(store, {"model": store.files_of(first.id)["model"]}, kind="diagnosis", parent_id=first.id)
    store.finish(child.id, "done", made={"result": stage(b"child's")})
    assert store.stored_bytes == 16
    store.delete(first.id)
    assert (on_disk(tmp_path), store.stored_bytes, store.get(child.id)) == ([b"shared"], 6, None)
    store.delete(second.id)
    assert (on_disk(tmp_path), store.stored_bytes) == ([], 0)


def test_a_deleted_file_or_parent_cannot_be_used(store):
    for uses, fields in (({"model": "0" * 64}, {}), ({}, {"parent_id": "0" * 32})):
        with pytest.raises(TorchKilnError, match="deleted"):
            add(store, uses, **fields)
    assert queued_ids(store) == []


def test_a_refused_write_leaves_nothing(reopen, stage, tmp_path):
    def check_total(total):
        if total > 5:
            raise TorchKilnError("full")

    store = reopen(check_total)
    add(store, {"model": stage(b"12345")})
    add(store, {"model": stage(b"12345")})  # the same file takes no more room
    with pytest.raises(TorchKilnError, match="full"):
        add(store, {"model": stage(b"6")})
    assert (on_disk(tmp_path), len(queued_ids(store))) == ([b"12345"], 2)


def test_a_sweep_frees_what_a_crash_left_but_no_unknown_file(store, stage, engine, tmp_path):
    add(store, {"model": stage(b"used")})
    orphan, foreign = stage(b"orphan"), stage(b"of another database")
    with engine.begin() as connection:
        connection.execute(tables.files.insert().values(sha256=orphan.sha256, size=orphan.size))
    store.files.put(orphan)
    store.files.put(foreign)
    store.ledger.recount()
    store.ledger.sweep()
    assert store.stored_bytes == 4
    assert on_disk(tmp_path) == [b"of another database", b"used"]


def test_adding_and_deleting_at_once_never_loses_a_shared_file(store, stage):
    def churn(file):
        job = add(store, {"model": file})
        assert store.files.path(file.sha256).read_bytes() == b"shared"
        store.delete(job.id)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(churn, [stage(b"shared") for _ in range(40)]))
    assert store.stored_bytes == 0


def listed(engine, limit=7, **wanted):
    found, cursor = [], ""
    while cursor is not None:
        page, cursor = list_jobs(engine, "run", RunFilter(**wanted), limit, cursor)
        assert page or not found
        found += page
    return found


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_pages_hold_each_job_once_in_order_despite_ties_and_gaps(engine, order):
    rng, start = random.Random(0), datetime(2026, 1, 1, tzinfo=UTC)
    jobs = [
        Job(
            kind="run",
            name=rng.choice(["a", "B", "c"]),
            created_at=start + timedelta(microseconds=rng.randrange(5)),
            speedup=rng.choice([None, 0.1, 1 / 3, 2.0]),
            max_abs_error=rng.choice([None, 0.0, 1e-300]),
        )
        for _ in range(42)
    ]
    with engine.begin() as connection:
        connection.execute(tables.jobs.insert(), [job.model_dump() for job in jobs])
    by_age = jobs[::-1] if order == "desc" else jobs
    for sort, key in {
        "created": lambda job: job.created_at,
        "name": lambda job: job.name.lower(),
        "speedup": lambda job: job.speedup,
        "max_abs_error": lambda job: job.max_abs_error,
    }.items():
        expected = sorted((job for job in by_age if key(job) is not None), key=key, reverse=order == "desc")
        expected += [job for job in by_age if key(job) is None]
        assert [job.id for job in listed(engine, sort=sort, order=order)] == [job.id for job in expected]


def test_filters_take_text_literally(store, engine):
    for name in ("Straße 100%", "a_b", "axb", "back\\slash/"):
        add(store, name=name, verdict="fail" if name == "axb" else "pass")
    add(store, name="a_b", kind="diagnosis")
    for wanted, names in (
        ({"q": "STRASSE"}, ["Straße 100%"]),
        ({"q": "%"}, ["Straße 100%"]),
        ({"q": "a_b"}, ["a_b"]),
        ({"q": "\\slash/"}, ["back\\slash/"]),
        ({"q": "b", "verdict": "fail"}, ["axb"]),
        ({"name": "a"}, []),
        ({"status": "done"}, []),
    ):
        assert [job.name for job in listed(engine, **wanted)] == names


@pytest.mark.parametrize("cursor", ["x", "é", "W10", "WzEsMV0x", "WyJhIiwxXQ"])
def test_a_foreign_cursor_is_refused(engine, cursor):
    with pytest.raises(TorchKilnError, match="cursor"):
        list_jobs(engine, "run", RunFilter(), 5, cursor)


def test_a_later_releases_database_is_refused_untouched(tmp_path):
    url = f"sqlite:///{tmp_path}/db"
    with open_database(url).begin() as connection:
        connection.execute(sa.text("UPDATE alembic_version SET version_num = 'future'"))
    with pytest.raises(TorchKilnError, match="later release"):
        open_database(url)


@pytest.mark.parametrize(
    "url", ["hunter2", "nosuch://me:hunter2@/db", "postgresql://me:hunter2@/db?host=/none"]
)
def test_a_bad_url_is_refused_without_its_password(url):
    with pytest.raises(TorchKilnError) as caught:
        open_database(url)
    assert "hunter2" not in str(caught.value)

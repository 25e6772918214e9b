"""Opens SQLite or PostgreSQL, migrates its schema, and serialises writers."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.errors import is_read_only

_SQLITE_CONNECTIONS = 15
_SQLITE_TIMEOUT_S = 30
_POSTGRES_WRITERS_LOCK = int.from_bytes(b"kiln")
# Without these, a database that has dropped off the network holds its callers for a quarter of an hour.
_POSTGRES_TIMEOUTS = {"connect_timeout": 10, "tcp_user_timeout": 10_000, "keepalives_idle": 5}


class DatabaseWriter:
    def __init__(self, engine: sa.Engine) -> None:
        self.engine = engine
        self._lock = threading.Lock()  # or this server's own threads would wait by SQLite's slow polling

    @contextmanager
    def writing(self) -> Iterator[sa.Connection]:
        with self._lock, _exclusive(self.engine) as connection:
            if self.engine.name == "postgresql":  # a server that freezes here must not stop the others
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '10s'")
            yield connection


@contextmanager
def _exclusive(engine: sa.Engine) -> Iterator[sa.Connection]:
    with engine.connect().execution_options(begin="BEGIN IMMEDIATE") as connection, connection.begin():
        if engine.name == "postgresql":
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_POSTGRES_WRITERS_LOCK)))
        yield connection


def clock(connection: sa.Connection) -> sa.ColumnElement[float]:
    """Unix time as the database has it, so that the servers' clocks need not agree."""
    if connection.engine.name == "sqlite":
        return (sa.func.julianday("now", type_=sa.Double) - 2440587.5) * 86400
    return sa.cast(sa.extract("epoch", sa.func.clock_timestamp()), sa.Double)


def open_database(url: str, *, migrate: bool = True) -> sa.Engine:
    try:
        engine = _engine(sa.make_url(url))
        if not migrate:
            engine.connect().close()
            return engine
        _migrate(engine)
        if engine.dialect.name == "sqlite":
            _fill_pool(engine)
    except ImportError as error:
        raise _unusable(f"its driver is missing ({error})", 'Run pip install ".[postgres]".') from None
    except CommandError as error:
        raise _unusable(f"a later release wrote it ({error})", "Upgrade TorchKiln.") from None
    except sa.exc.DBAPIError as error:
        raise _unusable(str(error.orig).strip(), "Check TORCHKILN_DATABASE_URL and --data.") from None
    except (sa.exc.ArgumentError, ValueError):
        # The cause would quote the URL, password and all.
        hint = "Write it as postgresql://USER:PASSWORD@HOST/NAME or sqlite:///PATH."
        raise _unusable("TORCHKILN_DATABASE_URL is not a database's URL", hint) from None
    return engine


def _fill_pool(engine: sa.Engine) -> None:
    """Opens every connection now, so that the number of descriptors is constant under load."""
    with ExitStack() as held:
        for _ in range(_SQLITE_CONNECTIONS):
            held.enter_context(engine.connect())


def _engine(url: sa.URL) -> sa.Engine:
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite":
        timeouts = {name: value for name, value in _POSTGRES_TIMEOUTS.items() if name not in url.query}
        libpq = url.get_driver_name().startswith("psycopg")
        engine = sa.create_engine(
            url, connect_args=timeouts if libpq else {}, pool_pre_ping=True, hide_parameters=True
        )
        sa.event.listen(engine, "handle_error", _reconnect_if_read_only)
        return engine
    engine = sa.create_engine(
        url,
        connect_args={"timeout": _SQLITE_TIMEOUT_S},
        hide_parameters=True,
        pool_size=_SQLITE_CONNECTIONS,
        max_overflow=0,
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None
        _use_wal(connection)
        for pragma in ("synchronous=FULL", "foreign_keys=ON", "wal_autocheckpoint=200"):
            connection.execute(f"PRAGMA {pragma}")

    # The driver would leave CREATE TABLE outside the transaction, and a kill would halve a migration.
    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql(connection.get_execution_options().get("begin", "BEGIN"))

    return engine


def _reconnect_if_read_only(context: sa.engine.ExceptionContext) -> None:
    """After a failover, pooled connections lead to a standby, while new ones would find the new primary."""
    if is_read_only(context.original_exception):
        context.is_disconnect = True


def _use_wal(connection: sqlite3.Connection) -> None:
    """Switches to WAL, with retries: if two servers try at once, SQLite fails one without waiting."""
    deadline = time.monotonic() + _SQLITE_TIMEOUT_S
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.05)


def _migrate(engine: sa.Engine) -> None:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    with _exclusive(engine) as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "head")


def _unusable(reason: str, hint: str) -> TorchKilnError:
    return TorchKilnError(
        f"The database cannot be opened: {reason}.",
        code=Code.DATABASE,
        hint=hint,
    )

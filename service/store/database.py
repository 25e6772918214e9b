"""Opens SQLite or PostgreSQL, and brings its schema up to date."""

import errno
import sqlite3
from contextlib import ExitStack
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from torchkiln._errors import TorchKilnError

_SQLITE_CONNECTIONS = 15
_POSTGRES_DISK_FULL = "53100"


def open_database(url: str) -> sa.Engine:
    try:
        engine = _engine(sa.make_url(url))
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
    """Opened at the start, so that the server's descriptors stay the same under any load."""
    with ExitStack() as held:
        for _ in range(_SQLITE_CONNECTIONS):
            held.enter_context(engine.connect())


def is_disk_full(error: BaseException) -> bool:
    cause = error.orig if isinstance(error, sa.exc.DBAPIError) else error
    return (
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        or getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        or getattr(cause, "sqlstate", None) == _POSTGRES_DISK_FULL
    )


def disk_full(stage: str) -> TorchKilnError:
    return TorchKilnError(
        "The server's disk is full, so this could not be stored.",
        code="disk_full",
        stage=stage,
        hint="Delete runs that are no longer needed, or give the data folder more space.",
        status=413,
    )


def _engine(url: sa.URL) -> sa.Engine:
    if url.drivername in ("postgres", "postgresql"):
        url = url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() != "sqlite":
        return sa.create_engine(url, pool_pre_ping=True, hide_parameters=True)
    engine = sa.create_engine(
        url, connect_args={"timeout": 30}, hide_parameters=True, pool_size=_SQLITE_CONNECTIONS, max_overflow=0
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        connection.isolation_level = None
        for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON", "wal_autocheckpoint=200"):
            connection.execute(f"PRAGMA {pragma}")

    # The driver would leave CREATE TABLE outside the transaction, and a kill would halve a migration.
    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        connection.exec_driver_sql("BEGIN")

    return engine


def _migrate(engine: sa.Engine) -> None:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "head")


def _unusable(reason: str, hint: str) -> TorchKilnError:
    return TorchKilnError(
        f"The database cannot be opened: {reason}.", code="database", stage="start", hint=hint, status=500
    )

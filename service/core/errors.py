"""The service's common errors, and the conversion of any exception to `TorchKilnError`."""

import errno
import sqlite3

import sqlalchemy as sa
import structlog

from torchkiln._errors import Code, TorchKilnError

_POSTGRES_DISK_FULL = "53100"
_POSTGRES_READ_ONLY = "25006"


def explain(fault: Exception, stage: str) -> TorchKilnError:
    """Converts an exception for the client. An unexpected one is logged and reported as internal."""
    if isinstance(fault, TorchKilnError):
        return fault
    if is_disk_full(fault):
        return disk_full(stage)
    if is_database_away(fault):
        structlog.get_logger().warning("the database is away", cause=str(fault))
        read_only = is_read_only(getattr(fault, "orig", None))
        return TorchKilnError(
            f"The database {'is read-only, so this cannot be stored' if read_only else 'cannot be reached'}.",
            code=Code.DATABASE_UNAVAILABLE,
            stage=stage,
            hint="Try again once it is back. Nothing that was acknowledged is lost.",
        )
    structlog.get_logger().error("internal error", exc_info=fault)
    return TorchKilnError(
        f"The service failed with {type(fault).__name__}, through no fault of the request.",
        code=Code.INTERNAL_ERROR,
        stage=stage,
        hint="The server's log has the cause, under the id in the X-Request-ID header.",
    )


def bad_request(message: str, hint: str) -> TorchKilnError:
    return TorchKilnError(message, code=Code.INVALID_REQUEST, hint=hint)


def not_found(message: str, hint: str) -> TorchKilnError:
    return TorchKilnError(message, code=Code.NOT_FOUND, hint=hint)


def is_disk_full(error: BaseException) -> bool:
    cause = error.orig if isinstance(error, sa.exc.DBAPIError) else error
    return (
        getattr(cause, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        or getattr(cause, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
        or getattr(cause, "sqlstate", None) == _POSTGRES_DISK_FULL
    )


def is_database_away(error: BaseException) -> bool:
    """Whether the database cannot do its work for now: it is unreachable, overloaded or read-only."""
    if not isinstance(error, sa.exc.DBAPIError):
        return isinstance(error, sa.exc.TimeoutError)  # every pooled connection is stuck
    if isinstance(error.orig, sqlite3.Error):
        return is_read_only(error.orig) or _sqlite_code(error.orig) == sqlite3.SQLITE_BUSY
    # A failed connection has no SQLSTATE, or one of the classes 08 and 57.
    state = getattr(error.orig, "sqlstate", None) or "08"
    broken = isinstance(error, sa.exc.OperationalError) and state.startswith(("08", "57"))
    return broken or error.connection_invalidated or is_read_only(error.orig)


def is_read_only(cause: BaseException | None) -> bool:
    """Whether a driver's error says that the database takes no writes, as a standby does not."""
    state = getattr(cause, "sqlstate", None)
    return state == _POSTGRES_READ_ONLY or _sqlite_code(cause) == sqlite3.SQLITE_READONLY


def _sqlite_code(cause: BaseException | None) -> int:
    """The primary result code, without the extended code's upper bits."""
    return int(getattr(cause, "sqlite_errorcode", 0)) & 0xFF


def disk_full(stage: str) -> TorchKilnError:
    return TorchKilnError(
        "The server's disk is full, so this could not be stored.",
        code=Code.DISK_FULL,
        stage=stage,
        hint="Delete runs that are no longer needed, or give the data folder more space.",
    )


def stopping(message: str = "The server is stopping.", stage: str | None = None) -> TorchKilnError:
    return TorchKilnError(message, code=Code.STOPPING, stage=stage, hint="Ask again once it is back.")

"""The service's common errors, and the conversion of any exception to `TorchKilnError`."""

import errno
import sqlite3

import sqlalchemy as sa
import structlog

from torchkiln._errors import Code, TorchKilnError

_POSTGRES_DISK_FULL = "53100"


def explain(fault: Exception, stage: str) -> TorchKilnError:
    """Converts an exception for the client. An unexpected one is logged and reported as internal."""
    if isinstance(fault, TorchKilnError):
        return fault
    if is_disk_full(fault):
        return disk_full(stage)
    if is_database_away(fault):
        structlog.get_logger().warning("the database is away", cause=str(fault))
        return TorchKilnError(
            "The database cannot be reached.",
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
    """Whether the connection failed or broke: no SQLSTATE, or one of the classes 08 and 57."""
    if not isinstance(error, sa.exc.DBAPIError):
        return False
    state = getattr(error.orig, "sqlstate", "SQLite") or "08"
    return error.connection_invalidated or (
        isinstance(error, sa.exc.OperationalError) and state.startswith(("08", "57"))
    )


def disk_full(stage: str) -> TorchKilnError:
    return TorchKilnError(
        "The server's disk is full, so this could not be stored.",
        code=Code.DISK_FULL,
        stage=stage,
        hint="Delete runs that are no longer needed, or give the data folder more space.",
    )


def stopping(message: str = "The server is stopping.", stage: str | None = None) -> TorchKilnError:
    return TorchKilnError(message, code=Code.STOPPING, stage=stage, hint="Ask again once it is back.")

"""The server's common errors, and the turning of any exception into the one error type."""

import structlog

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.store.database import disk_full, is_database_away, is_disk_full


def explain(fault: Exception, stage: str) -> TorchKilnError:
    """What we did not foresee is logged in full, and the client told only that it is ours."""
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

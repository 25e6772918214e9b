"""JSON logging to standard error, for our code and the libraries."""

import json
import logging
import sys
from collections.abc import Iterable

import structlog


class _Redacting(structlog.stdlib.ProcessorFormatter):
    secrets: tuple[str, ...] = ()

    def format(self, record: logging.LogRecord) -> str:
        line = super().format(record)
        for secret in self.secrets:
            line = line.replace(secret, "[redacted]")
        return line


def configure_logs(secrets: Iterable[str]) -> None:
    """Sets up logging. `secrets` are redacted, in case a client puts one in a path."""
    shared: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="time"),
        structlog.processors.format_exc_info,
    ]
    structlog.configure(
        processors=[*shared, structlog.stdlib.ProcessorFormatter.wrap_for_formatter],
        logger_factory=structlog.stdlib.LoggerFactory(),
    )
    formatter = _Redacting(processor=structlog.processors.JSONRenderer(), foreign_pre_chain=shared)
    formatter.secrets = tuple(json.dumps(secret)[1:-1] for secret in secrets)
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("torchkiln").setLevel(logging.INFO)
    logging.captureWarnings(True)

"""Streams lists of runs as CSV or JSON."""

import csv
import io
from collections.abc import Iterable, Iterator

from torchkiln.service.core.schemas import RunRow

_LAST = ("model_id", "model_format", "precision", "relative_error")
_COLUMNS = (*(name for name in RunRow.model_fields if name not in ("model", "setup", *_LAST)), *_LAST)


def as_csv(batches: Iterable[list[RunRow]]) -> Iterator[str]:
    yield "\ufeff" + _lines([_COLUMNS])  # without the mark, Excel reads UTF-8 as Latin-1
    for rows in batches:
        yield _lines(map(_cells, rows))


def as_json(batches: Iterable[list[RunRow]]) -> Iterator[str]:
    yield '{"runs":['
    separator = ""
    for rows in filter(None, batches):
        yield separator + ",".join(row.model_dump_json() for row in rows)
        separator = ","
    yield "]}"


def _cells(row: RunRow) -> list[object]:
    values = row.model_dump(mode="json") | {"model_id": row.model.id, "model_format": row.model.format}
    return [_as_text(values.get(column)) for column in _COLUMNS]


def _as_text(value: object) -> object:
    """Escapes a cell that a spreadsheet would run as a formula."""
    if isinstance(value, str) and (
        value.startswith(("\t", "\r")) or value.lstrip().startswith(tuple("=+-@"))
    ):
        return f"'{value}"
    return value


def _lines(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()

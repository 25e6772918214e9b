"""Pages of jobs. A cursor holds the last row's sort key, so a late page costs what the first does."""

import base64
from datetime import UTC
from typing import Annotated, Any

import sqlalchemy as sa
from pydantic import AfterValidator, AwareDatetime, Field, FiniteFloat, TypeAdapter

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.schemas import RunFilter, SortKey
from torchkiln.service.store.records import Job
from torchkiln.service.store.tables import jobs

_Seq = Annotated[int, Field(ge=0, lt=2**63)]
_Time = Annotated[AwareDatetime, AfterValidator(lambda time: time.astimezone(UTC))]
_Name = Annotated[str, Field(pattern=r"^[^\x00]*$")]
_FIGURE: TypeAdapter[Any] = TypeAdapter(tuple[FiniteFloat | None, _Seq])

_SORTS: dict[SortKey, tuple[sa.Column[Any], TypeAdapter[Any]]] = {
    "created": (jobs.c.created_at, TypeAdapter(tuple[_Time, _Seq])),
    "name": (jobs.c.folded_name, TypeAdapter(tuple[_Name, _Seq])),
    "max_abs_error": (jobs.c.max_abs_error, _FIGURE),
    "speedup": (jobs.c.speedup, _FIGURE),
}


def list_jobs(
    engine: sa.Engine, kind: str, wanted: RunFilter, limit: int, cursor: str = ""
) -> tuple[list[Job], str | None]:
    """Up to `limit` jobs, without `progress`, and the next page's cursor."""
    column, codec = _SORTS[wanted.sort]
    last = _decode(cursor, codec) if cursor else None
    slim = (each for each in jobs.c if each.name != "progress")
    matching = sa.select(*slim).where(jobs.c.kind == kind, *_conditions(wanted))
    descending = wanted.order == "desc"

    # Rows with the figure, then rows without: as two queries, each is one walk along an index.
    queries = []
    if last is None or last[0] is not None:
        queries.append(_walk(matching.where(column.is_not(None)), (column, jobs.c.seq), last, descending))
    if column.nullable:
        start = last[1:] if last and last[0] is None else None
        queries.append(_walk(matching.where(column.is_(None)), (jobs.c.seq,), start, descending))

    rows: list[sa.RowMapping] = []
    with engine.connect() as connection:
        for query in queries:
            if len(rows) <= limit:
                rows += connection.execute(query.limit(limit + 1 - len(rows))).mappings()
    page = [Job.model_validate(dict(row)) for row in rows[:limit]]
    if len(rows) <= limit:
        return page, None
    position = codec.dump_json((rows[limit - 1][column.name], rows[limit - 1]["seq"]))
    return page, base64.urlsafe_b64encode(position).decode().rstrip("=")


def _conditions(wanted: RunFilter) -> list[sa.ColumnElement[bool]]:
    exact = wanted.model_dump(include={"name", "model_id", "status", "verdict"})
    conditions: list[sa.ColumnElement[bool]] = [jobs.c[key] == value for key, value in exact.items() if value]
    if wanted.name:
        conditions.append(jobs.c.folded_name == wanted.name.casefold())  # which the indexes hold
    if text := wanted.q.strip().casefold():
        conditions.append(jobs.c.folded_name.contains(text, autoescape=True))
    return conditions


def _walk(
    query: sa.Select[Any], key: tuple[sa.Column[Any], ...], after: tuple[Any, ...] | None, descending: bool
) -> sa.Select[Any]:
    if after is not None:
        bound = sa.tuple_(*(sa.literal(value, part.type) for part, value in zip(key, after, strict=True)))
        query = query.where(sa.tuple_(*key) < bound if descending else sa.tuple_(*key) > bound)
    return query.order_by(*(part.desc() if descending else part.asc() for part in key))


def _decode(cursor: str, codec: TypeAdapter[Any]) -> tuple[Any, ...]:
    try:
        return tuple(codec.validate_json(base64.urlsafe_b64decode(cursor + "==")))
    except (ValueError, OverflowError):
        raise TorchKilnError(
            "The cursor is not one that this list gave.",
            code=Code.INVALID_CURSOR,
            hint="Pass `next` from the page before unchanged, with the same `sort`.",
        ) from None

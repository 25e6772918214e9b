"""Puts rows for finished runs straight into a store, for lists that real runs would take hours to fill."""

import uuid
from datetime import UTC, datetime, timedelta

from torchkiln.service.store.database import open_database
from torchkiln.service.store.tables import jobs


def row(name, *, status="done", verdict="pass", error=1e-6, ms=1.0, eager_ms=2.0, spread=0.02, **facts):
    """`facts` may be `threads`, `overlapped`, `model_id` and `options`."""
    request = {"options": facts.pop("options", {}), "model_filename": "model.pt2"}
    facts = {"threads": 1, "overlapped": False, "model_id": "0" * 64, "request": request} | facts
    figures = {
        "verdict": verdict,
        "max_abs_error": error,
        "speedup": eager_ms / ms,
        "compiled_ms": ms,
        "compiled_p05_ms": ms * (1 - spread),
        "compiled_p95_ms": ms * (1 + spread),
        "eager_ms": eager_ms,
    }
    known = figures if status == "done" else dict.fromkeys(figures)
    return {"id": uuid.uuid4().hex, "kind": "run", "name": name, "status": status} | facts | known


def store(data, rows):
    """The rows become the runs of the folder `data`: oldest first, a minute apart, ending now."""
    data.mkdir(parents=True, exist_ok=True)
    start = datetime.now(UTC) - timedelta(minutes=len(rows))
    engine = open_database(f"sqlite:///{data / 'torchkiln.db'}")
    with engine.begin() as connection:
        dated = [each | {"created_at": start + timedelta(minutes=index)} for index, each in enumerate(rows)]
        connection.execute(jobs.insert(), dated)
    engine.dispose()

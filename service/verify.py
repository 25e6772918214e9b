"""The `torchkiln verify` command."""

import argparse
import tempfile
from contextlib import closing
from pathlib import Path

import sqlalchemy as sa

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.core.settings import Settings, load_settings
from torchkiln.service.store.database import open_database
from torchkiln.service.store.opening import files_for
from torchkiln.service.store.tables import served_models
from torchkiln.service.store.verification import Verification, verify_files


def main(argv: list[str]) -> int:
    """Exits 0 if every file is intact, 1 if one is not, and 2 if the store cannot be read."""
    parser = argparse.ArgumentParser(
        prog="torchkiln verify",
        description="Check every stored file against its hash, and name the runs and models that a bad one "
        "touches. It changes nothing, and the server may be running.",
        epilog="It reads TORCHKILN_DATA, TORCHKILN_DATABASE_URL and TORCHKILN_FILES_URL, as the server does.",
    )
    parser.add_argument("--data", metavar="DIR", help="the server's data folder (default ./torchkiln-data)")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    arguments = parser.parse_args(argv)
    found = _verify(load_settings(**({"data": arguments.data} if arguments.data else {})))
    print(found.model_dump_json() if arguments.json else _as_text(found))
    return 1 if found.bad else 0


def _verify(settings: Settings) -> Verification:
    if settings.database_url is None and not (settings.data / "torchkiln.db").exists():
        raise _no_store(f"in {settings.data}")
    engine = open_database(settings.database, migrate=False)
    try:
        if not sa.inspect(engine).has_table(served_models.name):
            raise _no_store("in that database")
        with tempfile.TemporaryDirectory() as mirror, closing(files_for(settings, "", Path(mirror))) as files:
            return verify_files(engine, files)
    finally:
        engine.dispose()


def _as_text(found: Verification) -> str:
    lines = []
    for file in found.bad:
        lines.append(f"{file.problem}: {file.sha256[:2]}/{file.sha256}")
        for user in file.users:
            name = "" if user.name == user.id else f" ({user.name!r})"
            lines.append(f"  {user.role} of the {user.kind} {user.id}{name}")
    lines.append(f"Checked {found.checked:,} files: {len(found.bad) or 'none'} damaged or missing.")
    if found.bad:
        lines.append("Posting a model or its inputs again repairs them. For a result, repeat the run.")
    return "\n".join(lines)


def _no_store(where: str) -> TorchKilnError:
    hint = "Give the server's --data, or its TORCHKILN_DATABASE_URL."
    return TorchKilnError(f"There is no store {where}.", code=Code.DATA_FOLDER, hint=hint)

"""Writes the folder of `torchkiln build --c`."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from torchkiln._artifact.loading import Artifact
from torchkiln._c_export.objects import linkable
from torchkiln._c_export.program_table import ProgramTable
from torchkiln._errors import Code, TorchKilnError
from torchkiln._system.files import replacing, writing
from torchkiln.backend.runtime.manifest import Shape

_FILES = Path(__file__).with_name("files")


def check_folder(folder: Path) -> None:
    """Refuse to write over a Makefile or sources of the user's own."""
    ours = [*_FILES.iterdir(), *map(Path, ("model.c", "code"))]
    clashes = sorted(path.name for path in ours if (folder / path.name).exists())
    if clashes and not (folder / "torchkiln.h").exists():
        raise TorchKilnError(
            f"{folder} holds a {clashes[0]} that TorchKiln did not write.",
            code=Code.UNWRITABLE_FILE,
            hint="Give a new folder, or one that an earlier build wrote.",
        )


def write_folder(artifact_path: Path, folder: Path, name: str, example_shapes: Sequence[Shape]) -> None:
    """`name` goes into each symbol, so that a program can link several models."""
    check_folder(folder)
    name = re.sub(r"\W", "_", name, flags=re.ASCII)
    artifact = Artifact(artifact_path)
    table = ProgramTable(artifact, name)
    # torchkiln.h comes first, since it marks the folder as ours.
    sources = (_FILES / "torchkiln.h", *(path for path in _FILES.rglob("*") if path.is_file()))
    files = {
        folder / path.relative_to(_FILES): path.read_bytes().replace(
            b"program_NAME", f"program_{name}".encode()
        )
        for path in sources
    }
    files[folder / "model.c"] = table.source(example_shapes).encode()
    for block, prefix in table.prefixes.items():
        code = artifact.codes[block]
        files[folder / "code" / f"{code.manifest.level}_{block}.o"] = linkable(code.content, prefix)
    with writing(folder):
        for stale in (*folder.glob("code/x86-64*.o"), *folder.glob("runtime/*.[cho]")):
            stale.unlink()
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    with replacing(folder / "model.kiln") as file, artifact_path.open("rb") as source:
        shutil.copyfileobj(source, file)

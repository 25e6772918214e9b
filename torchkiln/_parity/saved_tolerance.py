"""The tolerance that a failing subgraph's archive carries, so that it fails again with no options."""

import dataclasses
import json
import zipfile
from pathlib import Path

from torchkiln._parity.errors import Tolerance
from torchkiln._schemas.options import parse_options

_NAME = "torchkiln_tolerance.json"
_MAX_BYTES = 1024


def tolerance_files(tolerance: Tolerance | None) -> dict[str, str]:
    """The `extra_files` of `torch.export.save`."""
    return {_NAME: json.dumps(dataclasses.asdict(tolerance))} if tolerance else {}


def read_tolerance(path: Path) -> Tolerance | None:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            if name.endswith(f"/extra/{_NAME}"):
                with archive.open(name) as file:
                    saved = parse_options(file.read(_MAX_BYTES))
                return Tolerance.given(saved.rtol, saved.atol)
    return None

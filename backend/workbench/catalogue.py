"""The passes that a pipeline may name. Imports no MLIR; `passes.discovery` writes the list."""

import difflib
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

LIST = Path(__file__).with_name("passes.json")
MODULE, FUNCTION, ANY = "builtin.module", "func.func", "any"
# Our own passes. Upstream offers the first only as a transform operation, which pass text cannot name.
DECOMPOSE = "torchkiln-decompose-softmax"
STABLEHLO_TO_SCF = "torchkiln-stablehlo-to-scf"
OWN_PASSES = (DECOMPOSE, STABLEHLO_TO_SCF)
INTERPRETER = "transform-interpreter"


@dataclass(frozen=True)
class PassInfo:
    """`anchor` is the operation that it runs on. `options` maps each to its default, or "" if it has none."""

    name: str
    anchor: str
    options: dict[str, str]


@functools.cache
def available_passes() -> dict[str, PassInfo]:
    listed = TypeAdapter(list[PassInfo]).validate_json(LIST.read_bytes())
    listed += [PassInfo(name, MODULE, {}) for name in OWN_PASSES]
    return {info.name: info for info in sorted(listed, key=lambda info: info.name)}


def nearest(name: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower().replace("_", "-"), list(known), n=1)), None)

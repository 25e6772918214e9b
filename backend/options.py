"""What a caller may choose about a compilation."""

from dataclasses import dataclass
from pathlib import Path

PIPELINES = ("tuned", "reference")


@dataclass(frozen=True)
class CompileOptions:
    """`target` names an instruction set (None: the host's best).

    `disabled` switches off optimisations by the names in `compiler.OPTIMISATIONS`, to find the one at fault.
    `cache_dir` holds compiled code between processes (None: nothing is read or written).
    """

    pipeline: str = "tuned"
    target: str | None = None
    disabled: frozenset[str] = frozenset()
    cache_dir: Path | None = None

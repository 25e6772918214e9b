"""What a caller may choose about a compilation."""

from dataclasses import dataclass
from pathlib import Path

PIPELINES = ("tuned", "reference")


@dataclass(frozen=True)
class CompileOptions:
    """The options of one compilation.

    `target` names an instruction set, or several (None: the host's best).
    `threads` is the thread count to tune for (None: the available cores). The code runs on any number.
    `disabled` switches off optimisations by the names in `compiler.OPTIMISATIONS`, to find the one at fault.
    `cache_dir` holds compiled code between processes (None: nothing is read or written).
    `fallback` lets PyTorch run what cannot be compiled. The backend then sees one stage at a time.
    """

    pipeline: str = "tuned"
    target: str | tuple[str, ...] | None = None
    disabled: frozenset[str] = frozenset()
    cache_dir: Path | None = None
    threads: int | None = None
    fallback: bool = False

"""The compilation target: instruction set, caches and thread count."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.cpu import EXTENSIONS, LEVELS, missing_features
from torchkiln.backend.runtime.resources import available_resources

_KIB = 1024


@dataclass(frozen=True)
class Target:
    """The processor and thread count that code is tuned for.

    `level` is an x86-64 microarchitecture level, and `extensions` are features beyond it. Cache sizes are one
    core's, in bytes.
    """

    name: str
    level: str
    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int
    threads: int
    extensions: tuple[str, ...] = ()

    @property
    def features(self) -> tuple[str, ...]:
        """LLVM's names for the instructions that may be used."""
        return LEVELS[self.level] + self.extensions

    def supports(self, features: Iterable[str]) -> bool:
        return set(features) <= set(self.features)


# Best first: level, vector bytes, vector registers.
_INSTRUCTION_SETS = {
    "avx512": ("x86-64-v4", 64, 32),
    "avx2": ("x86-64-v3", 32, 16),
    "portable": ("x86-64", 16, 16),
}
TARGETS = tuple(_INSTRUCTION_SETS)


def find_target(name: str | None = None, threads: int | None = None) -> Target:
    """The named instruction set, or the best that the host runs, with the host's caches.

    Only the host's own has extensions, so a named one runs on every processor of its level.
    `threads` defaults to the cores that this process may use.
    """
    extensions: tuple[str, ...] = ()
    if name is None:
        level = next(level for level in reversed(LEVELS) if not missing_features(level))
        name = target_name(level)
        extensions = tuple(each for each in EXTENSIONS[level] if not missing_features(level, (each,)))
    if name not in _INSTRUCTION_SETS:
        raise TorchKilnError(
            f"Unknown target {name!r}: expected one of {', '.join(TARGETS)}.",
            code=Code.BAD_OPTION,
            stage="request",
        )
    return Target(
        name,
        *_INSTRUCTION_SETS[name],
        l1_bytes=_cache_bytes(0, 32 * _KIB),
        l2_bytes=_cache_bytes(2, 512 * _KIB),
        threads=threads or available_resources().cores,
        extensions=extensions,
    )


def find_targets(names: str | Sequence[str] | None, threads: int | None = None) -> list[Target]:
    """The named targets. The best that the host runs comes first."""
    listed = {names} if isinstance(names, str) else set(names or ())
    targets = [find_target(name, threads) for name in listed] or [find_target(None, threads)]
    return sorted(targets, key=lambda each: (bool(missing_features(each.level)), TARGETS.index(each.name)))


def target_name(level: str) -> str:
    return next(name for name, (own, _, _) in _INSTRUCTION_SETS.items() if own == level)


def _cache_bytes(index: int, default: int) -> int:
    try:
        size = Path(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size").read_text()
        return int(size.strip().removesuffix("K")) * _KIB or default
    except (OSError, ValueError):
        return default

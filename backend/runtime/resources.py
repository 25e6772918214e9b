"""The cores and memory that this process may use: its container's, if that is less than the host's."""

import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True)
class Resources:
    cores: int
    memory_mb: int


def available_resources(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> Resources:
    """The tightest limits on this process's control groups (version 1 or 2) and on their ancestors."""
    cores = [len(os.sched_getaffinity(0))]
    memory = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _groups(cgroups, membership):
        quota = _numbers(group / "cpu.max") or [
            *_numbers(group / "cpu.cfs_quota_us"),
            *_numbers(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:
            # Rounded down: threads beyond the quota are throttled, and timing with them.
            cores.append(max(1, quota[0] // quota[1]))
        memory += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return Resources(cores=min(cores), memory_mb=min(memory) // 2**20)


def default_threads() -> int:
    """PyTorch's count if it is imported, else `OMP_NUM_THREADS`, and never more than the available cores."""
    cores, asked = available_resources().cores, os.environ.get("OMP_NUM_THREADS", "")
    if torch := sys.modules.get("torch"):
        return min(int(torch.get_num_threads()), cores)
    return min(int(asked), cores) if asked.isdecimal() and int(asked) else cores


def _groups(cgroups: Path, membership: Path) -> Iterator[Path]:
    for line in _text(membership).splitlines():
        _, controllers, name = line.split(":", 2)
        own = PurePosixPath(name.lstrip("/"))
        for controller in controllers.split(","):
            yield from (cgroups / controller / level for level in (own, *own.parents))


def _numbers(path: Path) -> list[int]:
    """Leaves out "max" and -1, which both mean no limit."""
    return [int(word) for word in _text(path).split() if word.isdigit()]


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""

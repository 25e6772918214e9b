"""Confines a process irreversibly with resource limits, Landlock and seccomp. It needs no privilege."""

import ctypes
import os
import resource
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

from torchkiln.service.core.schemas import Protections

_PR_SET_PDEATHSIG = 1
_CAPABILITY_VERSION_3 = 0x20080522
_CAP_DAC_READ_SEARCH = 1 << 2
_THREAD_STACKS_BYTES = 2**26  # a job's thread has one in each of several pools
_SYSTEM = (
    "/dev/null",
    "/dev/urandom",
    "/etc/ld.so.cache",
    "/lib",
    "/lib64",
    "/proc/cpuinfo",
    "/proc/meminfo",
    "/proc/stat",
    "/sys/devices/system/cpu",
    "/sys/devices/system/node",
    "/usr/lib",
    "/usr/lib64",
)


def die_with_parent(parent_pid: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL, 0, 0, 0)
    if os.getppid() != parent_pid:
        os._exit(1)


def library_paths(private: Sequence[Path]) -> list[Path]:
    """What every worker may read: Python, its packages and the system's libraries, less what is private."""
    # An editable install keeps these outside every folder on sys.path.
    specs = [find_spec(f"torchkiln{part}") for part in ("", ".frontend", ".backend", ".service")]
    own = [folder for spec in specs if spec for folder in spec.submodule_search_locations or ()]
    roots = {Path(each).resolve() for each in (*_SYSTEM, *sys.path, *own, f"{sys.base_prefix}/lib")}
    return [path for root in sorted(roots) if root.exists() for path in _around(root, private)]


def _around(root: Path, private: Sequence[Path]) -> Iterator[Path]:
    """The paths that cover `root` but no private one, since Landlock has no deny rules."""
    if root in private:
        return
    if not any(path.is_relative_to(root) for path in private):
        yield root
        return
    for child in root.iterdir():
        if not child.is_symlink() and not child.name.startswith("."):
            yield from _around(child, private)


def confine(
    readable: Iterable[Path], scratch: Path, *, memory_bytes: int, file_bytes: int, threads: int
) -> Protections:
    """Applies each protection that the machine has. The process must have only one thread."""
    steps: dict[str, Callable[[], None]] = {
        "resource_limits": lambda: _limit_resources(memory_bytes, file_bytes, threads),
        "landlock": lambda: _restrict_files(readable, scratch),
        "seccomp": _restrict_syscalls,
    }
    missing = {}
    for name, step in steps.items():
        try:
            step()
        except Exception as error:
            missing[name] = f"{name}: {' '.join(str(error).split())}"
    return Protections(**{name: name not in missing for name in steps}, missing=list(missing.values()))


def _limit_resources(memory_bytes: int, file_bytes: int, threads: int) -> None:
    # The server stops a worker by the memory that it really uses. This bound is on memory asked for, much
    # of which is never touched, so it is looser: it stops what would fill the machine between two checks.
    asked = psutil.Process().memory_info().data + 2 * memory_bytes + (threads + 4) * _THREAD_STACKS_BYTES
    for limit, value in (
        (resource.RLIMIT_DATA, asked),
        (resource.RLIMIT_FSIZE, file_bytes),
        (resource.RLIMIT_NOFILE, 256),
        (resource.RLIMIT_CORE, 0),
    ):
        hard = resource.getrlimit(limit)[1]
        allowed = value if hard == resource.RLIM_INFINITY else min(value, hard)
        resource.setrlimit(limit, (allowed, allowed))
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # the OOM killer picks this, not the server


def _restrict_files(readable: Iterable[Path], scratch: Path) -> None:
    from landlock import FSAccess, Ruleset

    ctypes.set_errno(0)  # the library takes any errno for a failure, even one left by an earlier call
    rules = Ruleset()
    for path in (*readable, Path("/proc/self")):
        with suppress(FileNotFoundError, PermissionError):
            rules.allow(path, rules=FSAccess.READ_FILE | (FSAccess.READ_DIR if path.is_dir() else 0))
    writing = FSAccess.READ_FILE | FSAccess.WRITE_FILE | FSAccess.TRUNCATE
    tidying = FSAccess.READ_DIR | FSAccess.REMOVE_FILE | FSAccess.REMOVE_DIR | FSAccess.REFER
    making = FSAccess.MAKE_REG | FSAccess.MAKE_DIR
    rules.allow(os.devnull, rules=writing & rules.restrict_rules)
    rules.allow(scratch, rules=(writing | tidying | making) & rules.restrict_rules)
    rules.apply()
    os.close(rules._fd)  # the library never does


def _restrict_syscalls() -> None:
    from torchkiln.service.worker.syscalls import restrict_syscalls  # raises if libseccomp is missing

    _drop_capabilities()
    restrict_syscalls()


def _drop_capabilities() -> None:
    """Drops all capabilities but reading. As root, even an allowed call could do harm."""
    libc = ctypes.CDLL(None, use_errno=True)
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    held = (ctypes.c_uint32 * 6)()  # effective, permitted and inheritable: low words, then high
    libc.capget(header, held)
    kept = held[0] & _CAP_DAC_READ_SEARCH
    if libc.capset(header, (ctypes.c_uint32 * 6)(kept, kept)):
        raise OSError(ctypes.get_errno(), "capabilities cannot be dropped")

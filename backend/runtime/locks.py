"""Locks that are safe to hold while another thread forks.

A child has only the thread that forked, so a lock that another held would stay held, over half-changed data.
"""

import os
import threading
import weakref

# Longer than most calls, so that a fork gets past several busy models.
_PATIENCE_S = 0.5

_registry_lock = threading.RLock()
_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_forking = threading.local()


def fork_safe_lock(lock: "threading.RLock | None" = None) -> "threading.RLock":
    """A lock, new unless one is given, whose holder `os.fork` waits for."""
    lock = lock or threading.RLock()
    with _registry_lock:
        _locks.add(lock)
    return lock


def _acquire_all() -> None:
    """Start over after a long wait, since the holder may be waiting for a lock that was taken here."""
    _forking.held = []
    while True:
        with _registry_lock:
            wanted = [*_locks, _registry_lock]
        for lock in wanted:
            if not lock.acquire(timeout=_PATIENCE_S):
                break
            _forking.held.append(lock)
        else:
            if set(_locks) <= set(wanted):
                return
        _release_all()
        with lock:
            pass


def _release_all() -> None:
    while _forking.held:
        _forking.held.pop().release()


os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)

"""Connections to an fsspec file system: one stays open, and more are opened only while it is in use."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import fsspec
from fsspec import AbstractFileSystem

_MOST_AT_ONCE = 4
_SFTP_TIMEOUT_S = 30


class Connections:
    """Lends connections: threads cannot share a synchronous file system, but can an asynchronous one."""

    def __init__(self, url: str, first: AbstractFileSystem, root: str) -> None:
        self.url, self.root = url, root
        self._shared = first if first.async_impl else None
        self._idle: AbstractFileSystem | None = None if self._shared else _with_timeout(first)
        self._lock = threading.Lock()
        self._slots = threading.Semaphore(_MOST_AT_ONCE)

    @contextmanager
    def borrowed(self) -> Iterator[AbstractFileSystem]:
        if self._shared:
            self._shared.invalidate_cache()  # other servers write too
            yield self._shared
            return
        with self._slots:
            filesystem = self._live()
            try:
                yield filesystem
            finally:
                _disconnect(self._swap(filesystem))

    def close(self) -> None:
        _disconnect(self._swap(None))

    def _swap(self, filesystem: AbstractFileSystem | None) -> AbstractFileSystem | None:
        with self._lock:
            before, self._idle = self._idle, filesystem
        return before

    def _live(self) -> AbstractFileSystem:
        """Tests the idle connection first: on a dead one, `exists` would say no instead of failing."""
        if idle := self._swap(None):
            idle.invalidate_cache()
            try:
                idle.info(self.root)
            except Exception:
                _disconnect(idle)
            else:
                return idle
        return _with_timeout(fsspec.url_to_fs(self.url, skip_instance_cache=True)[0])


def _with_timeout(filesystem: AbstractFileSystem) -> AbstractFileSystem:
    if "sftp" in filesystem.protocol:  # paramiko would wait for ever on a connection that a firewall dropped
        filesystem.ftp.get_channel().settimeout(_SFTP_TIMEOUT_S)
    return filesystem


def _disconnect(filesystem: AbstractFileSystem | None) -> None:
    """fsspec has no `close`. FTP's closes when it is collected, but SFTP's thread keeps it alive."""
    if filesystem and "sftp" in filesystem.protocol:
        with suppress(Exception):
            filesystem.client.close()

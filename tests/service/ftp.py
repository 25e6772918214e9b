"""A real FTP server on loopback, as a remote file store."""

import socket
import subprocess
import sys
from contextlib import suppress

from tests.service.nodes import free_port
from tests.service.server import eventually

PASSWORD = "not-a-secret"


class Ftp:
    """Entering it again restarts it at the same address."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.url = f"ftp://kiln:{PASSWORD}@127.0.0.1:{self.port}/store"

    def __enter__(self):
        flags = [
            "-i",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-d",
            self.folder,
            "-w",
            "-u",
            "kiln",
            "-P",
            PASSWORD,
        ]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "pyftpdlib", *flags], stderr=subprocess.DEVNULL
        )
        eventually(self._listens)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        assert self.process.poll() is None
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

"""A real Ray cluster on loopback, of `torchkiln node` processes."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.service.server import all_dead, eventually


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Node:
    def __init__(self, cluster, *flags):
        self.output = Path(cluster.folder, f"node-{secrets.token_hex(4)}.out")
        command = [sys.executable, "-m", "torchkiln.service.cluster.main", cluster.address, *flags]
        with self.output.open("w") as out:
            self.process = subprocess.Popen(command, env=os.environ | cluster.env, stdout=out, stderr=out)

    def ready(self):
        assert self.process.poll() is None, self.output.read_text()
        return "is in the cluster" in self.output.read_text()

    def family(self):
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.process.pid)
            return [process, *process.children(recursive=True)]
        return []

    def workers(self):
        """A worker has the command line of the parent that it forked from."""

        def forked(process):
            with suppress(psutil.Error):
                return all(
                    "torchkiln.service.worker.parent" in p.cmdline() for p in (process, process.parent())
                )
            return False

        return list(filter(forked, self.family()))

    def kill(self):
        """As a power cut would: everything at once."""
        family = self.family() if self.process.poll() is None else []
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
        eventually(lambda: all_dead(family))


class Cluster(ExitStack):
    """`env` is what a server needs to use it."""

    def __init__(self):
        super().__init__()
        self.address = f"127.0.0.1:{free_port()}"
        self.folder = self.enter_context(tempfile.TemporaryDirectory())  # short, for Ray's Unix sockets
        self.env = {
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "TMPDIR": self.folder,
            "TORCHKILN_RAY_ADDRESS": self.address,
        }

    def add(self, *, cores, head=False):
        node = Node(self, "--cores", str(cores), "--memory-mb", "8192", *(["--head"] if head else []))
        self.callback(node.kill)
        eventually(node.ready)
        return node

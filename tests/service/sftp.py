"""A real SFTP server on loopback, as a remote file store. Run as a program, it is the server."""

import asyncio
import subprocess
import sys
from pathlib import Path

import asyncssh
import psutil

from tests.service.nodes import free_port

PASSWORD = "not-a-secret"


class Sftp:
    """Entering it again restarts it at the same address."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.url = f"sftp://kiln:{PASSWORD}@127.0.0.1:{self.port}/store"

    def __enter__(self):
        command = [sys.executable, "-m", __name__, self.folder, str(self.port)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])
        assert self.process.stdout.readline() == b"listening\n"
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def clients(self):
        """The port of each open connection."""
        links = psutil.Process(self.process.pid).net_connections()
        return [link.raddr.port for link in links if link.status == psutil.CONN_ESTABLISHED]


class _ByPassword(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return password == PASSWORD


async def _serve(folder, port):
    server = await asyncssh.listen(
        "127.0.0.1",
        int(port),
        reuse_address=True,
        server_factory=_ByPassword,
        server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
        sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=folder.encode()),
    )
    print("listening", flush=True)
    await server.wait_closed()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))

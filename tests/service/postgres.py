"""A real PostgreSQL on a Unix socket of its own."""

import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg

from tests.service.server import eventually


def _programs():
    on_path = shutil.which("initdb")
    found = [Path(on_path)] if on_path else sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    assert found, "These tests start PostgreSQL. Install it, as with: apt-get install postgresql"
    return found[-1].resolve().parent


def _answers(url):
    try:
        psycopg.connect(url).close()
    except psycopg.OperationalError:
        return False
    return True


def new_database(url):
    """The URL of an empty one, on the same server."""
    name = f"test_{secrets.token_hex(4)}"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return url.replace("/postgres?", f"/{name}?")


@contextmanager
def running_postgres():
    """Gives the URL of its database."""
    programs = _programs()
    user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        quietly = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        create = [
            programs / "initdb",
            "--no-sync",
            "-A",
            "trust",
            "-U",
            "test",
            "-E",
            "UTF8",
            "--locale=C",
            "data",
        ]
        subprocess.run(create, check=True, **quietly)
        serve = [
            programs / "postgres",
            "-D",
            "data",
            "-F",
            "-k",
            folder,
            "-h",
            "",
            "-c",
            "timezone=Asia/Kolkata",
        ]
        process = subprocess.Popen(serve, **quietly)
        try:
            url = f"postgresql://test@/postgres?host={folder}"
            eventually(lambda: _answers(url), timeout=60)
            yield url
        finally:
            process.send_signal(signal.SIGQUIT)
            process.wait()

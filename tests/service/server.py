"""A real `torchkiln serve` in a process of its own, for tests and benchmarks."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import psutil


def eventually(probe, timeout=120):
    """The first true value that `probe` gives."""
    deadline = time.monotonic() + timeout
    while not (value := probe()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return value


def all_dead(processes):
    def dead(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(dead, processes))


class Server:
    """Its output goes to files beside the data folder. Entering it again restarts it on the same data."""

    def __init__(self, data, env=None, flags=(), wrapper=()):
        self.data = Path(data)
        self.env = {name: str(value) for name, value in (env or {}).items()}
        self.flags, self.wrapper = flags, wrapper
        self.stdout = self.data.with_name(f"{self.data.name}.out")
        self.stderr = self.data.with_name(f"{self.data.name}.log")

    def __enter__(self):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("TORCHKILN_")}
        command = [sys.executable, "-m", "torchkiln.service.main", "--port", "0", "--data", self.data]
        with self.stdout.open("w") as out, self.stderr.open("a") as log:
            self.process = subprocess.Popen(
                [*self.wrapper, *command, *self.flags], env=inherited | self.env, stdout=out, stderr=log
            )
        try:
            self.url = eventually(self._address)
        except BaseException:
            self.kill()
            raise
        key = self.env.get("TORCHKILN_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.client = httpx.Client(base_url=self.url, headers=headers, timeout=600, trust_env=False)
        return self

    def __exit__(self, *_):
        self.client.close()
        try:
            self.stop()
        finally:
            self.kill()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(30)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def post(self, model=None, inputs=None, **options):
        """Files are paths or bytes. Timing is off unless asked for."""
        parts = {"options": (None, json.dumps({"timing_budget_s": 0} | options))}
        for name, file in (("model", model), ("inputs", inputs)):
            if file is not None:
                parts[name] = (file.name, file.read_bytes()) if isinstance(file, Path) else (name, file)
        return self.client.post("/v1/runs", files=parts)

    def run(self, run_id):
        return self.client.get(f"/v1/runs/{run_id}").raise_for_status().json()

    def ended(self, run_id):
        eventually(lambda: self.run(run_id)["status"] not in ("queued", "running"))
        return self.run(run_id)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers(self):
        parents = psutil.Process(self.process.pid).children()
        return [process for process in self.descendants() if process not in parents]

    def _address(self):
        assert self.process.poll() is None, self.stderr.read_text()
        found = re.search(r"serving at (\S+)\n", self.stdout.read_text())
        return found and found[1]


def refusal(response, status, code=None):
    """Checks that a reply is an error in the one form, and gives its text."""
    body = response.json()
    assert response.status_code == status, body
    assert all(isinstance(body[key], str) and body[key] for key in ("error", "code", "stage", "hint")), body
    assert code in (None, body["code"]), body
    return body["error"]

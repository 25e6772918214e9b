"""`torchkiln run --server`, against a real `torchkiln serve`."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch

from tests import models
from torchkiln._cli import main

KEY = "a-key-for-this-test-alone"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    port = free_port()
    command = [Path(sys.executable).with_name("torchkiln"), "serve", "--port", str(port), "--workers", "1"]
    settings = {"TORCHKILN_API_KEY": KEY, "TORCHKILN_DATA": str(tmp_path_factory.mktemp("data"))}
    with subprocess.Popen(command, env=os.environ | settings) as process:
        try:
            while process.poll() is None:
                try:
                    httpx.get(f"http://127.0.0.1:{port}/healthz")
                    break
                except httpx.TransportError:
                    time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


@pytest.fixture
def run(server, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TORCHKILN_API_KEY", KEY)
    model = models.save(*models.mlp(), tmp_path / 'my "model" é.pt2')

    def run(*words):
        status = main(
            ["run", str(model), "--server", server, "--json", "--timing-budget", "0", *map(str, words)]
        )
        return status, json.loads(capsys.readouterr().out)

    return run


def test_inputs_and_options_go_up_and_outputs_come_down(run, tmp_path):
    (tmp_path / "x.json").write_text(json.dumps([[[1] * 8] * 2]))
    status, reply = run("--inputs", tmp_path / "x.json", "--trials", "zeros", "--outputs", tmp_path / "y.npz")
    assert (status, reply["status"], reply["parity"]["worst_trial"]) == (0, "done", "zeros")
    expected = models.mlp()[0](torch.ones(2, 8))
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "y.npz")["output_0"]), expected)


def test_a_failed_run_gives_the_server_s_error(run, tmp_path):
    (tmp_path / "x.json").write_text("[[1]]")
    status, reply = run("--inputs", tmp_path / "x.json")
    assert (status, reply["code"], reply["stage"]) == (2, "wrong_shape", "inputs")


def test_a_wrong_key_is_explained(run, monkeypatch):
    monkeypatch.setenv("TORCHKILN_API_KEY", "another")
    status, reply = run()
    assert status == 2 and "TORCHKILN_API_KEY" in reply["hint"]


def test_an_absent_server_is_explained(run):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        status, reply = run("--server", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert (status, reply["code"]) == (2, "unreachable_server")

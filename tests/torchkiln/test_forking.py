"""Models called on both sides of a fork, and the default thread count in a container."""

import functools
import subprocess
import sys

import pytest
import torch
from torch import nn

import torchkiln
from torchkiln.backend.runtime import resources

PRELUDE = """
import os, signal, sys, threading, torch

def in_child(function):
    if not (child := os.fork()):
        signal.alarm(60)
        function()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

torch.set_num_threads(2)
x = torch.ones(256, 256)
x @ x + 1
"""


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(256, 256))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return (x @ self.weight).T @ self.weight / 2**16, self.calls + 0


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    path = tmp_path_factory.mktemp("forking") / "model.kiln"
    torchkiln.compile(Counting(), (torch.ones(256, 256),), threads=2).save(path)
    return path


def test_a_child_calls_what_its_parent_did_or_was_calling(artifact):
    script = """
def load():
    import torchkiln
    return torchkiln.load(sys.argv[1], threads=2)

def check(model):
    assert (model(x)[0].numpy() == 1).all()

def imported_late():
    check(model := load())
    in_child(lambda: check(model))

in_child(imported_late)
model = load()
in_child(lambda: check(model))
check(model)
in_child(lambda: (check(model), x @ x + 1))

def keep_calling():
    while busy:
        check(model)

busy = True
(thread := threading.Thread(target=keep_calling)).start()
for _ in range(10):
    in_child(lambda: check(model))
busy = False
thread.join()
check(model)
"""
    subprocess.run([sys.executable, "-c", PRELUDE + script, artifact], check=True, timeout=200)


def test_the_default_thread_count_follows_the_quota(artifact, tmp_path, monkeypatch):
    (tmp_path / "membership").write_text("0::/")
    (tmp_path / "cpu.max").write_text("100000 100000")
    limited = functools.partial(resources.available_resources, tmp_path, tmp_path / "membership")
    monkeypatch.setattr(resources, "available_resources", limited)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert resources.default_threads() == 1

"""Models that run a test's own lines of Python in the worker that loads them."""

import io
import textwrap

import torch

from tests import models


class _OnLoad:
    def __init__(self, code):
        self.code = textwrap.dedent(code)

    def __reduce__(self):
        return exec, (self.code, {})


def _saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def running(code):
    """Not a model at all: the job ends with whatever `code` raises."""
    return _saved(_OnLoad(code))


def working_after(code):
    """An FX model for `INPUTS`, which goes on to compile."""
    module = torch.fx.symbolic_trace(models.mlp()[0])
    module.probe = _OnLoad(code)
    return _saved(module)


def sleeping(seconds=600):
    return running(f"import time; time.sleep({seconds})")


INPUTS = b"[[[1, 2, 3, 4, 5, 6, 7, 8]]]"

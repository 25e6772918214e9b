"""A slice of `make ops`, and that its judge can fail."""

import os
import signal
from types import SimpleNamespace

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from benchmarks.opinfo.judging import Plan, judge, judge_apart

ENTRIES = {entry.full_name: entry for entry in op_db}
SLICE = {
    torch.float32: "addr cdist histc index_reduce.mean nn.functional.max_unpool2d nn.functional.nll_loss "
    "nn.functional.interpolate.bicubic nn.functional.pad.reflect quantile special.legendre_polynomial_p",
    torch.int64: "cummin div.floor_rounding index_fill nn.functional.conv_transpose1d pow "
    "scatter_reduce.mean searchsorted take_along_dim",
    torch.float16: "nn.functional.group_norm",
    torch.bfloat16: "logsumexp",
    torch.uint8: "remainder",
    torch.bool: "amax",
}


@pytest.mark.parametrize(
    ("name", "dtype"), [(n, dtype) for dtype, names in SLICE.items() for n in names.split()], ids=str
)
def test_passes(name, dtype):
    verdict = judge(ENTRIES[name], dtype, Plan(samples=4))
    assert verdict.outcome == "passed", verdict.detail


@pytest.mark.parametrize(
    ("name", "outcome", "detail"),
    [
        ("bernoulli", "left out", "random"),
        ("new_empty", "left out", "uninitialised"),
        ("to_sparse", "left out", "sparse"),
        ("polar", "left out", "complex"),
        ("equal", "left out", "not exportable"),
        ("linalg.eigh", "refused", "signs"),
    ],
)
def test_only_the_named_kinds_are_left_out(name, outcome, detail):
    verdict = judge(ENTRIES[name], torch.float32, Plan(samples=3))
    assert verdict.outcome == outcome
    assert detail in verdict.detail


def planted(op):
    return SimpleNamespace(name="planted", op=op, sample_inputs=ENTRIES["neg"].sample_inputs)


def test_a_wrong_result_is_found():
    entry = planted(lambda x: x + 1e-3 * torch.compiler.is_exporting())
    assert judge(entry, torch.float32, Plan()).outcome == "wrong"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_stays_in_its_own_process():
    entry = SimpleNamespace(sample_inputs=lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    assert judge_apart(entry, torch.float32, Plan()).outcome == "crashed"

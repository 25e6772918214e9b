"""A slice of `make ops`, and that its judge can fail."""

import os
import signal

import pytest
import torch

from benchmarks.opinfo.entries import Entry, Sample, entries_of
from benchmarks.opinfo.judging import Plan, judge, judge_apart
from torchkiln.frontend.lowering.rules import RULES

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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype"), [(n, dtype) for dtype, names in SLICE.items() for n in names.split()], ids=str
)
def test_passes(name, dtype):
    verdict = judge(entries_of("operators", dtype)[name], Plan(samples=4))
    assert verdict.outcome == "passed", verdict.detail


@pytest.mark.parametrize(
    ("name", "outcome", "detail"),
    [
        ("bernoulli", "left out", "random"),
        ("new_empty", "left out", "uninitialised"),
        ("to_sparse", "left out", "sparse"),
        ("equal", "left out", "not exportable"),
        ("linalg.ldl_factor", "refused", "ldl_factor"),
    ],
)
def test_only_the_named_kinds_are_left_out(name, outcome, detail):
    verdict = judge(entries_of("operators", torch.float32)[name], Plan(samples=3))
    assert verdict.outcome == outcome
    assert detail in verdict.detail


def planted(op):
    return Entry("planted", lambda: [Sample(op, (torch.ones(3, 4),), {})])


def test_a_wrong_result_is_found():
    entry = planted(lambda x: x + 1e-3 * torch.compiler.is_exporting())
    assert judge(entry, Plan()).outcome == "wrong"


def test_a_result_that_is_wrong_only_at_other_sizes_is_found():
    entry = planted(lambda x: x / (3 if torch.compiler.is_exporting() else x.shape[0]))
    assert [judge(entry, Plan(sizes=sizes)).outcome for sizes in ("fixed", "dynamic")] == ["passed", "wrong"]


@pytest.mark.parametrize(
    ("suite", "name", "sizes"), [("in-place", "addcmul", "fixed"), ("modules", "nn.Conv1d", "edges")]
)
def test_the_other_suites_pass(suite, name, sizes):
    verdict = judge(entries_of(suite, torch.float32)[name], Plan(samples=1, suite=suite, sizes=sizes))
    assert (verdict.outcome, verdict.other_sizes > 0) == ("passed", sizes != "fixed"), verdict.detail


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_read_past_an_input_meets_a_guard_page(monkeypatch):
    def overrun(b, out, x):
        return b.tabulate(out.shape, x.dtype, lambda i: b.load(x, [i[0], b.scalar(i[1]) + 1]) * 0)

    monkeypatch.setitem(RULES, torch.ops.aten.sign, overrun)
    entry = planted(lambda x: x.sign().nan_to_num(0, 0, 0) * 0)
    assert judge_apart(entry, Plan(pipeline="reference", sizes="edges")).detail == "exit status -11"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_crash_stays_in_its_own_process():
    entry = Entry("planted", lambda: os.kill(os.getpid(), signal.SIGKILL))
    assert judge_apart(entry, Plan()).outcome == "crashed"

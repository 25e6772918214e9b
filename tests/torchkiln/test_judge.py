"""Planted faults must fail, and rounding must pass."""

import json
import math
import tracemalloc

import pytest
import torch

from torchkiln._parity.judge import Tolerance, judge_output
from torchkiln._schemas.report import OutputParity

NAN, INF = math.nan, math.inf


def normal(*shape, seed=0, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(dtype)


def judged(compiled, eager, exact=None, **more):
    parity = judge_output("out", compiled, eager, exact=lambda: exact, **more)
    assert OutputParity.model_validate(json.loads(parity.model_dump_json())) == parity
    return parity


def test_one_wrong_element_in_a_million_is_found():
    exact = normal(1000, 1000, dtype=torch.float64)
    eager, compiled = exact.float(), exact.float()
    compiled[617, 3] += 0.01
    parity = judged(compiled, eager, exact)
    assert (parity.verdict, parity.mismatched) == ("fail", 1)
    assert parity.max_abs_error == pytest.approx(0.01, rel=1e-3)
    assert [element.index for element in parity.summary.worst] == [[617, 3]]
    heat = parity.summary.heat_map
    assert heat.mismatched[617 // heat.rows_per_cell][0] == sum(map(sum, heat.mismatched)) == 1
    assert sum(parity.summary.scatter.mismatched) == 1


def test_tiny_outputs_replaced_by_zeros_fail():
    exact = normal(100, dtype=torch.float64) * 1e-8
    assert judged(torch.zeros(100), exact.float(), exact).verdict == "fail"


def test_a_huge_outlier_hides_no_error_in_the_rest():
    exact = normal(1000, dtype=torch.float64)
    exact[0] = 1e12 + 20_000  # which eager rounds by thousands
    assert judged(exact.float() + 0.05, exact.float(), exact).verdict == "fail"


def test_one_ill_conditioned_element_excuses_no_other():
    exact = normal(1000, dtype=torch.float64)
    eager = exact.float()
    eager[0] += 50
    assert judged(exact.float() + 0.05, eager, exact).verdict == "fail"


def test_swapped_rows_fail():
    eager = normal(6, 5)
    parity = judged(eager[[0, 2, 1, 3, 4, 5]], eager, eager.double())
    assert (parity.verdict, parity.mismatched) == ("fail", 10)


@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
@pytest.mark.parametrize(("error", "verdict"), [(0.9e-4, "pass"), (1.1e-4, "fail")])
def test_the_float32_tolerance_scales_with_the_output(scale, error, verdict):
    eager = torch.tensor([0.0, 0.0, 0.0, 1.0, 2.0, 30.0]) * scale
    compiled = eager.clone()
    compiled[0] = error * 2 * scale
    assert judged(compiled, eager).verdict == verdict


@pytest.mark.parametrize(("ratio", "verdict"), [(2, "pass"), (8, "fail")])
def test_beyond_the_tolerance_float64_decides(ratio, verdict):
    exact = normal(5000, dtype=torch.float64)
    eager = (exact + 1e-3 * normal(5000, seed=1)).float()
    compiled = (exact + ratio * 1e-3 * normal(5000, seed=2)).float()
    parity = judged(compiled, eager, exact)
    assert parity.verdict == verdict
    assert parity.float64.compiled_rms / parity.float64.eager_rms == pytest.approx(ratio, rel=0.1)
    assert "no float64" in judged(compiled, eager).reason


def test_float64_rounded_through_float32_fails():
    eager = normal(50, dtype=torch.float64)
    assert judged(eager.float().double(), eager, eager).verdict == "fail"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_allow_one_step_but_not_a_fault(dtype):
    eager = normal(200, dtype=dtype)
    assert judged((eager.view(torch.int16) + 1).view(dtype), eager).verdict == "pass"
    assert judged(eager * 1.1, eager).verdict == "fail"


@pytest.mark.parametrize(("got", "want"), [(NAN, 1), (1, NAN), (INF, -INF), (INF, NAN), (3e38, INF)])
def test_nan_and_infinity_must_be_in_the_same_places(got, want):
    compiled, eager = torch.tensor([NAN, INF, 2.0, got]), torch.tensor([NAN, INF, 2.0, want])
    assert judged(eager, eager).verdict == "pass"
    parity = judged(compiled, eager, tolerance=Tolerance(1e9, 1e9))
    assert (parity.verdict, parity.mismatched) == ("fail", 1)
    assert [element.index for element in parity.summary.worst] == [[3]]
    assert (parity.summary.non_finite, parity.summary.exact) == (3, 1)


@pytest.mark.parametrize(("got", "want", "error"), [(2**60 + 1, 2**60, 1), (2**63 - 1, -(2**63), 2.0**64)])
def test_integers_are_compared_in_full(got, want, error):
    parity = judged(torch.tensor(got), torch.tensor(want))
    assert (parity.verdict, parity.max_abs_error) == ("fail", error)
    assert (parity.summary.worst[0].compiled, parity.summary.worst[0].index) == (got, [])


def test_integers_are_inconclusive_only_if_every_difference_is_a_near_tie():
    ties = lambda: torch.tensor([True, False])  # noqa: E731
    eager = torch.tensor([True, True])
    assert judged(torch.tensor([False, True]), eager, near_ties=ties).verdict == "inconclusive"
    assert judged(torch.tensor([False, False]), eager, near_ties=ties).verdict == "fail"


@pytest.mark.parametrize("compiled", [torch.zeros(3, 2), torch.zeros(2, 3, dtype=torch.float64)])
def test_shape_and_dtype_must_match(compiled):
    parity = judged(compiled, torch.zeros(2, 3))
    assert parity.verdict == "fail"
    assert "float32[2, 3]" in parity.reason


def test_complex_numbers_are_judged_by_both_parts():
    eager = torch.complex(normal(20), normal(20, seed=1))
    assert judged((eager * (1 + 1e-6)).conj(), eager.conj()).verdict == "pass"
    assert judged(eager.conj(), eager, eager.cdouble()).mismatched == 20


def test_a_given_tolerance_alone_decides():
    eager = normal(10)
    assert judged(eager + 0.1, eager, tolerance=Tolerance(atol=0.2)).verdict == "pass"
    nearly = torch.nextafter(eager, eager + 1)
    assert judged(nearly, eager, nearly.double(), tolerance=Tolerance()).verdict == "fail"


def test_errors_at_the_ends_of_float64_stay_finite():
    eager = torch.tensor([1.7e308, 5e-324, 0.0], dtype=torch.float64)
    assert judged(-eager, eager, eager).mismatched == 2


def test_an_empty_output_has_no_pictures():
    parity = judged(torch.zeros(0, 3), torch.zeros(0, 3))
    assert (parity.verdict, parity.summary.heat_map, parity.summary.worst) == ("pass", None, [])


@pytest.mark.parametrize("shape", [(), (7,), (200_003,), (3, 70_001), (70_001, 3), (5, 41, 333)])
def test_summaries_agree_with_a_direct_computation(shape):
    eager = normal(*shape)
    compiled = eager + 1e-3 * normal(*shape, seed=1)
    error = (compiled.double() - eager.double()).abs()
    parity = judged(compiled, eager, tolerance=Tolerance(atol=1e-3))
    summary, heat = parity.summary, parity.summary.heat_map
    assert parity.rms_error == pytest.approx(error.square().mean().sqrt().item())
    assert summary.exact + sum(summary.histogram.counts) == eager.numel()
    assert summary.histogram.edges[-2] <= error.max() < summary.histogram.edges[-1]
    assert [one.abs_error for one in summary.worst] == error.flatten().topk(
        len(summary.worst)
    ).values.tolist()
    assert all(error[tuple(one.index)] == one.abs_error for one in summary.worst)
    cell = heat.rows_per_cell, heat.columns_per_cell
    pooled = torch.max_pool2d(error.reshape(1, heat.rows, heat.columns), cell, ceil_mode=True)
    assert heat.max_abs_error == pooled[0].tolist()
    assert sum(map(sum, heat.mismatched)) == parity.mismatched == (error > 1e-3).sum()
    assert min(eager.numel(), 490) <= len(summary.scatter.eager) <= 500


def test_ten_million_elements_take_little_memory_and_give_a_small_summary():
    eager = torch.rand(10_000, 1000)
    compiled = eager * (1 + 1e-6)
    tracemalloc.start()
    parity = judge_output("out", compiled, eager)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * eager.nbytes
    assert len(parity.model_dump_json()) < 100_000

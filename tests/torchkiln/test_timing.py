import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from torchkiln._measure.timing import latencies, time_in_turns


def test_a_spent_budget_still_gives_five_samples_a_side_taken_in_turns():
    calls = []
    samples = time_in_turns([lambda: calls.append("a"), lambda: calls.append("b")], budget_s=1e-9)
    assert [len(side) for side in samples.seconds] == [5, 5]
    assert [side for side, _ in itertools.groupby(calls)] == ["a", "b"] * 6


def test_latencies_share_their_edges_and_keep_outliers():
    quick, slow = latencies([[0.001] * 200, [0.002] * 199 + [9.0]])
    assert (quick.median, slow.median, slow.p95) == pytest.approx((1, 2, 2))
    assert quick.histogram.edges == slow.histogram.edges
    assert (quick.histogram.counts[0], slow.histogram.counts[-1]) == (200, 200)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel keeps no record of waiting")
def test_a_rival_on_the_same_core_is_noticed():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
        try:
            assert time_in_turns([lambda: sum(range(1000))], budget_s=0.2).overlapped
        finally:
            rival.kill()
            os.sched_setaffinity(0, cores)

import os

import psutil
import pytest

from torchkiln.backend.runtime.resources import Resources, available_resources

HOST = Resources(len(os.sched_getaffinity(0)), psutil.virtual_memory().total // 2**20)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000", "memory.max": 2**29}, Resources(1, 512)),
        ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, HOST),
        (
            "0::/pod/app",
            {"pod/cpu.max": "50000 100000", "pod/memory.max": 2**28, "pod/app/memory.max": 2**30},
            Resources(1, 256),
        ),
        (
            "4:memory:/docker/1\n2:cpu,cpuacct:/docker/1",
            {
                "cpu/cpu.cfs_quota_us": 100000,
                "cpu/cpu.cfs_period_us": 100000,
                "memory/memory.limit_in_bytes": 2**29,
            },
            Resources(1, 512),
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, HOST),
        ("", {}, HOST),
    ],
)
def test_the_tightest_limit_counts(tmp_path, membership, files, expected):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}")
    assert available_resources(tmp_path, tmp_path / "membership") == expected

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.service import probes
from tests.service.server import eventually
from torchkiln.service.jobs.cores import CoreAllocator, Tenant


@pytest.fixture
def join():
    with ExitStack() as stack:

        def joined(cores, threads):
            tenant = Tenant(threads, set_paused=lambda paused: None, grant=lambda: None)
            stack.enter_context(cores.shared_with(tenant))
            return tenant

        yield joined


def test_only_jobs_that_fit_run_beside_a_lease(join):
    cores = CoreAllocator(4)
    timer, wide, narrow = join(cores, 2), join(cores, 4), join(cores, 2)
    cores.request(timer)
    late = join(cores, 1)
    assert timer.holding and [each.paused for each in (timer, wide, narrow, late)] == [
        False,
        True,
        False,
        True,
    ]
    cores.release(timer)
    assert not any(each.paused for each in (timer, wide, narrow, late))


def test_leases_go_in_order_and_side_by_side_where_they_fit(join):
    cores = CoreAllocator(2)
    tenants = [join(cores, threads) for threads in (8, 1, 1, 2)]
    for tenant in tenants:
        cores.request(tenant)
    assert [tenant.holding for tenant in tenants] == [True, False, False, False]
    cores.release(tenants[0])
    assert [tenant.holding for tenant in tenants] == [False, True, True, False]


def test_a_holder_that_dies_frees_the_others(join):
    cores = CoreAllocator(1)
    other, holder = join(cores, 1), Tenant(1, lambda paused: None, lambda: None)
    with cores.shared_with(holder):
        cores.request(holder)
        assert other.paused
    assert not other.paused


def test_a_busy_worker_is_stopped_while_another_times(server, mlp_file):
    busy = server.post(probes.sleeping(), wait=False).json()["id"]
    try:
        (worker,) = eventually(server.workers)
        with ThreadPoolExecutor() as pool:
            timed = pool.submit(server.post, mlp_file, timing_budget_s=1)
            eventually(lambda: worker.status() == psutil.STATUS_STOPPED, timeout=60)
            assert timed.result().json()["timing"]["samples"] >= 5
        assert worker.status() != psutil.STATUS_STOPPED
    finally:
        server.client.delete(f"/v1/runs/{busy}")

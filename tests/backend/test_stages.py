"""Control flow and data-dependent sizes, on tuned kernels and in the reference pipeline."""

import _thread
import dataclasses
import functools
import gc
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.backend import staged_programs as programs
from tests.backend.builds import compiled
from tests.backend.random_control import Program, check_program
from torchkiln import TorchKilnError
from torchkiln.backend.options import PIPELINES, CompileOptions
from torchkiln.backend.runtime import interpreter
from torchkiln.backend.runtime.blocks import copy_of
from torchkiln.backend.runtime.executable import _LAYOUTS, Executable

W = np.random.default_rng(0).standard_normal((24, 24), np.float32) / 5
CASES = {
    "BRANCH": [(3, True), (3, False), (70, False), (0, True), (70, True)],
    "NESTED": [(3, 0), (3, 1), (3, 6), (50, 5), (1, -2)],
    "ROW_BY_ROW": [(5, [1, 5]), (5, [3, 3]), (90, [2, 80]), (2, [7, 0])],
    "FIRST_ROWS": [(9, 4), (9, 0), (9, 40), (100, 77)],
    "EITHER": [(3, True), (3, False)],
}


@functools.cache
def built(name, pipeline="tuned"):
    return compiled(getattr(programs, name), CompileOptions(pipeline))


def rows(count):
    return np.random.default_rng(count).standard_normal((count, 24), np.float32)


def check(instance, name, count, argument):
    x = rows(count)
    results = instance(x, np.array(argument))
    np.testing.assert_array_equal(x, rows(count))
    for got, wanted in zip(results, getattr(programs, name.lower())(W, x, argument), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("name", CASES)
def test_one_build_follows_each_call(name, pipeline):
    instance = built(name, pipeline).bind([W], 2)
    for case in CASES[name]:
        check(instance, name, *case)


@pytest.mark.parametrize("seed", [1, 4])
def test_random_branches_and_loops_match_numpy(seed, monkeypatch):
    monkeypatch.setattr(interpreter, "_INTERPRETED_STEPS", 1)
    program = Program(seed)
    executable = compiled(program.text, CompileOptions())
    assert not any(kernel.plain_loops for kernel in executable.kernels)
    check_program(program, executable.bind([], 1))


@pytest.mark.parametrize("name", ["BRANCH", "NESTED", "ROW_BY_ROW", "FIRST_ROWS"])
def test_every_stage_has_tuned_kernels_and_packed_weights(name):
    executable = built(name)
    assert not any(kernel.plain_loops for kernel in executable.kernels)
    products = [s for s in executable.manifest.stages if "contraction" in [k.kind for k in s.kernels]]
    assert products
    for stage in products:
        assert stage.preparation_kernels
        assert not stage.copied_weights


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_failed_check_ends_a_loop_that_would_never_end(pipeline):
    instance = built("CHASE", pipeline).bind([], 2)
    with pytest.raises(TorchKilnError, match="link 77 is not below 5"):
        instance(np.array([0, 2, 77, 0, 0]), np.array([1]))
    assert instance(np.array([0, 2, 4, 0, 3]), np.array([1]))[0] == 0


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_a_check_on_a_position_stops_the_call_before_it_is_used(pipeline):
    instance = built("ROW_BY_ROW", pipeline).bind([W], 1)
    with pytest.raises(TorchKilnError, match="row 1000000000 is not among 5"):
        instance(rows(5), np.array([10**9, 10**10]))
    with pytest.raises(TorchKilnError, match="row 50 is not among 50"):
        instance(rows(50), np.array([1, 10**10]))
    check(instance, "ROW_BY_ROW", 5, [1, 5])


@pytest.mark.parametrize(
    ("count", "words"), [(-1, "would be -1"), (2**32, "not fit in memory"), (2**23, "not that much memory")]
)
def test_a_size_that_cannot_be_is_an_error(count, words):
    instance = built("FIRST_ROWS").bind([W], 1)
    with pytest.raises(TorchKilnError, match=words):
        instance(rows(3), np.array(count))
    check(instance, "FIRST_ROWS", 3, 2)


@pytest.mark.parametrize("count", [-1, 2**32, 2**23])
def test_plain_loops_refuse_such_sizes_too(count):
    with pytest.raises(TorchKilnError, match="negative size, or not fit in memory"):
        built("FIRST_ROWS", "reference").bind([W], 1)(rows(3), np.array(count))


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_failed_calls_leave_no_memory_behind(pipeline):
    instance, x = built("ROW_BY_ROW", pipeline).bind([W], 1), rows(20_000)

    def resident_after_failures(count):
        for _ in range(count):
            with pytest.raises(TorchKilnError):
                instance(x, np.array([19_999, 20_001]))
        return psutil.Process().memory_info().rss

    before = resident_after_failures(3)
    assert resident_after_failures(40) - before < 10 * x.nbytes


def test_a_loop_that_sets_one_row_at_a_time_does_not_copy_the_others(monkeypatch):
    copies = []
    monkeypatch.setattr(interpreter, "copy_of", lambda *block: copies.append(block) or copy_of(*block))
    profile = built("ROW_BY_ROW").bind([W], 1).profile(rows(1000), np.array([1, 1000]))
    assert sum(row.bytes for row in profile) < 40 * rows(1000).nbytes
    assert 0 < len(copies) <= 25  # one for each call that the profile makes


def test_a_long_loop_of_small_steps_leaves_python():
    instance, events = built("ROW_BY_ROW").bind([W], 1), []
    check(instance, "ROW_BY_ROW", 2000, [1, 2000])
    sys.setprofile(lambda *event: events.append(event))
    try:
        instance(rows(2000), np.array([1, 2000]))
    finally:
        sys.setprofile(None)
    assert len(events) < 2000


def test_an_endless_loop_can_be_interrupted(request):
    # A shell's background job ignores SIGINT, and this test would then never end.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    instance = built("CHASE").bind([], 1)
    threading.Timer(0.1, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        instance(np.array([0, 2, 1, 0, 0]), np.array([1]))
    assert instance(np.array([0, 2, 4, 0, 3]), np.array([1]))[0] == 0


def test_callers_with_different_paths_and_sizes_run_at_once():
    instance = built("NESTED").bind([W], 2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: check(instance, "NESTED", n % 7 + 1, n % 5), range(60)))


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("name", CASES)
def test_stored_code_and_packed_weights_run_again(name, pipeline):
    loaded = Executable.from_bytes(built(name, pipeline).to_bytes())
    assert loaded.manifest == built(name, pipeline).manifest
    check(loaded.restore(built(name, pipeline).bind([W], 1).packed(), 2), name, *CASES[name][1])


def test_a_profile_adds_up_the_steps_of_a_loop_and_leaves_out_a_branch_not_taken():
    def products(name, argument):
        profile = built(name).bind([W], 2).profile(rows(4), np.array(argument))
        assert [row.kernel for row in profile] == list(built(name).kernels)
        return [row for row in profile if row.kernel.kind == "contraction"]

    assert [row.seconds > 0 for row in products("BRANCH", False)] == [False, True]
    assert products("NESTED", 2)[0].flops == 2 * products("NESTED", 1)[0].flops > 0


def test_a_trace_shows_the_branch_taken():
    given = "tensor<3x24xf32>"
    static = programs.BRANCH.replace(programs.X, f"%given: {given}")
    static = static.replace("%c0 =", f"%x = tensor.cast %given : {given} to {programs.ROWS}\n%c0 =")
    steps = compiled(static, CompileOptions()).bind([W], 1).trace(rows(3), np.array(True))
    values = {node: value for _, stored in steps for node, value in stored.items()}
    assert values.keys() == {"then"}
    np.testing.assert_allclose(values["then"], programs.branch(W, rows(3), True)[0], atol=1e-5)


def test_packed_weights_go_with_their_instance():
    instance = built("NESTED").bind([W], 1)
    check(instance, "NESTED", 3, 2)
    blocks = list(map(weakref.ref, instance.packed()))
    gc.disable()
    try:
        del instance
        assert not any(block() is not None for block in blocks)
    finally:
        gc.enable()


@pytest.mark.parametrize(("layout", "code"), [(0, "bad_artifact"), (2, "newer_version")])
def test_code_of_an_unknown_layout_is_refused(layout, code):
    stored = dataclasses.replace(built("EITHER"), layout=layout).to_bytes()
    with pytest.raises(TorchKilnError, match=f"has layout {layout}") as raised:
        Executable.from_bytes(stored)
    assert raised.value.code == code


def test_stored_code_keeps_the_calling_convention_of_its_layout(monkeypatch):
    monkeypatch.setitem(_LAYOUTS, 2, lambda *_: pytest.fail("called by the wrong convention"))
    old = Executable.from_bytes(built("EITHER").to_bytes())
    check(old.bind([W], 1), "EITHER", 3, True)
    with pytest.raises(pytest.fail.Exception, match="wrong convention"):
        Executable.from_bytes(dataclasses.replace(old, layout=2).to_bytes()).bind([W], 1)


def test_a_loop_over_single_elements_is_one_kernel():
    executable = compiled(programs.COUNT_DOWN, CompileOptions())
    assert executable.manifest.convention == "frame"
    assert sum(kernel.plain_loops for kernel in executable.kernels) == 1
    assert executable.bind([], 1)(np.zeros(4, np.int64))[0].tolist() == [4, 3, 2, 1]

"""The calling convention: checks, weights, threads and memory."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from tests.backend.builds import Lowered, compiled
from torchkiln import TorchKilnError
from torchkiln.backend import mlir, peak
from torchkiln.backend.options import PIPELINES, CompileOptions
from torchkiln.backend.target import find_target

ADD = """
func.func @main(%a: tensor<?x4xf32> {torchkiln.dims = ["n", ""]},
                %b: tensor<?x4xf32> {torchkiln.dims = ["n", ""]})
    -> tensor<?x4xf32> {
  %sum = arith.addf %a, %b : tensor<?x4xf32>
  return %sum : tensor<?x4xf32>
}"""
FIRST_ELEMENTS = """
func.func @main(%x: tensor<5xf32>, %count: tensor<i64>) -> tensor<?xf32> {
  %wide = tensor.extract %count[] : tensor<i64>
  %size = arith.index_cast %wide : i64 to index
  %part = tensor.extract_slice %x[0] [%size] [1] : tensor<5xf32> to tensor<?xf32>
  %negated = arith.negf %part : tensor<?xf32>
  return %negated : tensor<?xf32>
}"""


def ones(*shape):
    return np.ones(shape, np.float32)


@pytest.fixture(scope="module")
def network():
    layers = nn.Linear(128, 256), nn.GELU(), nn.LayerNorm(256), nn.Linear(256, 64)
    lowered = Lowered(nn.Sequential(*layers), [torch.randn(96, 128)])
    return lowered, lowered.build()


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_wrong_sizes_are_named_and_leave_the_instance_usable(pipeline):
    instance = compiled(ADD, CompileOptions(pipeline)).bind([], 1)
    with pytest.raises(TorchKilnError, match=r"is 3, but .* is 5"):
        instance(ones(3, 4), ones(5, 4))
    with pytest.raises(TorchKilnError, match=r"\[\?, 4\], but it has \[3, 2\]"):
        instance(ones(3, 2), ones(3, 2))
    np.testing.assert_array_equal(instance(ones(3, 4), ones(3, 4))[0], 2 * ones(3, 4))


def test_sizes_that_the_signature_does_not_tie_are_checked_by_the_code():
    instance = compiled(ADD.replace('"n"', '""'), CompileOptions()).bind([], 1)
    with pytest.raises(TorchKilnError, match="one is 3 and the other 5"):
        instance(ones(3, 4), ones(5, 4))


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_an_index_out_of_range_is_an_error_naming_it(pipeline):
    table = nn.Embedding(7, 3)
    lowered = Lowered(table, [torch.tensor([0, 6])])
    instance = lowered.build(pipeline).bind(lowered.weights, 1)
    with pytest.raises(TorchKilnError, match=r"9000000000.* 7"):
        instance(np.array([1, 9_000_000_000]))
    np.testing.assert_array_equal(instance(np.array([1, 6]))[0], table.weight.detach()[[1, 6]])


def test_a_size_that_depends_on_data_runs_on_tuned_kernels():
    executable = compiled(FIRST_ELEMENTS, CompileOptions())
    assert not any(kernel.plain_loops for kernel in executable.kernels)
    np.testing.assert_array_equal(executable.bind([], 1)(ones(5), np.array(3))[0], -ones(3))


def test_tuned_code_allocates_nothing_and_calls_no_library_for_arithmetic(network):
    module = mlir.parse(network[1].ir("llvm"))
    functions = mlir.functions(module)
    external = {name for name, function in functions.items() if len(function.regions[0].blocks) == 0}
    assert external == {"clock_gettime", "sched_yield", "syscall"}


def test_weights_are_a_snapshot(network):
    lowered, executable = network
    weights = [weight.copy() for weight in lowered.weights]
    instance = executable.bind(weights, 1)
    before = instance(ones(96, 128))[0]
    for weight in weights:
        weight.fill(0)
    np.testing.assert_array_equal(instance(ones(96, 128))[0], before)


def test_concurrent_callers_and_any_thread_count_get_the_same_bits(network):
    lowered, executable = network
    inputs = np.random.default_rng(0).standard_normal((24, 96, 128), np.float32)
    alone = executable.bind(lowered.weights, 1)
    expected = [alone(x)[0] for x in inputs]
    for threads in (2, 5):
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(executable.bind(lowered.weights, threads), inputs))
        np.testing.assert_array_equal([result for (result,) in results], expected)


def test_code_tuned_for_other_thread_counts_gives_the_same_bits(network):
    lowered, _ = network
    x = torch.randn(96, 128)
    one, many = (lowered.build(threads=threads) for threads in (1, 48))
    assert one.object_code != many.object_code
    np.testing.assert_array_equal(lowered.run(one, [x]), lowered.run(many, [x]))


def test_the_profile_counts_each_kernels_work(network):
    lowered, executable = network
    profile = executable.bind(lowered.weights, 2).profile(ones(96, 128))
    assert [row.kernel for row in profile] == list(executable.kernels)
    assert all(row.seconds > 0 and row.bytes > 0 for row in profile)
    assert sum(row.flops for row in profile) == pytest.approx(2 * 96 * 256 * (128 + 64), rel=0.05)


def test_the_peak_is_the_work_that_its_loops_do_over_their_time(monkeypatch):
    target, count = find_target(), 50
    multiply, stream = peak._compile_loops(target)

    def additions_in_a_step(loop):
        """Each adds one to a sum that is stored at the end."""
        memory = ones(100_000)
        loop(memory.ctypes.data, count)
        return (memory - 1).sum() / count

    # A machine that does 30 GFLOP/s, and reads 7 GB/s.
    seconds = 2 * additions_in_a_step(multiply) / 30e9, 4 * additions_in_a_step(stream) / 7e9
    elapsed = []
    loops = [lambda _, steps, each=each: elapsed.append(steps * float(each)) for each in seconds]
    monkeypatch.setattr(peak, "_compile_loops", lambda _: loops)
    monkeypatch.setattr(peak, "time", SimpleNamespace(perf_counter=lambda: sum(elapsed)))
    measured = peak.measure_peak(1)
    assert (measured.gflops, measured.gigabytes_per_second) == pytest.approx((30, 7))


def test_compiled_code_loads_with_neither_torch_nor_torch_mlir(tmp_path):
    (tmp_path / "code").write_bytes(compiled(ADD, CompileOptions()).to_bytes())
    script = """
import pathlib, sys
sys.modules["torch"] = sys.modules["torch_mlir"] = None
import numpy as np
from torchkiln.backend.runtime.executable import Executable
instance = Executable.from_bytes(pathlib.Path("code").read_bytes()).bind([], 2)
print(instance(*[np.ones((100_000, 4), np.float32)] * 2)[0].sum())
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == "800000.0", done.stderr

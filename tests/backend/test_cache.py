import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from torchkiln.backend.compiler import compile_module
from torchkiln.backend.native.cache import DiskCache
from torchkiln.backend.options import PIPELINES, CompileOptions

SCALE = """
func.func @main(%w: tensor<3xf32> {torchkiln.weight}, %x: tensor<3xf32>) -> tensor<3xf32> {
  %y = arith.mulf %w, %x : tensor<3xf32>
  return %y : tensor<3xf32>
}"""


CALLS = """
func.func private @twice(%x: tensor<3xf32>) -> tensor<3xf32> {
  %y = arith.addf %x, %x : tensor<3xf32>
  return %y : tensor<3xf32>
}
func.func @main(%w: tensor<3xf32> {torchkiln.weight}, %x: tensor<3xf32>) -> tensor<3xf32> {
  %y = func.call @twice(%x) : (tensor<3xf32>) -> tensor<3xf32> loc("doubled")
  return %y : tensor<3xf32>
}"""


def scaled(executable, weight):
    return executable.bind([np.full(3, weight, np.float32)], 1)(np.arange(3, dtype=np.float32))[0].tolist()


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_cached_code_serves_other_weights(tmp_path, pipeline):
    first, second = (compile_module(SCALE, CompileOptions(pipeline, cache_dir=tmp_path)) for _ in range(2))
    assert (first.cached, second.cached) == (False, True)
    assert (scaled(first, 2), scaled(second, 3)) == ([0, 2, 4], [0, 3, 6])
    assert second.ir("linalg") == first.ir("linalg")


def test_a_program_left_to_scalar_loops_says_why_even_from_the_cache(tmp_path):
    first, second = (compile_module(CALLS, CompileOptions(cache_dir=tmp_path)) for _ in range(2))
    (note,) = first.notes
    assert "scalar loops" in note
    assert "a call to another function (at doubled)" in note
    assert (second.cached, second.notes, second.texts.keys()) == (True, first.notes, first.texts.keys())
    assert scaled(second, 1) == [0, 2, 4]
    assert compile_module(CALLS, CompileOptions("reference")).notes == ()
    assert compile_module(SCALE, CompileOptions()).notes == ()


def test_the_key_covers_graph_pipeline_target_threads_and_optimisations(tmp_path):
    compile_module(SCALE, CompileOptions(cache_dir=tmp_path))
    assert not compile_module(SCALE.replace("mulf", "addf"), CompileOptions(cache_dir=tmp_path)).cached
    for change in (
        {"pipeline": "reference"},
        {"target": "portable"},
        {"disabled": frozenset({"vectorise"})},
        {"threads": len(os.sched_getaffinity(0)) + 1},
    ):
        assert not compile_module(SCALE, CompileOptions(cache_dir=tmp_path, **change)).cached


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]]
)
def test_a_damaged_entry_is_compiled_again(tmp_path, damage):
    options = CompileOptions(cache_dir=tmp_path)
    compile_module(SCALE, options)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    again = compile_module(SCALE, options)
    assert not again.cached
    assert scaled(again, 2) == [0, 2, 4]
    assert compile_module(SCALE, options).cached


def test_the_least_recently_used_entries_go_first(tmp_path):
    cache = DiskCache(tmp_path, limit_bytes=2500)
    for key in "ab":
        cache.put(key, bytes(1000))
    for entry in tmp_path.iterdir():
        os.utime(entry, (0, 0))
    assert cache.get("a")
    cache.put("c", bytes(1000))
    assert [cache.get(key) is not None for key in "abc"] == [True, False, True]


def test_readers_never_see_half_of_a_write(tmp_path):
    def write_then_read(number):
        cache = DiskCache(tmp_path)
        cache.put("key", bytes([number]) * 200_000)
        return cache.get("key")

    with ThreadPoolExecutor(6) as pool:
        assert all(
            len(read) == 200_000 and len(set(read)) == 1 for read in pool.map(write_then_read, range(48))
        )


def test_a_cache_that_cannot_be_written_is_only_a_miss(tmp_path):
    (tmp_path / "file").touch()
    assert scaled(compile_module(SCALE, CompileOptions(cache_dir=tmp_path / "file" / "cache")), 1) == [
        0,
        1,
        2,
    ]

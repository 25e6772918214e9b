"""Which instruction computes a contraction, and how schedules follow the thread count."""

import dataclasses

import pytest
import torch
from torch.export import Dim

from tests.backend.builds import Lowered, assert_same
from tests.backend.loop_programs import Builder, exp, fixed_target, rewrite
from torchkiln.backend.loop_ir.contraction import Contraction, contraction_of
from torchkiln.backend.rewrites import chunks


def product(target, dtype, widen=lambda value: value):
    b = Builder(target)
    x, w = b.input(96, 40, dtype=dtype), b.weight(40, 64, dtype=dtype)
    program = rewrite(b.returning(b.sum([96, 64], [40], lambda i, j, k: (widen(x[i, k]), widen(w[k, j])))))
    return program.kernels[0].nests[0]


@pytest.mark.parametrize("dtype", ["f32", "f64", "f16", "bf16"])
@pytest.mark.parametrize(("target", "name"), [("avx512", "fma"), ("avx2", "fma"), ("portable", "mul-add")])
def test_the_target_chooses_the_instruction(target, name, dtype):
    nest = product(fixed_target(target), dtype)
    assert (nest.kind, nest.instruction.name, nest.instruction.accumulator_type) == (
        "contraction",
        name,
        dtype,
    )


def test_a_contraction_that_no_instruction_fits_is_an_ordinary_reduction():
    nest = product(fixed_target(), "i64")
    assert contraction_of(nest).accumulator_type == "i64"
    assert (nest.kind, nest.instruction) == ("reduction", None)


def test_a_product_of_two_weights_added_to_an_input_stays_a_contraction():
    b = Builder()
    x, result = b.input(16), b.matmul(b.weight(8, 20), b.weight(20, 16))
    (nest,) = b.program.nests
    start = x[nest.loops[1].index]
    reductions = Contraction(contraction_of(nest).factors, start).reductions
    b.program.nests = [dataclasses.replace(nest, reductions=reductions)]
    assert rewrite(b.returning(result)).kernels[0].nests[0].kind == "contraction"


def test_more_threads_get_smaller_tasks():
    one, many = (product(fixed_target(threads=threads), "f32").schedule for threads in (1, 32))
    assert many.tiles * many.panels < one.tiles * one.panels


def test_the_thread_count_does_not_change_the_order_of_a_sum(monkeypatch):
    def schedule_of_sum(threads):
        b = Builder(fixed_target(threads=threads))
        x = b.input(2, 7)
        powers = b.map([2, 7], lambda i, j: exp(x[i, j]))
        program = b.returning(b.sum([2], [7], lambda i, r: powers[i, r]))
        rewrite(program, "choose-layouts", "form-kernels", "fuse-chunks", "vectorise")
        return type(program.kernels[-1].nests[-1].schedule)

    assert schedule_of_sum(1) == schedule_of_sum(64)
    # With a chunk for each row, the sum would be split over lanes.
    monkeypatch.setattr(chunks, "rounds_alike", lambda *_: True)
    assert schedule_of_sum(1) != schedule_of_sum(64)


def test_one_row_packs_large_weights_as_many_rows_do():
    def panel(rows):
        b = Builder(fixed_target("avx512"))
        return (
            rewrite(b.returning(b.matmul(b.input(rows, 576), b.weight(576, 576)))).kernels[0].nests[0].panel
        )

    assert panel(1) == panel(2) == panel(840)


@pytest.mark.parametrize("columns", [192, 576, 1536])
def test_two_threads_get_equal_shares_of_one_row(columns):
    b = Builder(fixed_target("avx512"))
    program = rewrite(b.returning(b.matmul(b.input(1, 576), b.weight(576, columns))))
    skinny = program.kernels[0].nests[0].schedule.skinny
    assert skinny.read_ahead and columns % (2 * skinny.panel.width) == 0


@pytest.mark.parametrize("dynamic", [None, ({2: Dim.DYNAMIC, 3: Dim.DYNAMIC},)], ids=["static", "dynamic"])
def test_a_result_with_its_channels_first_is_not_scattered(dynamic):
    torch.manual_seed(0)
    model, x = torch.nn.Conv2d(16, 24, 5, padding=2).requires_grad_(False), torch.randn(1, 16, 15, 17)
    lowered = Lowered(model, [x], dynamic)
    executable = lowered.build(disabled=["fuse-chunks"])
    assert [kernel.kind for kernel in executable.kernels] == ["transpose", "contraction", "transpose"]
    assert_same(lowered.run(executable, [x]), [model(x)])

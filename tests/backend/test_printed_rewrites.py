"""What each rewrite does to a small program, as a diff of the printed loop IR.

Each case builds a program. Its docstring is the diff: `-` for a line before the rewrite, `+` for one after.
"""

import difflib
import textwrap

import pytest

from tests.backend.loop_programs import STEPS, Builder, add, exp, multiply, rewrite
from torchkiln.backend.loop_ir.buffer import Border
from torchkiln.backend.loop_ir.expr import apply, compare, constant
from torchkiln.backend.loop_ir.index import ONE, Var
from torchkiln.backend.loop_ir.printer import Printer
from torchkiln.backend.loop_ir.program import Nest, RunTimeCheck, Store

CASES = []


def case(step, after=(), only=("",)):
    """`after` names the steps that must come first, and `only` the starts of the lines to show."""

    def register(build):
        CASES.append(pytest.param(step, after, only, build, id=step))
        return build

    return register


def diff(step, after, only, build):
    builder, printer = Builder(), Printer()
    program = builder.returning(build(builder))

    def printed():
        text = "\n".join(paragraph.text for paragraph in printer.paragraphs(program)[1:])
        lines = text.replace("// no node (", "// (").splitlines()
        return [line for line in lines if line.strip().startswith(only) and line.strip() != "// no node"]

    for name in after:
        rewrite(program, name)
    before = printed()
    rewrite(program, step)
    return "\n".join(line for line in difflib.ndiff(before, printed()) if not line.startswith("?"))


@case("fold-views")
def a_transpose_becomes_the_indices_of_its_reader(b):
    """
      // On each call
    - t0: f32[3, 2]
    - for i0 < 3, i1 < 2:
    -   t0[i0, i1] = input0[i1, i0]
      result0: f32[3, 2]
      for i0 < 3, i1 < 2:
    -   result0[i0, i1] = exp(t0[i0, i1])
    +   result0[i0, i1] = exp(input0[i1, i0])
    """
    x = b.input(2, 3)
    view = b.map([3, 2], lambda i, j: x[j, i])
    return b.map([3, 2], lambda i, j: exp(view[i, j]))


@case("drop-unread")
def a_nest_that_nothing_reads_is_removed(b):
    """
      // On each call
    - t0: f32[4]
    - for i0 < 4:
    -   t0[i0] = exp(input0[i0])
      result0: f32[4]
      for i0 < 4:
        result0[i0] = input0[i0] + input0[i0]
    """
    x = b.input(4)
    b.map([4], lambda i: exp(x[i]))
    return b.map([4], lambda i: add(x[i], x[i]))


@case("share-borders")
def a_producer_writes_into_the_padded_buffer(b):
    """
      // On each call
    - t0: f32[4]
    + t0: f32[4], bordered by [1] and [1] of 0.0
      for i0 < 4:
        t0[i0] = exp(input0[i0])
    - t1: f32[4], bordered by [1] and [1] of 0.0
    - for i0 < 4:
    -   t1[i0] = t0[i0]
      result0: f32[4]
      for i0 < 4:
        acc0 = 0
        for r0 < 3:
    -     acc0 = acc0 + t1[i0 + r0 - 1]
    +     acc0 = acc0 + t0[i0 + r0 - 1]
        result0[i0] = acc0
    """
    x = b.input(4)
    source = b.map([4], lambda i: exp(x[i]))
    padded = b.map([4], lambda i: source[i])
    padded.border = Border((ONE,), (ONE,), 0.0)
    return b.sum([4], [3], lambda i, r: padded[i + r - 1])


@case("find-constants")
def what_reads_only_weights_is_constant(b):
    """
      // On each call
    - t0: f32[4]
    + t0: f32[4], constant
      for i0 < 4:
        t0[i0] = exp(weight0[i0])
      t1: f32[4]
      for i0 < 4:
        t1[i0] = input0[i0] * t0[i0]
      result0: f32[4]
      for i0 < 4:
        result0[i0] = exp(t1[i0])
    """
    x, w = b.input(4), b.weight(4)
    scale = b.map([4], lambda i: exp(w[i]))
    scaled = b.map([4], lambda i: multiply(x[i], scale[i]))
    return b.map([4], lambda i: exp(scaled[i]))


@case("fuse-elementwise")
def a_producer_moves_into_its_reader_unless_it_would_run_twice(b):
    """
      // On each call
    - t0: f32[4]
    - for i0 < 4:
    -   t0[i0] = exp(input0[i0])
      t1: f32[4]
      for i0 < 4:
    -   t1[i0] = t0[i0] + input0[i0]
    +   t1[i0] = exp(input0[i0]) + input0[i0]
      result0: f32[3, 4]
      for i0 < 3, i1 < 4:
        result0[i0, i1] = exp(t1[i1])
    """
    x = b.input(4)
    once = b.map([4], lambda i: exp(x[i]))
    reused = b.map([4], lambda i: add(once[i], x[i]))
    return b.map([3, 4], lambda i, j: exp(reused[j]))


@case("fuse-epilogues")
def elementwise_work_joins_the_reduction_before_it(b):
    """
      // On each call
    - t0: f32[4]
    + result0: f32[4]
      for i0 < 4:
        acc0 = 0
        for r0 < 8:
          acc0 = acc0 + input0[i0, r0]
    -   t0[i0] = acc0
    - result0: f32[4]
    - for i0 < 4:
    -   result0[i0] = exp(t0[i0])
    +   result0[i0] = exp(acc0)
    """
    x = b.input(4, 8)
    total = b.sum([4], [8], lambda i, r: x[i, r])
    return b.map([4], lambda i: exp(total[i]))


@case("forward-copies")
def a_call_works_on_the_input_and_the_result(b):
    """
      // On each call
    - t0: f32[6]
    - for i0 < 6:
    -   t0[i0] = input0[(i0 // 3), - 3*(i0 // 3) + i0]
    - t1: f32[6]
    - call sort(t0, t1)
      result0: f32[2, 3]
    + call sort(input0, result0)
    - for i0 < 2, i1 < 3:
    -   result0[i0, i1] = t1[3*i0 + i1]
    """
    x = b.input(2, 3)
    ordered = b.call("sort", b.map([6], lambda i: x[i // 3, i % 3]))
    return b.map([2, 3], lambda i, j: ordered[i * 3 + j])


@case("prepare-dots", only=("t", "acc0 = acc0"))
def bytes_are_widened_where_they_are_multiplied(b):
    """
    - t0: i32[6, 8]
    + t2: i16[6, 8]
    -   t0[i0, i1] = extui(input0[i0, i1])
    +   t2[i0, i1] = extui(input0[i0, i1])
    +     acc0 = acc0 + (extsi(t2[i0, r0]) * extsi(extsi(weight0[r0, i1])))
    - t1: i32[8, 32]
    -   t1[i0, i1] = extsi(weight0[i0, i1])
    -     acc0 = acc0 + (t0[i0, r0] * t1[r0, i1])
    """
    x, w = b.input(6, 8, dtype="i8"), b.weight(8, 32, dtype="i8")
    wide_x = b.map([6, 8], lambda i, k: apply("arith.extui", x[i, k], dtype="i32"))
    return b.matmul(wide_x, b.map([8, 32], lambda k, j: apply("arith.extsi", w[k, j], dtype="i32")))


@case("keep-weights-narrow", after=("find-constants",), only=("t", "acc0 = acc0"))
def weights_are_widened_where_they_are_multiplied(b):
    """
    - t0: f32[8, 32], constant
    -   t0[i0, i1] = extf(weight0[i0, i1])
    -     acc0 = acc0 + (input0[i0, r0] * t0[r0, i1])
    +     acc0 = acc0 + (input0[i0, r0] * extf(weight0[r0, i1]))
    """
    x, w = b.input(6, 8), b.weight(8, 32, dtype="f16")
    return b.matmul(x, b.map([8, 32], lambda k, j: apply("arith.extf", w[k, j], dtype="f32")))


@case("simplify-roundings", only=("v", "result0["))
def a_clamped_float_is_rounded_by_an_addition(b):
    """
    -   result0[i0] = trunci(fptosi(minimumf(maximumf(roundeven(input0[i0]), 0), 255)))
    +   result0[i0] = trunci(bitcast(minimumf(maximumf(input0[i0], 0), 255) + 12582912))
    """
    x = b.input(4)

    def level(i):
        above = apply("arith.maximumf", apply("math.roundeven", x[i]), constant("f32", 0))
        whole = apply("arith.fptosi", apply("arith.minimumf", above, constant("f32", 255)), dtype="i64")
        return apply("arith.trunci", whole, dtype="i8")

    return b.map([4], level)


@case("screen-checks")
def a_long_check_runs_only_if_a_reduction_finds_a_failure(b):
    """
      // On each call
    + t0: i1[]
    + acc0 = 1
    + for r0 < 5000:
    +   acc0 = andi(acc0, cmpi.sge(input0[r0], 0))
    + t0[] = acc0
    + only if cmpi.eq(t0[], 0)
      for i0 < 5000:
        check cmpi.sge(input0[i0], 0)  // {0} is negative
      result0: i64[]
      result0[] = input0[0]
    """
    x, position = b.input(5000, dtype="i64"), Var(5000)
    value = x[position.index]
    check = RunTimeCheck(compare("sge", value, constant("i64", 0)), (value, value), "{0} is negative")
    b.program.nests.append(Nest((position,), check=check))
    return b.map([], lambda: x[0])


@case("split-long-reductions", after=["choose-layouts"])
def a_sum_of_everything_is_made_in_parts(b):
    """
      // On each call
    + t0: f32[24]
    + for i0 < 24:
    +   acc0 = -0
    +   for r0 < 4096:
    +     acc0 = acc0 + input0[4096*i0 + r0]
    +   t0[i0] = acc0
    + t1: f32[1]
    + acc0 = 0
    + for r0 < 1696:
    +   acc0 = acc0 + input0[r0 + 98304]
    + t1[0] = acc0
      result0: f32[]
    - acc0 = 0
    + acc0 = t1[0]
    - for r0 < 100000:
    + for r0 < 24:
    -   acc0 = acc0 + input0[r0]
    +   acc0 = acc0 + t0[r0]
      result0[0] = acc0
    """
    x = b.input(100_000)
    return b.sum([], [100_000], lambda r: x[r])


@case("fold-scales", after=["fuse-epilogues"])
def a_scale_and_a_shift_go_into_the_weights_and_the_initial_value(b):
    """
      // On each call
      result0: f32[2, 4]
      for i0 < 2, i1 < 4:
    -   acc0 = 0
    +   acc0 = (0 * weight1[i1]) + weight2[i1]
        for r0 < 3:
    -     acc0 = acc0 + (input0[i0, r0] * weight0[r0, i1])
    +     acc0 = acc0 + (input0[i0, r0] * (weight0[r0, i1] * weight1[i1]))
    -   result0[i0, i1] = (acc0 * weight1[i1]) + weight2[i1]
    +   result0[i0, i1] = acc0
    """
    product, scale, shift = b.matmul(b.input(2, 3), b.weight(3, 4)), b.weight(4), b.weight(4)
    return b.map([2, 4], lambda i, j: add(multiply(product[i, j], scale[j]), shift[j]))


@case("winograd", only=("for", "only if", "//"))
def a_convolution_becomes_three_transforms_a_product_and_a_fallback(b):
    """
      // On each call
    + // (winograd)
    + for i0 < 32, i1 < 32:
    + // (winograd)
    + for i0 < 12, i1 < 12, i2 < 32:
    + for i0 < 16, i1 < 12, i2 < 12, i3 < 32:
    +   for r0 < 32:
    + // (winograd)
    + for i0 < 12, i1 < 12, i2 < 32:
    + // (fallback)
    + only if t0[]
      for i0 < 32, i1 < 24, i2 < 24:
        for r0 < 32, r1 < 3, r2 < 3:
    + for i0 < 32, i1 < 24, i2 < 24:
    """
    x, w = b.input(32, 26, 26), b.weight(32, 32, 3, 3)
    return b.sum([32, 24, 24], [32, 3, 3], lambda f, i, j, c, p, q: (x[c, i + p, j + q], w[f, c, p, q]))


@case("split-long-contractions")
def a_long_sum_of_products_is_made_in_parts(b):
    """
      // On each call
    + t0: f32[2, 64, 8]
    + for i0 < 2, i1 < 64, i2 < 8:
    +   acc0 = 0
    +   for r0 < 1024:
    +     acc0 = acc0 + (input0[i1, 1024*i0 + r0] * weight0[1024*i0 + r0, i2])
    +   t0[i0, i1, i2] = acc0
      result0: f32[64, 8]
      for i0 < 64, i1 < 8:
    +   result0[i0, i1] = (0 + t0[0, i0, i1]) + t0[1, i0, i1]
    -   acc0 = 0
    -   for r0 < 2048:
    -     acc0 = acc0 + (input0[i0, r0] * weight0[r0, i1])
    -   result0[i0, i1] = acc0
    """
    return b.matmul(b.input(64, 2048), b.weight(2048, 8))


@case("split-off-preparation", after=["find-constants"])
def constant_nests_run_once(b):
    """
    - // On each call
    + // Once for a set of weights
      t0: f32[4], constant
      for i0 < 4:
        t0[i0] = exp(weight0[i0])
    + // On each call
      result0: f32[4]
      for i0 < 4:
        result0[i0] = input0[i0] * t0[i0]
    """
    x, w = b.input(4), b.weight(4)
    scale = b.map([4], lambda i: exp(w[i]))
    return b.map([4], lambda i: multiply(x[i], scale[i]))


@case("choose-layouts")
def a_temporary_follows_its_input_and_contiguous_loops_merge(b):
    """
      // On each call
    - t0: f32[3, 2]
    - for i0 < 3, i1 < 2:
    + t0: f32[3, 2], axes stored in the order [1, 0]
    + for i0 < 6:
    -   t0[i0, i1] = exp(input0[i1, i0])
    +   t0[i0] = exp(input0[i0])
      result0: f32[2, 3]
    - for i0 < 2, i1 < 3:
    + for i0 < 6:
    -   result0[i0, i1] = exp(t0[i1, i0])
    +   result0[i0] = exp(t0[i0])
    """
    x = b.input(2, 3)
    transposed = b.map([3, 2], lambda i, j: exp(x[j, i]))
    return b.map([2, 3], lambda i, j: exp(transposed[j, i]))


@case("pack-operands", after=["choose-layouts"])
def a_weight_is_stored_panel_by_panel(b):
    """
    + // Once for a set of weights
    + // (pack)
    + t0: f32[160], constant
    + for i0 < 2, i1 < 5, i2 < 16:
    +   t0[80*i0 + 16*i1 + i2] = weight0[32*i1 + 16*i0 + i2]
      // On each call
      result0: f32[6, 32]
      for i0 < 6, i1 < 32:
        acc0 = 0
        for r0 < 5:
    -     acc0 = acc0 + (input0[5*i0 + r0] * weight0[32*r0 + i1])
    +     acc0 = acc0 + (input0[5*i0 + r0] * t0[64*(i1 // 16) + 16*r0 + i1])
        result0[32*i0 + i1] = acc0
    """
    return b.matmul(b.input(6, 5), b.weight(5, 32))


@case("unroll-pairs", after=["choose-layouts"])
def a_last_loop_of_two_steps_becomes_two_stores(b):
    """
      // On each call
      result0: f32[8, 2]
    - for i0 < 8, i1 < 2:
    + for i0 < 8:
    +   result0[2*i0] = input0[i0]
    -   result0[2*i0 + i1] = input0[8*i1 + i0]
    +   result0[2*i0 + 1] = input0[i0 + 8]
    """
    x = b.input(2, 8)
    return b.map([8, 2], lambda i, j: x[j, i])


@case("hoist-expressions", after=["choose-layouts"])
def a_constant_expression_becomes_a_table(b):
    """
    + // Once for a set of weights
    + t0: f32[4], constant
    + for i0 < 4:
    +   t0[i0] = exp(weight0[i0])
      // On each call
      result0: f32[4]
      for i0 < 4:
    -   result0[i0] = input0[i0] * exp(weight0[i0])
    +   result0[i0] = input0[i0] * t0[i0]
    """
    x, w = b.input(4), b.weight(4)
    return b.map([4], lambda i: multiply(x[i], exp(w[i])))


@case("form-kernels", after=["choose-layouts"])
def each_nest_becomes_a_kernel(b):
    """
      // On each call
    + kernel:
    - result0: f32[4]
    +   result0: f32[4]
    - for i0 < 4:
    +   for i0 < 4:
    -   result0[i0] = exp(input0[i0])
    +     result0[i0] = exp(input0[i0])
    """
    x = b.input(4)
    return b.map([4], lambda i: exp(x[i]))


@case("fuse-chunks", after=["choose-layouts", "form-kernels"])
def rows_pass_between_nests_in_scratch_memory(b):
    """
      // On each call
    - kernel:
    -   t0: f32[64, 1024]
    + kernel, for chunk < 16:
    +   t1: f32[4096], private to a thread
    -   for i0 < 65536:
    +   for i0 < 4096:
    -     t0[i0] = exp(input0[i0])
    +     t1[i0] = exp(input0[4096*chunk + i0])
    - kernel:
        result0: f32[64]
    -   for i0 < 64:
    +   for i0 < 4:
          acc0 = 0
          for r0 < 1024:
    -       acc0 = acc0 + t0[1024*i0 + r0]
    +       acc0 = acc0 + t1[1024*i0 + r0]
    -     result0[i0] = acc0
    +     result0[4*chunk + i0] = acc0
    """
    x = b.input(64, 1024)
    powers = b.map([64, 1024], lambda i, j: exp(x[i, j]))
    return b.sum([64], [1024], lambda i, r: powers[i, r])


@case("fill-borders", after=["choose-layouts", "form-kernels"])
def the_first_writer_fills_the_padding(b):
    """
      // On each call
      kernel:
    +   t0: f32[4], bordered by [1] and [1] of 0.0
    +   t0[0] = 0
    +   t0: f32[4], bordered by [1] and [1] of 0.0
    +   t0[5] = 0
        t0: f32[4], bordered by [1] and [1] of 0.0
        for i0 < 4:
          t0[i0 + 1] = exp(input0[i0])
      kernel:
        result0: f32[6]
        for i0 < 6:
          result0[i0] = t0[i0]
    """
    x = b.input(4)
    padded = b.map([4], lambda i: exp(x[i]))
    padded.border = Border((ONE,), (ONE,), 0.0)
    return b.map([6], lambda i: padded[i - 1])


@case("vectorise", after=["choose-layouts", "form-kernels"])
def each_nest_gets_the_first_schedule_that_matches(b):
    """
      // On each call
      kernel:
    +   // (contraction)
        t0: f32[6, 32]
    +   schedule: tiles of 6 rows by 2 x 8 lanes; a task is 1 tiles of 1 panels
        for i0 < 6, i1 < 32:
          acc0 = 0
          for r0 < 5:
            acc0 = acc0 + (input0[5*i0 + r0] * weight0[32*r0 + i1])
          t0[32*i0 + i1] = acc0
      kernel:
    +   // (reduction)
        result0: f32[6]
    +   schedule: 4 x 8 lanes along the reduction
        for i0 < 6:
          acc0 = 0
          for r0 < 32:
            acc0 = acc0 + t0[32*i0 + r0]
          result0[i0] = acc0
    """
    product = b.matmul(b.input(6, 5), b.weight(5, 32))
    return b.sum([6], [32], lambda i, r: product[i, r])


@case("assemble-results")
def a_concatenation_is_put_together_in_the_result(b):
    """
      // On each call
    - t0: f32[5]
    + result0: f32[5]
      for i0 < 2:
    -   t0[i0] = input0[i0]
    +   result0[i0] = input0[i0]
    - t0: f32[5]
    + result0: f32[5]
      for i0 < 3:
    -   t0[i0 + 2] = input1[i0]
    +   result0[i0 + 2] = input1[i0]
    - result0: f32[5]
    - for i0 < 5:
    -   result0[i0] = t0[i0]
    """
    joined = b.concatenate(b.input(2), b.input(3))
    return b.map([5], lambda i: joined[i])


@case("update-in-place")
def the_copy_comes_first_and_the_input_is_read_no_more(b):
    """
      // On each call
    + // (copy)
    - t0: f32[]
    - t0[] = input0[7] + input1[]
      result0: f32[8]
      for i0 < 8:
        result0[i0] = input0[i0]
    + t0: f32[]
    + t0[] = result0[7] + input1[]
      result0: f32[8]
      result0[7] = t0[]
    """
    cache, new = b.input(8), b.input()
    doubled = b.map([], lambda: add(cache[7], new[()]))
    result = b.map([8], lambda i: cache[i])
    b.program.nests.append(Nest((), (Store(result[7], doubled[()]),)))
    return result


@case("read-parts")
def a_reader_is_cut_where_the_parts_meet(b):
    """
      // On each call
    - t0: f32[24]
    + result0: f32[24]
      for i0 < 8:
    -   t0[i0] = input0[i0]
    +   result0[i0] = exp(input0[i0])
    - t0: f32[24]
    + result0: f32[24]
      for i0 < 16:
    -   t0[i0 + 8] = input1[i0]
    - result0: f32[24]
    - for i0 < 24:
    -   result0[i0] = exp(t0[i0])
    +   result0[i0 + 8] = exp(input1[i0])
    """
    joined = b.concatenate(b.input(8), b.input(16))
    return b.map([24], lambda i: exp(joined[i]))


@case("fuse-attention", only=("for", "acc0, ", "score", "value", "result"))
def a_softmax_between_two_products_becomes_one_nest(b):
    """
    - for i0 < 4, i1 < 6:
    -   for r0 < 8:
    - for i0 < 4:
    -   for r0 < 6:
    - for i0 < 4, i1 < 6:
    - for i0 < 4:
    -   for r0 < 6:
    - for i0 < 4, i1 < 6:
      result0: f32[4, 8]
      for i0 < 4, i1 < 8:
    -   for r0 < 6:
    -   result0[i0, i1] = acc0
    +   for r0 < 6:  // in blocks, with a running maximum
    +     score = acc0
    +     value = input2[r0, i1]
    +   acc0, acc1 = sum(exp(score - max(score)) * value), sum(exp(score - max(score)))
    +   result0[i0, i1] = select(cmpf.oeq(acc1, 0), nan, acc0 / acc1)
    """
    scores = b.matmul(b.input(4, 8), b.input(8, 6))
    maxima = b.row_maxima(scores)
    powers = b.map([4, 6], lambda i, j: exp(apply("arith.subf", scores[i, j], maxima[i])))
    totals = b.sum([4], [6], lambda i, j: powers[i, j])
    weights = b.map([4, 6], lambda i, j: apply("arith.divf", powers[i, j], totals[i]))
    return b.matmul(weights, b.input(6, 8))


@pytest.mark.parametrize(("step", "after", "only", "build"), CASES)
def test_rewrite(step, after, only, build):
    assert diff(step, after, only, build) == textwrap.dedent(build.__doc__).strip("\n")


def test_every_rewrite_has_a_case():
    assert {each.id for each in CASES} == set(STEPS)

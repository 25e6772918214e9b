"""The verifier catches a fault of each kind, planted in a program that is valid without it."""

from dataclasses import replace

import pytest

from tests.backend.builds import compiled
from tests.backend.loop_programs import Builder, add, exp, fixed_target, rewrite
from tests.backend.test_cache import SCALE
from torchkiln.backend.loop_ir.buffer import Buffer, Role
from torchkiln.backend.loop_ir.expr import accumulator, apply, compare, constant, index_value, load
from torchkiln.backend.loop_ir.index import ONE, Symbol, Var
from torchkiln.backend.loop_ir.program import Kernel, Nest, Recurrence, Reduction, RunTimeCheck, Store
from torchkiln.backend.loop_ir.schedule import Panel, VectorReduction
from torchkiln.backend.loop_ir.verifier import InvalidLoopIR, verify
from torchkiln.backend.options import CompileOptions
from torchkiln.backend.pipelines import tuned
from torchkiln.backend.steps import PipelineStep

FLOAT, INTEGER = constant("f32", 0), constant("i64", 1)


def layer():
    """exp(x @ w), as two nests."""
    b = Builder()
    product = b.matmul(b.input(6, 20), b.weight(20, 32))
    return b.returning(b.map([6, 32], lambda i, j: exp(product[i, j])))


def storing(nest, value=None, place=None):
    (store,) = nest.stores
    return replace(nest, stores=(Store(place or store.place, value or store.value),))


def reading(nest, *indices):
    return storing(nest, load(nest.reads[0], *indices))


def i(nest):
    return nest.loops[0].index


def j(nest):
    return nest.loops[1].index


# The nest to spoil (0 is the product, 1 the exponential), how, and what the verifier must say.
NEST_FAULTS = [
    (1, lambda n: reading(n, Var(6).index, j(n)), "used outside its loop"),
    (0, lambda n: storing(n, n.loads[0]), "used outside its loop"),
    (1, lambda n: replace(n, condition=compare("eq", index_value(i(n)), INTEGER)), "used outside its loop"),
    (1, lambda n: replace(n, loops=n.loops * 2), "bound by two loops"),
    (1, lambda n: replace(n, loops=(*n.loops, Var(i(n)))), "extent depends on another loop"),
    (1, lambda n: reading(n, Symbol("lost").index, j(n)), "size lost is not defined"),
    (1, lambda n: reading(n, i(n)), "has 1 indices, but needs 2"),
    (1, lambda n: reading(n, i(n) + 1, j(n)), "out of bounds"),
    (1, lambda n: reading(n, -i(n) + 4, j(n)), "out of bounds"),
    (1, lambda n: reading(n, j(n) // 5, i(n)), "out of bounds"),
    (1, lambda n: storing(n, place=load(n.writes[0], i(n), j(n) * 2)), "out of bounds"),
    (1, lambda n: storing(n, place=load(n.writes[0], i(n), ONE)), "all store to one place"),
    (1, lambda n: storing(n, INTEGER), "stored value is i64, but must be f32"),
    (1, lambda n: storing(n, add(INTEGER, FLOAT)), r"addf cannot make f32 of \(i64, f32\)"),
    (1, lambda n: storing(n, apply("arith.addi", FLOAT, FLOAT)), "addi cannot make"),
    (1, lambda n: storing(n, apply("math.exp", FLOAT, FLOAT)), "exp cannot make"),
    (1, lambda n: storing(n, apply("math.gamma", FLOAT)), "gamma cannot make"),
    (1, lambda n: storing(n, apply("arith.extf", INTEGER, dtype="f32")), "extf cannot make"),
    (1, lambda n: storing(n, apply("arith.select", INTEGER, FLOAT, FLOAT)), "select cannot make"),
    (1, lambda n: replace(n, condition=INTEGER), "condition is i64"),
    (1, lambda n: storing(n, accumulator("f32")), "no accumulator 0"),
    (0, lambda n: replace(n, reductions=(Reduction(FLOAT, INTEGER),)), "update is i64"),
    (0, lambda n: replace(n, reductions=(Reduction(accumulator("f32"), FLOAT),)), "before its reduction"),
    (0, lambda n: replace(n, reductions=()), "do not fit the reductions"),
    (1, lambda n: replace(n, stores=()), "exactly one of"),
    (1, lambda n: storing(n, load(Buffer("f32", ()))), "read before it is written"),
    (0, lambda n: storing(n, place=load(replace(n.writes[0], role=Role.INPUT), i(n), j(n))), "input, weight"),
    (
        0,
        lambda n: storing(n, place=load(replace(n.writes[0], role=Role.WEIGHT), i(n), j(n))),
        "input, weight",
    ),
    (0, lambda n: setattr(n.writes[0], "is_constant", True) or n, "made from one that is not constant"),
    (0, lambda n: setattr(n.writes[0], "order", (1, 1)) or n, "no permutation"),
]


@pytest.mark.parametrize(("position", "spoil", "words"), NEST_FAULTS)
def test_a_fault_in_a_nest(position, spoil, words):
    program = layer()
    verify(program)
    program.nests[position] = spoil(program.nests[position])
    with pytest.raises(InvalidLoopIR, match=words):
        verify(program)


def tiled(nest, **changes):
    return replace(nest, schedule=replace(nest.schedule, **changes))


SCHEDULE_FAULTS = [
    (lambda n: tiled(n, panel=Panel(16, 1)), "do not fit the target"),
    (lambda n: tiled(n, panel=Panel(8, 1)), "packed for"),
    (lambda n: tiled(n, row_loops=(1,)), "other than the vector loop"),
    (lambda n: tiled(n, short_rows=6), "no valid size"),
    (lambda n: tiled(n, unroll=3), "does not divide"),
    (lambda n: tiled(n, unrolled=2), "unrolled whole"),
    (lambda n: tiled(n, rows=100), "room on the stack"),
    (lambda n: replace(n, instruction=None), "come together"),
    (lambda n: replace(n, instruction=replace(n.instruction, features=("avx512f",))), "target lacks"),
    (lambda n: replace(n, instruction=replace(n.instruction, accumulator_type="f64")), "no contraction"),
    (lambda n: storing(n, place=load(n.writes[0], n.stores[0].place.indices[0] + 1)), "out of bounds"),
    (
        lambda n: replace(
            n,
            panel=None,
            instruction=None,
            schedule=VectorReduction(n.panel),
            reductions=(Reduction(FLOAT, exp(accumulator("f32"))),),
        ),
        "only an associative reduction",
    ),
]


@pytest.mark.parametrize(("spoil", "words"), SCHEDULE_FAULTS)
def test_a_fault_in_a_schedule(spoil, words):
    program = rewrite(layer())
    ((nest,),) = (kernel.nests for kernel in program.kernels)
    program.kernels = [Kernel((spoil(nest),))]
    with pytest.raises(InvalidLoopIR, match=words):
        verify(program)


MARKER = Nest((), marker=Recurrence(Symbol("step"), ONE, ()))
ON_DATA = RunTimeCheck(load(Buffer("i1", (), Role.INPUT)), (INTEGER, INTEGER), "")


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda p: p.nests.reverse(), "read before it is written"),
        (lambda p: p.nests.pop(), "result0 is never written"),
        (lambda p: p.nests.append(MARKER), "no end marker"),
        (lambda p: p.size_checks.append(ON_DATA), "reads memory"),
        (lambda p: p.kernels.append(Kernel(tuple(p.nests))), "needs a chunk or a recurrence"),
        (lambda p: setattr(p.nests[0].writes[0], "role", Role.SCRATCH), "read before it is written"),
        (lambda p: rewrite(p).prepare_kernels.clear() or p.prepare.clear(), "read before it is written"),
        (lambda p: rewrite(p).prepare_kernels.append(p.kernels[0]), "all the constant buffers"),
        (lambda p: setattr(rewrite(p), "target", fixed_target("portable")), "fit the target"),
    ],
)
def test_a_fault_in_a_program(spoil, words):
    program = layer()
    spoil(program)
    with pytest.raises(InvalidLoopIR, match=words):
        verify(program)


def test_the_tests_builds_name_the_rewrite_at_fault(monkeypatch):
    faulty = PipelineStep("reverse", lambda program: program.nests.reverse())
    monkeypatch.setattr(tuned, "OPTIMISE", (faulty, *tuned.OPTIMISE))
    with pytest.raises(InvalidLoopIR, match=r"(?s)After reverse: a buffer is read before.*result0\[i0\] ="):
        compiled(SCALE, CompileOptions())

"""Where PyTorch allows several results, each passes and every other one fails."""

import dataclasses
import math

import pytest
import torch

import torchkiln
from tests.models import Fn
from tests.torchkiln.planted_faults import wrong_lowering
from torchkiln._bound import BoundModel
from torchkiln._build import build
from torchkiln._parity.check import CallResult, ParityChecker
from torchkiln._parity.tie_breaking import rule_for
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.program.structure import Call

aten, tensor = torch.ops.aten, torch.tensor
X = tensor([2.0, 1.0, 2.0, 1.0, 3.0])
TWICE = tensor([1, 0, 1])

# A function of X, then results that are right, and results that are not.
CASES = {
    "argsort": (
        lambda x: (x.argsort(),),
        [([3, 1, 2, 0, 4],), ([1, 3, 0, 2, 4],)],
        [([1, 1, 0, 2, 4],), ([1, 0, 3, 2, 4],), ([1, 3, 0, 2, 9],)],
    ),
    "stable sort": (lambda x: (x.argsort(stable=True),), [([1, 3, 0, 2, 4],)], [([3, 1, 0, 2, 4],)]),
    "sort and gather": (
        lambda x: (order := x.sort(descending=True)[1], torch.arange(5.0)[order] * 10),
        [([4, 2, 0, 3, 1], [40, 20, 0, 30, 10]), ([4, 0, 2, 3, 1], [40, 0, 20, 30, 10])],
        [([4, 2, 0, 3, 1], [40, 0, 20, 10, 30])],
    ),
    "topk": (
        lambda x: x.topk(2),
        [([3, 2], [4, 0]), ([3, 2], [4, 2])],
        [([2, 3], [0, 4]), ([3, 2], [4, 1]), ([3, 1], [4, 1])],
    ),
    "unsorted topk": (
        lambda x: x.topk(2, sorted=False),
        [([2, 3], [2, 4]), ([3, 2], [4, 0])],
        [([2, 3], [4, 2]), ([2, 2], [0, 2]), ([3, 3], [4, 4])],
    ),
    "kthvalue": (lambda x: x.kthvalue(1), [(1, 1), (1, 3)], [(1, 0), (2, 0)]),
    "median": (lambda x: x.median(0, keepdim=True), [([2], [0]), ([2], [2])], [([2], [1])]),
    "mode": (lambda x: x.mode(), [(1, 1), (1, 3), (2, 0)], [(3, 4), (1, 0)]),
    "max": (lambda x: x[:4].max(0), [(2, 0)], [(2, 2)]),
    "index_put": (
        lambda x: (x.index_put([TWICE], x[2:] * 10),),
        [([10, 20, 2, 1, 3],), ([10, 30, 2, 1, 3],)],
        [([10, 50, 2, 1, 3],), ([10, 1, 2, 1, 3],), ([10, 10, 2, 1, 3],), ([10, 20, 2, 1, 4],)],
    ),
    "accumulating index_put": (
        lambda x: (x.index_put([TWICE], x[2:], accumulate=True),),
        [([3, 6, 2, 1, 3],)],
        [([1, 2, 2, 1, 3],)],
    ),
    **{
        name: (write, [([1, 2, 2, 1, 3],), ([1, 3, 2, 1, 3],)], [([1, 5, 2, 1, 3],)])
        for name, write in {
            "scatter": lambda x: (x.scatter(0, TWICE, x[2:]),),
            "index_copy": lambda x: (x.index_copy(0, TWICE, x[2:]),),
            "put": lambda x: (x.put(TWICE, x[2:]),),
        }.items()
    },
}


@pytest.mark.parametrize("name", CASES)
def test_right_results_pass_and_wrong_ones_fail(name):
    function, right, wrong = CASES[name]
    model, call = adopt(Fn(function)), Call((X,))
    checker = ParityChecker(model, BoundModel(build(model, call, CompileOptions()), 1), None)
    eager = checker.run_eager(call)

    def verdict(values):
        outputs = [tensor(each, dtype=like.dtype) for each, like in zip(values, eager.outputs, strict=True)]
        return checker.judge(call, CallResult(outputs, eager.tensors), eager).verdict

    assert checker.check(call).verdict == "pass"
    assert [*map(verdict, right + wrong)] == ["pass"] * len(right) + ["fail"] * len(wrong)


class Ranked(torch.nn.Module):
    """Its outputs do not show the order that it chose."""

    def __init__(self):
        super().__init__()
        self.squash = torch.nn.Tanh()

    def forward(self, keys, payload):
        return self.squash(payload.gather(1, keys.argsort())).cumsum(1)


def test_what_is_computed_from_a_tie_passes_and_a_fault_after_it_is_still_found():
    generator = torch.Generator().manual_seed(0)
    args = torch.randint(-2, 3, (3, 80), generator=generator).float(), torch.randn(3, 80, generator=generator)
    parity = torchkiln.compare(Ranked(), args, timing_budget_s=0).parity
    eager_is_unstable = not torch.equal(args[0].argsort(), args[0].argsort(stable=True))  # by the CPU
    assert (parity.verdict, "several results of aten.argsort" in parity.reason) == ("pass", eager_is_unstable)
    with wrong_lowering("squash"):
        diagnosis = torchkiln.diagnose(Ranked(), args)
    assert (diagnosis.verdict, diagnosis.first_divergence.module, diagnosis.notes) == ("fail", "squash", [])


def test_a_tie_excuses_no_fault_in_capture():
    model = dataclasses.replace(adopt(Fn(torch.argsort)), eager=lambda x: x.argsort(descending=True))
    checker = ParityChecker(model, BoundModel(build(model, Call((X,)), CompileOptions()), 1), None)
    assert checker.check(Call((X,))).verdict == "fail"


def test_compiled_singular_vectors_and_eigenvectors_pass_with_what_follows_from_them():
    def model(x):
        u, _, vh = torch.linalg.svd(x @ x.T)
        return u[:, :3] * 2, vh.tanh(), torch.linalg.eigh(x.T @ x).eigenvectors.flip(1)

    x = torch.randn(6, 4, generator=torch.Generator().manual_seed(0))  # so that two singular values are 0
    assert torchkiln.compare(Fn(model), (x,), timing_budget_s=0).parity.verdict == "pass"


def is_followed(op, matrix, hint, **arguments):
    followed = rule_for(op, {}).follow({}, op(matrix, **arguments), hint)
    return all(torch.allclose(followed[part], value, atol=1e-5) for part, value in hint.items())


def rotation(size, first, second):
    matrix, (sin, cos) = torch.eye(size), (math.sin(1), math.cos(1))
    matrix[[first, first, second, second], [first, second, first, second]] = tensor([cos, -sin, sin, cos])
    return matrix


def orthogonal(size):
    return torch.linalg.qr(torch.randn(size, size, generator=torch.Generator().manual_seed(size))).Q


def test_eigenvectors_may_change_sign_and_rotate_within_one_eigenspace():
    op, basis = aten.linalg_eigh.default, orthogonal(4)
    matrix = basis * tensor([1.0, 2, 2, 5]) @ basis.T
    assert is_followed(op, matrix, {1: basis * tensor([-1, 1, -1, 1]) @ rotation(4, 1, 2)})
    wrong = basis @ rotation(4, 0, 1), basis[:, [3, 1, 2, 0]], basis[:, [0, 1, 1, 3]], basis * 1.001
    assert not any(is_followed(op, matrix, {1: each}) for each in (*wrong, basis * 0, basis * math.nan))


@pytest.mark.parametrize("full", [False, True])
def test_singular_vectors_must_change_in_pairs_but_for_the_null_space(full):
    op, left, right = aten.linalg_svd.default, orthogonal(6), orthogonal(4)
    matrix = left[:, :4] * tensor([5.0, 2, 2, 0]) @ right.T

    def allowed(u, v):
        return is_followed(op, matrix, {0: u if full else u[:, :4], 2: v.T}, full_matrices=full)

    assert allowed(-left @ rotation(6, 1, 2) @ rotation(6, 3, 5), -right @ rotation(4, 1, 2))
    assert allowed(left, right * tensor([1, 1, 1, -1]))
    assert not allowed(left, right * tensor([-1, 1, 1, 1]))
    assert not allowed(left @ rotation(6, 1, 2), right)
    assert not allowed(left @ rotation(6, 0, 1), right @ rotation(4, 0, 1))
    assert not allowed(left @ rotation(6, 2, 3), right @ rotation(4, 2, 3))

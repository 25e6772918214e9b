"""A call that the first build does not cover gets another version, or an error: never a wrong number."""

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import torchkiln
from tests.frontend import random_writes
from tests.frontend.interpreted import Interpreted
from tests.model_cases import With
from tests.models import Fn
from torchkiln import TorchKilnError

ROWS = ([0],)


def versions(compiled):
    return len(compiled._versions.all)


@pytest.mark.parametrize(
    ("forward", "rows"),
    [
        (lambda x: x.clamp(max=9) if x.size(0) == 1 else x * 1, 1),
        (lambda x: x * 1 if x.size(0) - 1 else x.clamp(max=9), 1),
        (lambda x: x.sum(0) * x[:2].size(0), 1),
        (lambda x: x.sum(0) * (max(x.size(0), 1) - x.size(0)), 0),
        (lambda x: x.sum(0) if x.numel() else x.sum(0).int(), 0),
    ],
)
def test_agreement_on_zeros_does_not_admit_a_small_size(forward, rows):
    captured = Interpreted(Fn(forward), (torch.ones(4, 3),), None, ROWS)
    with pytest.raises(TorchKilnError, match=f"when axis 0 of 'args_0' is {rows}"):
        captured(torch.zeros(rows, 3))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x.softmax(0) * (2 if x.size(0) > 1 and x.dim() == 3 else 3),
        lambda x: x.sum(0) / max(x.size(0), 2),
    ],
)
def test_a_size_of_one_that_gives_the_same_graph_needs_no_other_version(forward):
    Interpreted(Fn(forward), (torch.ones(4, 3),), None, ROWS).check(torch.randn(1, 3))


def test_versions_share_state_and_the_snapshot_of_the_weights():
    def forward(m, x):
        m.total += m.scale * (x[0] if x.size(0) == 1 else x[-3:].mean(0))
        return m.total * 1

    model, eager = (With(forward, total=torch.zeros(2), scale=torch.ones(2)) for _ in range(2))
    compiled = torchkiln.compile(model, (torch.ones(1, 2),), dynamic_shapes=ROWS)
    for rows in (1, 7, 1, 9):
        x = torch.randn(rows, 2)
        assert_close(compiled(x), eager(x))
    assert versions(compiled) == 2 and not model.total.any()

    model.scale.data *= 2
    with pytest.raises(TorchKilnError, match="'scale' has changed") as raised:
        compiled(torch.ones(2, 2))
    assert raised.value.code == "weights_changed"
    compiled.refresh()
    assert [compiled(torch.ones(rows, 2))[0].item() for rows in (2, 1, 7)] == [2, 4, 6]


def test_a_call_that_no_version_could_take_keeps_its_error():
    shapes = ({0: Dim("rows", min=3, max=8)},)
    compiled = torchkiln.compile(nn.Linear(2, 2), (torch.ones(4, 2),), dynamic_shapes=shapes)
    for shape, message in [((9, 2), "at most 8"), ((1, 2), "at least 3"), ((4, 3), r"shape \[\*, 2\]")]:
        with pytest.raises(TorchKilnError, match=message):
            compiled(torch.ones(shape))
    assert versions(compiled) == 1


def test_a_model_that_asks_for_strides_follows_each_layout():
    model, x = Fn(lambda x: x * 2 if x.is_contiguous() else x + x.stride(0)), torch.randn(3, 8)
    compiled = torchkiln.compile(model, (x[:, :4].contiguous(),))
    for each in (x[:, :4].contiguous(), x[:, :4].t().contiguous().t(), x[:, ::2]):
        assert_close(compiled(each), model(each))


def test_a_copy_that_becomes_a_view_at_one_size_is_followed():
    def forward(x):
        x[1:, :2].reshape(-1).mul_(2)
        return x * 1

    compiled = torchkiln.compile(Fn(forward), (torch.ones(5, 3),), dynamic_shapes=ROWS)
    for rows in (4, 2):
        assert_close(compiled(torch.ones(rows, 3)), forward(torch.ones(rows, 3)))


def test_writes_that_show_no_layout_leave_it_free():
    model = nn.Sequential(nn.Conv2d(2, 2, 1), nn.ReLU(True), nn.Flatten(), nn.ReLU(True))
    captured = Interpreted(model, (torch.ones(1, 2, 3, 3),))
    captured.check(torch.randn(1, 2, 3, 3).contiguous(memory_format=torch.channels_last))


def test_disjoint_columns_of_one_matrix_may_be_written():
    captured, matrix = Interpreted(Fn(torch.Tensor.add_), (torch.ones(3), torch.ones(3))), torch.eye(3)
    captured(matrix[:, 0], matrix[:, 1])
    assert matrix[:, 0].tolist() == [1, 1, 0]
    with pytest.raises(TorchKilnError, match="shares its memory"):
        captured(matrix[:, 0], matrix[1])
    with pytest.raises(TorchKilnError, match="its elements overlap"):
        captured(torch.ones(1).expand(3), matrix[1])


def test_a_write_through_overlapping_windows_is_refused():
    with pytest.raises(TorchKilnError, match=r"add_.*test_versions\.py.*may overlap"):
        Interpreted(Fn(lambda x: x.unfold(0, 2, 1).add_(1)), (torch.ones(4),))


@pytest.mark.parametrize("exported", [False, True])
def test_the_caller_s_autocast_is_followed(exported):
    model, x = nn.Linear(4, 4).requires_grad_(False), torch.randn(2, 4)
    source = torch.export.export(model, (x,)) if exported else model
    with torch.autocast("cpu", torch.bfloat16):
        compiled = torchkiln.compile(source, (x,))
        assert_close(compiled(x), model(x))
        assert torchkiln.compare(source, (x,), timing_budget_s=0).parity.verdict == "pass"
    assert_close(compiled(x), model(x))


@pytest.mark.parametrize("convert", [dict, transformers.BatchEncoding])
def test_dynamic_shapes_take_a_tokenizer_s_keys(convert):
    def encoded(*shape):
        return convert({"input_ids": torch.randint(9, shape), "attention_mask": torch.ones(shape).long()})

    model = Fn(lambda batch: batch["input_ids"] * batch["attention_mask"])
    captured = Interpreted(model, (encoded(2, 3),), None, dict.fromkeys(encoded(2, 3), (0, 1)))
    captured.check(encoded(4, 5))


@pytest.mark.parametrize("exported", [False, True])
def test_a_jagged_tensor_is_refused_in_words(exported):
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
    source = torch.export.export(nn.Linear(3, 3), (torch.ones(2, 2, 3),)) if exported else nn.Linear(3, 3)
    for attempt in (torchkiln.compile, torchkiln.compare, torchkiln.diagnose):
        with pytest.raises(TorchKilnError, match="to be a dense tensor, got a nested one"):
            attempt(source, (jagged,))


@pytest.mark.parametrize("seed", range(4))
def test_random_writes(seed):
    assert random_writes.check(seed) == []


@pytest.mark.parametrize("pipeline", ["tuned", "reference"])
def test_a_size_may_be_divided_by_an_empty_one(pipeline):
    def forward(x):
        return x.roll(2, 0), x.repeat(2, 1), x.t().reshape(-1)

    compiled = torchkiln.compile(Fn(forward), (torch.ones(7, 6),), dynamic_shapes=ROWS, pipeline=pipeline)
    for x in (torch.randn(3, 6), torch.ones(0, 6)):
        assert_close(compiled(x), forward(x))
    assert versions(compiled) == 1

"""Python state that `forward` changes is refused if a later call depends on it, and allowed if not."""

import collections
import random
import types

import numpy as np
import pytest
import torch
from torch import nn

from tests.frontend.interpreted import Interpreted
from tests.model_cases import With
from tests.models import Fn
from torchkiln import TorchKilnError

X = torch.tensor([1.0, -2.0, 3.0])
steps_taken = 0


def in_a_dict(m, x):
    m.memory["sum"] = m.memory["sum"] + x
    return m.memory["sum"]


def in_an_object(m, x):
    m.memory.last, last = x, m.memory.last
    return x - last


def first_input_kept(m, x):
    m.memory = x.clone() if m.memory is None else m.memory
    return x - m.memory


def delay_line(m, x):
    m.memory.append(x)
    return m.memory[0] + 1


def growing_history(m, x):
    m.memory.append(x)
    return torch.stack(m.memory).mean(0)


def late_switch(m, x):
    m.memory += 1
    return x if m.memory < 100 else -x


def rebound(m, x):
    m.memory = m.memory + 1
    return x * m.memory


def only_the_first_call(m, x):
    scale, m.memory = (2 if m.memory else 3), False
    return x * scale


def in_a_global(m, x):
    global steps_taken
    steps_taken += 1
    return x * steps_taken


def in_a_closure():
    total = 0

    def forward(m, x):
        nonlocal total
        total = total + x
        return total

    return forward


@pytest.mark.parametrize(
    ("forward", "memory", "name"),
    [
        (in_a_dict, {"sum": 0}, r"memory\['sum'\]"),
        (in_an_object, types.SimpleNamespace(last=torch.zeros(3)), r"memory\.last"),
        (first_input_kept, None, "memory"),
        (delay_line, collections.deque([torch.zeros(3)] * 6, maxlen=6), r"memory\[0\]"),
        (growing_history, [], "memory"),
        (rebound, 0, "memory"),
        (late_switch, 0, "memory"),
        (only_the_first_call, True, "memory"),
        (in_a_global, None, "steps_taken"),
        (in_a_closure(), None, "total"),
        (lambda m, x: x * random.random(), None, "random generator"),
        (lambda m, x: x * np.random.rand(), None, "random generator"),
    ],
)
def test_state_that_a_later_call_reads_is_refused_and_left_as_it_was(forward, memory, name):
    model = With(forward, memory=memory)
    before = repr(memory), steps_taken
    with pytest.raises(TorchKilnError, match=f"cannot carry: forward changes .*{name}"):
        Interpreted(model, (X,))
    assert (repr(model.memory), steps_taken) == before


def test_a_plain_tensor_attribute_that_is_replaced_is_refused():
    model = With(rebound)
    model.memory = torch.zeros(3)
    with pytest.raises(TorchKilnError, match=r"forward changes '0\.memory'"):
        Interpreted(nn.Sequential(model), (X,))


def table_on_first_use(m, x):
    if m.memory is None or len(m.memory) < len(x):
        m.memory = torch.arange(len(x)).type_as(x).cos() * torch.tensor([2.0])
    return x * m.memory[: len(x)]


def counted(m, x):
    m.memory += 1
    return x * 2


def logged(m, x):
    m.memory.append(x.exp())
    return x * 2


def written_then_read(m, x):
    m.memory["features"] = x.exp()
    return m.memory["features"] + 1


def kept_beside_a_buffer(m, x):
    m.total.add_(x)
    m.memory = m.total * 2
    return m.memory + 1


@pytest.mark.parametrize(
    ("forward", "memory"),
    [
        (table_on_first_use, None),
        (counted, 0),
        (logged, []),
        (written_then_read, {}),
        (kept_beside_a_buffer, None),
    ],
)
def test_state_that_no_result_depends_on_gets_a_note(forward, memory):
    captured = Interpreted(With(forward, memory=memory, total=torch.zeros(3)), (X,))
    assert "forward changes 'memory'" in captured.program.notes[0]
    for scale in (1, 2, -3):
        captured.check(X * scale)


def test_a_tensor_in_a_list_that_is_written_in_place_is_carried():
    model = With(lambda m, x: m.memory[0].add_(x) * 1, memory=[torch.zeros(3)])
    captured = Interpreted(model, (X,))
    assert [captured(X)[0].item() for _ in range(3)] == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_what_pytorch_derives_from_parameters_is_no_state():
    layers = nn.ModuleList([nn.utils.weight_norm(nn.Linear(3, 3)), nn.GRU(3, 2)])
    captured = Interpreted(With(lambda m, x: m.layers[1](m.layers[0](x))[0], layers=layers), (X[None],))
    assert captured.program.notes == ()
    captured.check(X[None] * 2)


def assigned_to_an_input(x):
    before = x[:2]
    x.data = x.data * 2
    return before, x + 1


def assigned_with_another_shape(x):
    h = x + 1
    h.data = torch.cat([h, h])
    return h * h.size(0)


@pytest.mark.parametrize("forward", [assigned_to_an_input, assigned_with_another_shape])
def test_assigning_data_rebinds_the_tensor(forward):
    Interpreted(Fn(forward), (X,)).check(X * 3)

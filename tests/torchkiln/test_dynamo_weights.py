"""`torch.compile(backend="torchkiln")` never computes with stale weights."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchkiln._dynamo import graph_code

X = torch.linspace(-1, 1, 4 * 64).view(4, 64)


def network():
    return nn.Sequential(nn.Linear(64, 48), nn.BatchNorm1d(48), nn.Linear(48, 2)).eval()


def backed_by_numpy():
    """Memory that PyTorch does not own, like that of a checkpoint mapped from a file."""
    model = network()
    for tensor in model.state_dict(keep_vars=True).values():
        tensor.data = torch.from_numpy(tensor.detach().numpy().copy())
    return model


def call(model, x):
    return model(x)


@pytest.fixture(scope="module")
def compiled():
    torch.compiler.reset()
    return torch.no_grad()(torch.compile(call, backend="torchkiln"))


@pytest.fixture
def packings(monkeypatch):
    made, pack = [], graph_code.BoundCode

    def counted(*given):
        model = pack(*given)
        made.append(weakref.ref(model))
        return model

    monkeypatch.setattr(graph_code, "BoundCode", counted)
    return made


def stepping(**kind):
    def step(model):
        model(X).square().sum().backward()
        torch.optim.Adam(model.parameters(), lr=0.1, **kind).step()

    return step


def replace_data(model):
    for _ in range(2):  # The second may get the address of the first.
        model[0].weight.data = torch.randn(48, 64)


def recalibrate(model):
    model.train()(X)
    model.eval()


UPDATES = {
    "step": stepping(foreach=False),
    "foreach step": stepping(foreach=True),
    "fused step": stepping(fused=True),
    "load_state_dict": lambda model: model.load_state_dict(network().state_dict()),
    "assign": lambda model: model.load_state_dict(network().state_dict(), assign=True),
    "new data": replace_data,
    "one element": lambda model: model[0].weight.detach()[5, 7].fill_(9),
    "through data": lambda model: model[0].weight.data.mul_(2),
    "through numpy": lambda model: model[0].weight.detach().numpy().fill(0.5),
    "statistics": recalibrate,
}


@pytest.mark.parametrize("make", [network, backed_by_numpy])
@pytest.mark.parametrize("update", UPDATES)
def test_an_update_is_seen(compiled, make, update):
    model = make()
    before = compiled(model, X)
    UPDATES[update](model)
    assert not torch.allclose(before, model(X))
    assert_close(compiled(model, X), model(X), atol=1e-4, rtol=1e-4)


def test_one_element_written_through_data_is_seen_by_every_graph(compiled):
    model = network()
    for _ in range(2):
        model[0].weight.data[5, 7] += 9
        assert_close(compiled(model, X), model(X))
        assert_close(compiled(model[0], X), model[0](X))


def test_inference_tensors_are_watched_too():
    with torch.inference_mode():
        model = nn.Linear(64, 2)
        compiled = torch.compile(lambda x: model(x), backend="torchkiln")
        compiled(X)
        model.weight[1, 3] = 9
        assert_close(compiled(X), model(X))


def test_each_instance_is_packed_once_and_freed_with_its_module(compiled, packings):
    models = [network(), network()]
    for model in models * 3:
        assert_close(compiled(model, X), model(X))
    assert len(packings) == 2
    del models[0]
    gc.collect()
    assert [packed() is not None for packed in packings] == [False, True]


def test_a_buffer_that_changes_on_every_call_stops_being_packed(packings):
    model = network()
    compiled = torch.no_grad()(torch.compile(lambda x: model(x), backend="torchkiln"))
    for _ in range(9):
        model[1].running_mean = torch.randn(48)
        assert_close(compiled(X), model(X))
    assert len(packings) == 5


def test_without_packing_even_a_write_from_outside_pytorch_is_seen():
    model = nn.Linear(64, 48)
    outside = model.weight.detach().numpy()
    compiled = torch.compile(lambda x: model(x), backend="torchkiln", options={"pack_weights": False})
    with torch.no_grad():
        compiled(X)
        outside[5, 7] = 9
        assert_close(compiled(X), model(X))

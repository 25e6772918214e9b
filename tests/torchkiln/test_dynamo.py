"""`torch.compile(backend="torchkiln")`: graphs, sizes, numbers and layouts."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import torchkiln
from torchkiln._dynamo import variant


@pytest.fixture(autouse=True)
def builds(monkeypatch):
    """The code that was built or loaded, in a fresh Dynamo and without gradients."""
    made, build = [], variant.find_code
    monkeypatch.setattr(variant, "find_code", lambda *given: made.append(build(*given)) or made[-1])
    torch.compiler.reset()
    with torch.no_grad():
        yield made


def kiln(model, **settings):
    return torch.compile(model, backend="torchkiln", **settings)


def test_a_graph_break_follows_the_data(builds):
    def branching(x):
        y = x.sin()
        return y * 2 if y.sum().item() > 0 else y - 1

    compiled = kiln(branching)
    for x in (torch.ones(3), -torch.ones(3)):
        assert_close(compiled(x), branching(x))
    assert len(builds) == 3


@pytest.mark.parametrize(("dynamic", "expected_builds"), [(None, 3), (True, 2)])
def test_one_build_serves_every_size_above_one(builds, dynamic, expected_builds):
    model = nn.Sequential(nn.Flatten(0, 1), nn.Linear(4, 3), nn.LayerNorm(3))
    compiled = kiln(model, dynamic=dynamic)
    for batch in (5, 3, 9, 1, 17):
        x = torch.randn(batch, 2, 4)
        assert_close(compiled(x), model(x))
    assert len(builds) == expected_builds


def test_numbers_vary_without_compiling_again(builds):
    def scaled(x, count, scale):
        return x.repeat(count) * scale + count, count * 2

    compiled, x = kiln(scaled, dynamic=True), torch.randn(6)
    for count, scale in ((2, 0.5), (3, 1.5), (7, -2.25)):
        assert_close(compiled(x, count, scale), scaled(x, count, scale))
    assert len(builds) == 1


def test_a_number_that_cannot_vary_is_built_in():
    def shifted(x, by):
        return x + by

    compiled, x = kiln(shifted, dynamic=True), torch.arange(3)
    for by in (-4, -5, 6):
        assert_close(compiled(x, by), x + by)


def test_outputs_have_the_strides_and_the_shared_memory_of_eager():
    def views(x):
        y = x * 2
        return y, y[1:, ::2], x[0], y.sum(0).expand(2, -1), y.view(torch.int32), y.contiguous()

    compiled = kiln(views, dynamic=True)
    for rows in (3, 6):
        x = torch.randn(5, rows + 1)[:, 1:].t()
        actual, expected = compiled(x), views(x)
        assert_close(actual, expected, check_stride=True)
        for outputs in (actual, expected):
            outputs[0].zero_()
        x.add_(1)
        assert_close(actual, expected)


def test_inputs_are_changed_exactly_where_eager_changes_them():
    def changing(target, kept):
        target.mul_(2)
        return kept.contiguous().add_(target), target

    ours = torch.randn(2, 3, 8)
    theirs = ours.clone()
    target = ours[0, :, ::2]
    actual = kiln(changing)(target, ours[1, :, ::2])
    assert_close(actual, changing(theirs[0, :, ::2], theirs[1, :, ::2]))
    assert_close(ours, theirs)
    assert actual[1] is target


def test_buffers_are_changed_in_the_module():
    ours, theirs = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    compiled = kiln(ours)
    for x in torch.randn(2, 5, 3):
        assert_close(compiled(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_branch_inside_the_graph_follows_the_data(builds):
    def choosing(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    compiled = kiln(choosing, fullgraph=True)
    assert_close(compiled(torch.ones(3)), torch.ones(3).sin())
    assert_close(compiled(-torch.ones(3)), torch.ones(3).cos())
    assert len(builds) == 1


def test_the_fast_path_of_a_transformer_layer_compiles():
    layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()
    x, padding = torch.randn(1, 3, 4), torch.tensor([[False, False, True]])
    assert_close(kiln(layer)(x, None, padding), layer(x, None, padding))


def test_checkpoints_and_vmap_are_seen_through():
    def wrapped(x):
        return checkpoint(lambda y: torch.vmap(torch.dot)(y, y), x, use_reentrant=False)

    x = torch.randn(3, 4)
    assert_close(kiln(wrapped, fullgraph=True)(x), wrapped(x))


def test_the_caller_s_autocast_applies():
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    with torch.autocast("cpu"):
        assert_close(kiln(model)(x), model(x), atol=0.02, rtol=0.02)


def test_a_call_that_needs_gradients_is_refused():
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    compiled = kiln(model)
    with torch.enable_grad():
        with pytest.raises(torchkiln.TorchKilnError, match=r"(?s)needs gradients.*no_grad"):
            compiled(x)
        assert_close(kiln(torch.no_grad()(lambda x: model(x)))(x), model(x))
        assert torch.is_grad_enabled()
        model.requires_grad_(False)
        assert_close(compiled(x), model(x))


def test_an_unsupported_operation_is_named_even_if_dynamo_hides_errors():
    @torch.library.custom_op("dynamo_test::mystery", mutates_args=())
    def mystery(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() + 1)

    mystery.register_fake(torch.empty_like)

    class Inner(nn.Module):
        def forward(self, x):
            return mystery(x)

    pattern = r"dynamo_test.mystery.default in 1 at .*test_dynamo.py:\d+: return mystery\(x\)"
    with (
        torch._dynamo.config.patch(suppress_errors=True),
        pytest.raises(torchkiln.TorchKilnError, match=pattern),
    ):
        kiln(nn.Sequential(nn.ReLU(), Inner()))(torch.ones(2))


def test_an_unknown_option_is_named():
    with pytest.raises(torchkiln.TorchKilnError, match="did you mean 'pack_weights'"):
        kiln(lambda x: x + 1, options={"pack_weight": False})(torch.ones(2))

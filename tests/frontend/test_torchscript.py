import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tests.frontend.interpreted import Interpreted, saved_script
from tests.models import Fn
from torchkiln._errors import TorchKilnError
from torchkiln.frontend.program.program import origin_of
from torchkiln.frontend.torchscript import operations


def encoder(**options):
    return nn.TransformerEncoder(
        nn.TransformerEncoderLayer(8, 2, 16, **options), 2, enable_nested_tensor=False
    )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        padding = (torch.arange(x.size(1)) > 2).expand(x.size(0), -1)
        return self.attention(x, x, x, key_padding_mask=padding)


def vision():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(4),
        nn.ReLU6(inplace=True),
        nn.ConvTranspose2d(4, 4, 2, stride=2),
        nn.GroupNorm(2, 4),
        nn.InstanceNorm2d(4),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.MaxPool2d(2),
        nn.Dropout2d(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Softmax(1),
    )


LAYERS = {
    "vision": (vision, (2, 2, 4, 4)),
    "encoder": (encoder, (5, 2, 8)),
    "fused encoder": (lambda: encoder(batch_first=True), (2, 5, 8)),
    "fused encoder, norm first": (
        lambda: encoder(batch_first=True, norm_first=True, activation="gelu"),
        (2, 5, 8),
    ),
    "attention": (Attention, (2, 5, 8)),
    "lstm": (lambda: nn.LSTM(8, 4, 2, batch_first=True), (2, 5, 8)),
}


class Holder(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


@pytest.mark.parametrize("how", ["script", "trace"])
@pytest.mark.parametrize("name", LAYERS)
def test_torchs_own_layers(tmp_path, name, how):
    make, shape = LAYERS[name]
    model, x = Holder(make()).eval(), torch.randn(shape)
    with torch.no_grad():
        module = torch.jit.script(model) if how == "script" else torch.jit.trace(model, x)
    captured = Interpreted(saved_script(module, tmp_path), (x,))
    captured.check(torch.randn(shape))
    assert not any(
        "_native_multi" in str(node.target) or "_fwd" in str(node.target) for node in captured.operations
    )


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8))

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding)


@pytest.mark.parametrize("how", ["module", "script", "trace"])
def test_an_encoder_zeroes_its_padding_as_in_eager(how):
    model, x = Padded().eval(), torch.randn(2, 3, 8)
    at_the_end = torch.tensor([[False, True, True], [False, False, False]])
    with torch.no_grad():
        convert = {"script": torch.jit.script, "trace": lambda m: torch.jit.trace(m, (x, at_the_end))}
        captured = Interpreted(convert.get(how, lambda m: m)(model), (x, at_the_end))
    captured.check(x, at_the_end.flip(0))
    if how == "module":
        captured.check(x, at_the_end.flip(1))
    else:
        with pytest.raises(RuntimeError, match="padding at its end"):
            captured(x, at_the_end.flip(1))


class Halves(NamedTuple):
    left: Tensor
    right: Tensor


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.offsets = [torch.randn(4), torch.randn(4)]
        self.modes = {"first": 2}

    def forward(
        self, x: Tensor, extra: Tensor | None = None, scale: float = 2.0
    ) -> tuple[dict[str, Tensor], int]:
        rows, columns = x.shape
        assert columns == 4, "wrong width"
        history: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            x = layer(x) + self.offsets[index]
        for row in range(rows - 1, -1, -1):
            if row == 1:
                continue
            history.append(x[row] / math.sqrt(columns))
        steps = 0
        while steps < max(self.modes["first"], 1):
            with torch.no_grad():
                history[0] = history[0] * scale
            steps += 1
        if extra is not None and x.dtype == torch.float32:
            x = (
                x
                + extra.to(x.dtype)
                + torch.tensor([1, 2, 3, 4])
                + torch.ones([columns], dtype=x.dtype, device=x.device)
            )
        halves = Halves(x[:, : columns // 2], F.pad(x, [0, 1]))
        return {"history": torch.stack(history), "left": halves.left, "right": halves.right}, len(history)


def test_the_scripted_language(tmp_path):
    path, x = saved_script(torch.jit.script(Language()), tmp_path), torch.randn(3, 4)
    Interpreted(path, (x,)).check(x)
    captured = Interpreted(path, (x,), {"extra": x.double(), "scale": 3})
    captured.check(x, extra=x.double(), scale=3)
    assert [origin_of(n).module for n in captured.operations if "linear" in str(n.target)] == [
        "layers.0",
        "layers.1",
    ]
    assert origin_of(captured.operations[1]).text == "x = layer(x) + self.offsets[index]"
    with pytest.raises(TorchKilnError, match="wrong width"):
        Interpreted(path, (torch.ones(3, 5),))


def test_a_loop_over_a_dynamic_size_follows_that_size():
    captured = Interpreted(torch.jit.script(Language()), (torch.ones(3, 4),), None, {"x": [0]})
    captured.check(torch.randn(5, 4))


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = [torch.zeros(2)]

    def forward(self, x):
        self.seen.append(x)
        return torch.stack(self.seen).sum(0)


def test_state_in_a_list_is_refused():
    with pytest.raises(TorchKilnError, match="a list or dict that the call then changes"):
        Interpreted(torch.jit.script(Remembers()), (torch.ones(2),))


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
def test_traced_sizes_and_numbers_are_numbers_again(tmp_path, dtype, saved):
    def model(x):
        rows = x.size(0)
        rows += 0
        flat = x.reshape(rows * 2, x.size(1) // 2 * x.size(2))
        return (
            (flat - 1) / 6.0 * x.size(1),
            flat * 0.5,
            x.max() * 0.5,
            x / x.size(0) ** 0.5,
            1 - x[:, : rows - 1],
        )

    x = torch.arange(24).reshape(2, 4, 3).to(dtype)
    module = torch.jit.trace(Fn(model), x)
    captured = Interpreted(saved_script(module, tmp_path) if saved else module, (x,))
    captured.check(x)
    assert captured.program.weights == ()


def test_a_bug_in_the_interpreter_is_an_internal_error(monkeypatch):
    monkeypatch.setitem(operations._ON_TENSORS, "size", lambda: None)
    with pytest.raises(TorchKilnError, match=r"aten::size at .* raised TypeError") as raised:
        Interpreted(torch.jit.script(Language()), (torch.ones(3, 4),))
    assert raised.value.code == "internal_error"

"""The models behind the bundled examples, with random weights."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

Built = tuple[nn.Module, tuple[torch.Tensor, ...]]


def mlp() -> Built:
    layers = [nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    return nn.Sequential(*layers), (torch.randn(1, 256),)


def _conv_norm(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    norm = nn.BatchNorm2d(outputs)
    norm.get_buffer("running_mean").normal_(0, 0.1)
    norm.get_buffer("running_var").uniform_(0.8, 1.2)
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), norm)


class ConvNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_conv_norm(3, 32), nn.ReLU(), nn.MaxPool2d(2))
        self.block = nn.Sequential(_conv_norm(32, 32), nn.ReLU(), _conv_norm(32, 32))
        self.down = _conv_norm(32, 64, stride=2)
        self.head = nn.Linear(64, 10)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        x = self.stem(image)
        x = torch.relu(x + self.block(x))
        x = torch.relu(self.down(x))
        logits: torch.Tensor = self.head(x.mean((2, 3)))
        return logits


def convnet() -> Built:
    return ConvNet(), (torch.randn(1, 3, 64, 64),)


class EncoderLayer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor, visible: torch.Tensor) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(qkv[0], qkv[1], qkv[2], visible)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        result: torch.Tensor = x + self.feed(x)
        return result


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(1000, 128)
        self.layers = nn.ModuleList(EncoderLayer(128, 4) for _ in range(2))

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        x: torch.Tensor = self.embed(input_ids)
        visible = attention_mask[:, None, None, :] != 0
        for layer in self.layers:
            x = layer(x, visible)
        return x


def transformer() -> Built:
    return Encoder(), (torch.randint(0, 1000, (1, 32)), (torch.arange(32) < 28).long()[None])


BUILDERS: dict[str, Callable[[], Built]] = {build.__name__: build for build in (mlp, convnet, transformer)}

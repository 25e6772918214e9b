"""The benchmark's models, with seeded random weights: speed does not depend on their values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from torchkiln._errors import TorchKilnError
from torchkiln._examples.models import Built, mlp

_TOKENS = 1000


class Classifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> Any:
        return self.model(pixel_values=pixel_values).logits


class TextModel(nn.Module):
    """Gives the first of the model's outputs: its logits if it has a head, else its last hidden state."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)[0]


def _transformers_model(family: str, head: str, **settings: Any) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise TorchKilnError(
            "This model needs transformers, which is not installed.", hint="pip install '.[bench]' in a clone"
        ) from None
    config = getattr(transformers, f"{family}Config")(**settings)
    model: nn.Module = getattr(transformers, family + head)(config)
    return model


def _image(family: str, batch: int = 1, **settings: Any) -> Built:
    model = _transformers_model(family, "ForImageClassification", num_labels=1000, **settings)
    return Classifier(model), (torch.randn(batch, 3, 224, 224),)


def _text(family: str, head: str, length: int, batch: int = 1, **settings: Any) -> Built:
    model = _transformers_model(family, head, **settings)
    ids = torch.randint(0, _TOKENS, (batch, length))
    return TextModel(model), (ids, torch.ones_like(ids))


_SMALL = {"hidden_size": 384, "intermediate_size": 1536}
_resnet18 = partial(_image, "ResNet", layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
_minilm = partial(_text, "Bert", "Model", 128, num_hidden_layers=6, num_attention_heads=12, **_SMALL)

BUILDERS: dict[str, Callable[[], Built]] = {
    "mlp": mlp,
    "one_conv": lambda: (nn.Conv2d(3, 16, 3, padding=1), (torch.randn(1, 3, 225, 225),)),
    "resnet18": _resnet18,
    "mobilenet_v2": partial(_image, "MobileNetV2", tf_padding=False, initializer_range=0.2),
    "minilm": _minilm,
    "distilgpt2": partial(_text, "GPT2", "LMHeadModel", 64, n_layer=6),
    "resnet18_b8": partial(_resnet18, batch=8),
    "minilm_b8": partial(_minilm, batch=8),
    "resnet50": partial(_image, "ResNet"),
    "regnet": partial(
        _image,
        "RegNet",
        layer_type="x",
        groups_width=24,
        hidden_sizes=[72, 168, 408, 912],
        depths=[2, 4, 10, 2],
    ),
    "convnext": partial(_image, "ConvNext", layer_scale_init_value=0.1),
    "vit": partial(_image, "ViT", num_attention_heads=6, **_SMALL),
    "llama": partial(
        _text,
        "Llama",
        "Model",
        77,
        vocab_size=1000,
        hidden_size=768,
        intermediate_size=2048,
        num_hidden_layers=4,
        num_attention_heads=12,
        num_key_value_heads=4,
    ),
    "matmul": lambda: (nn.Linear(1024, 1024, bias=False), (torch.randn(1024, 1024),)),
}


def build_model(name: str, seed: int = 0) -> Built:
    """A seeded model and its inputs. Batch norm gets random statistics, so a fault in folding it shows."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model, args = BUILDERS[name]()
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.get_buffer("running_mean").normal_(0, 0.1)
                layer.get_buffer("running_var").uniform_(0.8, 1.2)
    return model.eval().requires_grad_(False), args


def inputs_like(args: tuple[torch.Tensor, ...], count: int, seed: int) -> list[tuple[torch.Tensor, ...]]:
    """More calls, with other pixels or tokens. A mask stays as it is."""
    random = torch.Generator().manual_seed(seed)
    first, *rest = args
    if first.is_floating_point():
        return [(torch.randn(first.shape, generator=random), *rest) for _ in range(count)]
    return [(torch.randint(0, _TOKENS, first.shape, generator=random), *rest) for _ in range(count)]


def is_transformer(model: nn.Module) -> bool:
    """The peers' quantisers must be told."""
    return any("Attention" in type(layer).__name__ for layer in model.modules())

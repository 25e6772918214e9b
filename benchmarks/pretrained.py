"""Pretrained models, with real inputs: crops of scikit-image's photographs, and Python's own manual."""

import random
import re
from pydoc_data.topics import topics

import skimage.data
import torch
import transformers

from torchkiln._bench.models import Classifier, TextModel

TOKENS = 64
MODELS = {
    "resnet50": ("microsoft/resnet-50", transformers.AutoModelForImageClassification),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
    "sst2": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification,
    ),
    "distilgpt2": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
}
_PHOTOGRAPHS = ("astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry", "hubble_deep_field")
_MEAN, _DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)


def load(name, count):
    """The model, and `count` different calls of one shape."""
    hub_id, kind = MODELS[name]
    model = kind.from_pretrained(hub_id, dtype=torch.float32)
    if name == "resnet50":
        return Classifier(model).eval().requires_grad_(False), crops(count)
    return TextModel(model).eval().requires_grad_(False), passages(hub_id, count)


def crops(count):
    choose = random.Random(0)
    photographs = [
        torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1) / 255 for name in _PHOTOGRAPHS
    ]
    calls = []
    for photograph in choose.choices(photographs, k=count):
        size = choose.randint(160, min(photograph.shape[1:]))
        top, left = (choose.randint(0, length - size) for length in photograph.shape[1:])
        crop = photograph[None, :, top : top + size, left : left + size]
        crop = torch.nn.functional.interpolate(crop, 224, mode="bilinear", antialias=True)
        calls.append((((crop - _MEAN) / _DEVIATION).contiguous(),))
    return calls


def passages(hub_id, count):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_id)
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in re.split(r"\n\n+", text)}
    prose = sorted(each for each in paragraphs if len(each.split()) >= TOKENS - 16 and ">>>" not in each)
    encoded = tokenizer(prose, truncation=True, max_length=TOKENS).input_ids
    full = [torch.tensor([ids]) for ids in encoded if len(ids) == TOKENS]
    return [(ids, torch.ones_like(ids)) for ids in random.Random(0).sample(full, count)]

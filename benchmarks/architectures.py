"""Parity and speed against eager for thirteen architectures at realistic sizes, with random weights.

    python -m benchmarks.architectures [NAME...] [--threads N]

The exit status is 1 if one fails parity or runs at under 0.8 times eager's speed.
"""

import sys

import torch

import torchkiln
from benchmarks.harness import parse_names
from tests.frontend.lowering.architectures import (
    CachedLlama,
    Recommender,
    Tagger,
    UNet,
    library_model,
    seeded,
)

TARGET = 0.8


def ids(*shape, below=1000):
    return torch.randint(0, below, shape, generator=torch.Generator().manual_seed(0))


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


IMAGE = {"pixel_values": noise(1, 3, 224, 224)}
TEXT = {"input_ids": ids(1, 128), "attention_mask": (torch.arange(128) < 120).long()[None]}


def llama():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    model = CachedLlama(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    keys, values = ([torch.randn(1, 3, 255, 64) for _ in range(30)] for _ in range(2))
    return model, {"ids": ids(1, 1), "keys": keys, "values": values}


def recommender():
    lengths = torch.randint(1, 40, (256,))
    return Recommender(8, 100_000, 64), {
        "histories": [torch.randint(0, 100_000, (int(lengths.sum()),)) for _ in range(7)],
        "offsets": lengths.cumsum(0) - lengths,
        "tags": ids(256, 20, below=100_000),
        "dense": noise(256, 13),
    }


REALISTIC = {
    "vit": ("ViT-B/16, 224 x 224", library_model("ViT", IMAGE)),
    "swin": ("Swin-T, 224 x 224", library_model("Swin", IMAGE)),
    "convnext": ("ConvNeXt-T, 224 x 224", library_model("ConvNext", IMAGE, layer_scale_init_value=0.1)),
    "efficientnet": (
        "EfficientNet-B0, 224 x 224",
        library_model(
            "EfficientNet",
            IMAGE,
            **{"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280},
            **{"image_size": 224, "initializer_range": 0.4},
        ),
    ),
    "unet": (
        "U-Net, 32 to 256 channels, 256 x 256",
        lambda: (UNet([32, 64, 128, 256]), {"image": noise(1, 3, 256, 256)}),
    ),
    "bert": ("BERT-base, 128 tokens", library_model("Bert", TEXT)),
    "gpt2": ("GPT-2 small, 128 tokens", library_model("GPT2", TEXT, use_cache=False)),
    "llama": ("Llama, 135M weights, one token after 255 cached", llama),
    "t5": (
        "T5-small, 128 tokens in and 32 out",
        library_model("T5", {**TEXT, "decoder_input_ids": ids(1, 32)}, use_cache=False),
    ),
    "whisper": (
        "Whisper-tiny, 30 s and 32 tokens",
        library_model(
            "Whisper",
            {"input_features": noise(1, 80, 3000), "decoder_input_ids": ids(1, 32)},
            use_cache=False,
        ),
    ),
    "wav2vec2": ("wav2vec2-base, 4 s", library_model("Wav2Vec2", {"input_values": noise(1, 64_000)})),
    "tagger": (
        "two bidirectional LSTM layers of 256, 16 sentences of 64 words",
        lambda: (Tagger(20_000, 128, 256, 2), {"ids": ids(16, 64)}),
    ),
    "recommender": ("eight EmbeddingBags of 100,000 x 64, about 20 ids a bag, batch 256", recommender),
}


def main():
    names = parse_names(__doc__, REALISTIC)
    print("| Architecture | Parity | Compile (s) | TorchKiln (ms) | Speed-up |\n|---|---|--:|--:|--:|")
    missed = False
    for name in names:
        size, builder = REALISTIC[name]
        model, inputs = seeded(builder)
        report = torchkiln.compare(model, example_kwargs=inputs, timing_budget_s=2)
        verdict, timing = report.parity.verdict, report.timing
        missed |= verdict != "pass" or timing.speedup < TARGET
        figures = f"{timing.compile_s:.0f} | {timing.compiled_ms.median:.3g} | {timing.speedup:.2f}"
        print(f"| {size} | {verdict} | {figures} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

"""Well-known architectures at tiny sizes: `model, inputs = build(name)`."""

import itertools

import torch
import transformers
from torch import nn

from tests.frontend.lowering.against_eager import randint, randn

IDS, PIXELS = randint(0, 50, 2, 7), randn(1, 3, 32, 32)
TEXT = {"input_ids": IDS, "attention_mask": (torch.arange(7) < torch.tensor([[7], [4]])).long()}
LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}


def library_model(kind, inputs, **config):
    return lambda: (
        getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**config)),
        inputs,
    )


class CachedLlama(nn.Module):
    """One decoding step, with grouped-query attention and a gated feed-forward layer."""

    def __init__(self, **config):
        super().__init__()
        self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**config))

    def forward(self, ids, keys, values):
        cache = transformers.DynamicCache()
        for layer, pair in enumerate(zip(keys, values, strict=True)):
            cache.update(*pair, layer)
        logits = self.model(ids, past_key_values=cache).logits
        return logits, [layer.keys for layer in cache.layers], [layer.values for layer in cache.layers]


def convolutions(inputs, outputs):
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.SiLU()),
        *(nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()),
    )


class UNet(nn.Module):
    """Goes up by transposed convolution and by bilinear interpolation in turn."""

    def __init__(self, widths):
        super().__init__()
        self.down = nn.ModuleList(map(convolutions, [3, *widths], widths))
        self.up = nn.ModuleList(
            nn.Sequential(nn.Conv2d(wide, narrow, 1), nn.Upsample(scale_factor=2, mode="bilinear"))
            if level % 2
            else nn.ConvTranspose2d(wide, narrow, 2, 2)
            for level, (narrow, wide) in enumerate(itertools.pairwise(widths))
        )
        self.merge = nn.ModuleList(convolutions(2 * width, width) for width in widths[:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, image):
        skips = [self.down[0](image)]
        for down in self.down[1:]:
            skips.append(down(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for up, merge in zip(reversed(self.up), reversed(self.merge), strict=True):
            x = merge(torch.cat([skips.pop(), up(x)], 1))
        return self.head(x)


class Tagger(nn.Module):
    def __init__(self, words, width, hidden, layers):
        super().__init__()
        self.embed, self.tags = nn.Embedding(words, width), nn.Linear(2 * hidden, 17)
        self.lstm = nn.LSTM(width, hidden, layers, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.tags(self.lstm(self.embed(ids))[0]).log_softmax(-1)


def perceptron(*widths):
    return nn.Sequential(
        *(part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU()))
    )


class Recommender(nn.Module):
    """Scores the pairwise products of pooled embeddings. `tags` has bags of one size, the histories any."""

    def __init__(self, tables, items, width):
        super().__init__()
        self.histories = nn.ModuleList(nn.EmbeddingBag(items, width) for _ in range(tables - 1))
        self.tags = nn.EmbeddingBag(items, width, mode="sum")
        self.bottom = perceptron(13, 8 * width, 4 * width, width)
        self.top = perceptron(width + tables * (tables + 1) // 2, 8 * width, 4 * width)
        self.score = nn.Linear(4 * width, 1)

    def forward(self, histories, offsets, tags, dense):
        bags = [table(ids, offsets) for table, ids in zip(self.histories, histories, strict=True)]
        dense = self.bottom(dense)
        features = torch.stack([*bags, self.tags(tags), dense], 1)
        rows, columns = torch.tril_indices(len(bags) + 2, len(bags) + 2, -1)
        pairs = (features @ features.mT)[:, rows, columns]
        return self.score(self.top(torch.cat([dense, pairs], 1))).sigmoid()


ARCHITECTURES = {
    "vit": library_model("ViT", {"pixel_values": PIXELS}, **LAYER, image_size=32, patch_size=8),
    "swin": library_model(
        "Swin",
        {"pixel_values": PIXELS},
        image_size=32,
        embed_dim=8,
        depths=[2, 1],
        num_heads=[2, 2],
        window_size=4,
    ),
    "convnext": library_model(
        "ConvNext", {"pixel_values": PIXELS}, num_stages=2, hidden_sizes=[8, 16], depths=[1, 1]
    ),
    "efficientnet": library_model(
        "EfficientNet",
        {"pixel_values": PIXELS},
        **{"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320, "initializer_range": 0.5},
        **{"kernel_sizes": [3, 5], "in_channels": [32, 16], "out_channels": [16, 24], "strides": [1, 2]},
        **{"num_block_repeats": [1, 1], "expand_ratios": [1, 6]},
    ),
    "bert": library_model("Bert", TEXT, **LAYER, vocab_size=50),
    "gpt2": library_model("GPT2", TEXT, n_embd=16, n_layer=1, n_head=2, vocab_size=50, use_cache=False),
    "t5": library_model(
        "T5",
        {**TEXT, "decoder_input_ids": IDS[:, :3].clone()},
        **{
            "vocab_size": 50,
            "d_model": 16,
            "d_kv": 8,
            "d_ff": 24,
            "num_layers": 1,
            "num_heads": 2,
            "use_cache": False,
        },
    ),
    "whisper": library_model(
        "Whisper",
        {"input_features": randn(2, 8, 20), "decoder_input_ids": IDS},
        **{"vocab_size": 50, "pad_token_id": 0, "num_mel_bins": 8, "d_model": 12, "max_source_positions": 10},
        **{
            "encoder_layers": 1,
            "decoder_layers": 1,
            "encoder_ffn_dim": 8,
            "decoder_ffn_dim": 8,
            "use_cache": False,
        },
    ),
    "wav2vec2": library_model(
        "Wav2Vec2",
        {"input_values": randn(1, 200)},
        **LAYER,
        **{"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]},
        **{"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2},
    ),
    "llama": lambda: (
        CachedLlama(**LAYER, vocab_size=50, num_key_value_heads=1),
        {"ids": IDS[:, :2], "keys": [randn(2, 1, 5, 8)], "values": [-randn(2, 1, 5, 8)]},
    ),
    "unet": lambda: (UNet([4, 8, 8]), {"image": PIXELS}),
    "tagger": lambda: (Tagger(50, 8, 6, 1), {"ids": IDS[:, :4]}),
    "recommender": lambda: (
        Recommender(2, 50, 8),
        {"histories": [IDS[0].clone()], "offsets": torch.tensor([0, 3]), "tags": IDS, "dense": randn(2, 13)},
    ),
}


def seeded(builder):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, inputs = builder()
    return model.eval().requires_grad_(False), inputs


def build(name):
    return seeded(ARCHITECTURES[name])

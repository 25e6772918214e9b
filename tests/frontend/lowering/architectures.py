"""Well-known architectures at tiny sizes: `model, inputs = build(name)`."""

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

    def __init__(self):
        super().__init__()
        self.model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**LAYER, vocab_size=50, num_key_value_heads=1)
        )

    def forward(self, ids, keys, values):
        cache = transformers.DynamicCache()
        cache.update(keys, values, 0)
        return self.model(ids, past_key_values=cache).logits, cache.layers[0].keys, cache.layers[0].values


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
        self.bottom = nn.Sequential(
            nn.MaxPool2d(2), nn.Conv2d(4, 8, 3, padding=1), nn.ConvTranspose2d(8, 4, 2, 2)
        )
        self.head = nn.Sequential(nn.Conv2d(8, 2, 1), nn.Upsample(scale_factor=2, mode="bilinear"))

    def forward(self, image):
        skip = self.down(image)
        return self.head(torch.cat([skip, self.bottom(skip)], 1))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.tags = nn.Embedding(50, 8), nn.Linear(12, 5)
        self.lstm = nn.LSTM(8, 6, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.tags(self.lstm(self.embed(ids))[0]).log_softmax(-1)


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.history, self.tags = nn.EmbeddingBag(50, 8), nn.EmbeddingBag(50, 8, mode="sum")
        self.score = nn.Linear(3, 1)

    def forward(self, history, offsets, tags, dense):
        features = torch.stack([self.history(history, offsets), self.tags(tags), dense], 1)
        rows, columns = torch.tril_indices(3, 3, -1)
        return self.score((features @ features.mT)[:, rows, columns]).sigmoid()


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
        CachedLlama(),
        {"ids": IDS[:, :2], "keys": randn(2, 1, 5, 8), "values": -randn(2, 1, 5, 8)},
    ),
    "unet": lambda: (UNet(), {"image": PIXELS}),
    "tagger": lambda: (Tagger(), {"ids": IDS[:, :4]}),
    "recommender": lambda: (
        Recommender(),
        {"history": IDS[0].clone(), "offsets": torch.tensor([0, 3]), "tags": IDS, "dense": randn(2, 8)},
    ),
}


def build(name):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, inputs = ARCHITECTURES[name]()
    return model.eval().requires_grad_(False), inputs

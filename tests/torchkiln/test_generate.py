"""`generate()` of `transformers` gives eager's tokens with a compiled `forward`."""

import pytest
import torch
import transformers

VOCABULARY = 200


def llama():
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(
            vocab_size=VOCABULARY, hidden_size=32, intermediate_size=48, num_hidden_layers=1,
            num_attention_heads=4, num_key_value_heads=2, initializer_range=0.5,
        )
    )  # fmt: skip


def gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=VOCABULARY, n_layer=2, n_embd=32, n_head=2, initializer_range=0.5,
            bos_token_id=1, eos_token_id=2,
        )
    )  # fmt: skip


def t5():
    return transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=VOCABULARY, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4,
            decoder_start_token_id=0, initializer_factor=3.0,
        )
    )  # fmt: skip


def whisper():
    return transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(
            vocab_size=VOCABULARY, d_model=32, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2,
            decoder_attention_heads=2, encoder_ffn_dim=48, decoder_ffn_dim=48, num_mel_bins=8,
            max_source_positions=20, max_target_positions=32, pad_token_id=0, bos_token_id=1, eos_token_id=2,
            decoder_start_token_id=3, begin_suppress_tokens=None, init_std=0.5,
        )
    )  # fmt: skip


# A batch, the length of its prompts, and options. The first prompt of several is padded.
REQUESTS = {
    "greedy": (1, 6, {}),
    "one token": (1, 1, {}),
    "padded": (3, 7, {}),
    "beams": (1, 5, {"num_beams": 3}),
    "static": (1, 6, {"cache_implementation": "static"}),
    "static padded": (2, 7, {"cache_implementation": "static"}),
}
SLOW = [
    *(
        (make, request)
        for make in (llama, gpt2, t5)
        for request in REQUESTS
        if (make, request) != (llama, "padded")
    ),
    *((whisper, request) for request in ("greedy", "padded", "beams", "static")),
]


def prompts(model, batch, length):
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(batch, 8, 40)}
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, : 2 * (batch > 1)] = 0
    return {"input_ids": torch.randint(3, VOCABULARY, (batch, length)) * mask, "attention_mask": mask}


@pytest.mark.parametrize(
    ("make", "kind"), [(llama, "padded"), *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)]
)
def test_tokens_are_eagers(make, kind):
    torch.manual_seed(0)
    torch.compiler.reset()
    model, (batch, length, options) = make().eval(), REQUESTS[kind]
    calls = [prompts(model, batch, length) for _ in range(2)]

    def generated():
        settings = {"do_sample": False, "pad_token_id": 0, "min_new_tokens": 8, "max_new_tokens": 8}
        return [model.generate(**call, **options, **settings).tolist() for call in calls]

    expected = generated()
    assert expected[0] != expected[1]
    # With `fullgraph`, Dynamo raises where it would have left anything to eager.
    for part in (model, model.get_encoder()) if model.config.is_encoder_decoder else [model]:
        part.forward = torch.compile(part.forward, backend="torchkiln", dynamic=True, fullgraph=True)
    assert generated() == expected

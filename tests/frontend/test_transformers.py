import subprocess
import sys

import torch
import transformers

from tests.frontend.interpreted import Interpreted
from torchkiln.frontend.program.evaluation import leaves

WITHOUT_TRANSFORMERS = """
import sys
sys.modules["transformers"] = None
import torch
from torchkiln.frontend.capture.capture import capture
from torchkiln.frontend.program.evaluation import evaluate, leaves
from torchkiln.frontend.loading.load import load

for name in ("bert", "gpt2"):
    model = load(f"{name}.pt2")
    call = model.examples
    program = capture(model, call.args, call.kwargs)
    tensors = program.signature.flatten(call.args, call.kwargs)
    result = program.signature.rebuild(evaluate(program, tensors), tensors)
    expected = torch.load(f"{name}.expected")
    torch.testing.assert_close(leaves(result), expected)
    torch.testing.assert_close(result.last_hidden_state, expected[0])
    call = model.assemble({argument.name: tensor for argument, tensor in zip(model.arguments, tensors)})
    torch.testing.assert_close(leaves(model.eager(*call.args, **call.kwargs)), expected)
    print(*(argument.name for argument in model.arguments))
"""


def gpt2():
    config = transformers.GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=20, n_positions=16)
    return transformers.GPT2Model(config).eval()


def test_archives_from_transformers_run_where_it_cannot_be_imported(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    bert = transformers.BertModel(transformers.BertConfig(vocab_size=20, **sizes)).eval()
    decoder, ids = gpt2(), torch.tensor([[1, 2, 3]])
    with torch.no_grad():
        calls = {
            "bert": (bert, lambda: {"input_ids": ids, "attention_mask": torch.tensor([[1, 1, 0]])}),
            "gpt2": (decoder, lambda: {"input_ids": ids, "past_key_values": decoder(ids).past_key_values}),
        }
        for name, (model, kwargs) in calls.items():
            torch.save(leaves(model(**kwargs())), tmp_path / f"{name}.expected")
            torch.export.save(torch.export.export(model, (), kwargs()), tmp_path / f"{name}.pt2")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_TRANSFORMERS], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == [
        "input_ids attention_mask",
        "input_ids past_key_values_key_cache_0 past_key_values_value_cache_0",
    ], done.stderr


def test_a_live_model_returns_its_own_classes_at_any_length():
    model = gpt2()
    captured = Interpreted(model, (), {"input_ids": torch.tensor([[1, 2, 3]])}, {"input_ids": [0, 1]})
    for ids in (torch.randint(20, (3, 7)), torch.tensor([[4]])):
        result, expected = captured(ids), model(ids)
        assert type(result) is type(expected)
        assert isinstance(result.past_key_values, transformers.DynamicCache)
        torch.testing.assert_close(leaves(result), leaves(expected))


def test_an_encoder_decoder_returns_both_its_caches():
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = transformers.T5Model(config).eval()
    kwargs = {"input_ids": torch.tensor([[1, 2, 3]]), "decoder_input_ids": torch.tensor([[4, 5]])}
    result = Interpreted(model, (), kwargs)(**kwargs)
    assert isinstance(result.past_key_values, transformers.EncoderDecoderCache)
    torch.testing.assert_close(leaves(result), leaves(model(**kwargs)))

"""Hugging Face folders on the command line, with tiny random models. Nothing is fetched."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file

import torchkiln
from tests.service.server import Server
from torchkiln._cli import main
from torchkiln._hub.calls import HubModel
from torchkiln._hub.loading import load_pretrained
from torchkiln._hub.names import is_hub_model

LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "kiln", "is", "hot", "clay"]
MODELS = {
    "BertForSequenceClassification": {**LAYER, "vocab_size": 10, "max_position_embeddings": 16},
    "ViTForImageClassification": {**LAYER, "image_size": 16, "patch_size": 8},
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 30, "initializer_range": 0.5},
    "T5ForConditionalGeneration": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "vocab_size": 30},
    "Wav2Vec2ForCTC": {**LAYER, "conv_dim": [4] * 7},
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(name):
        torch.manual_seed(0)
        kind, folder = getattr(transformers, name), tmp_path_factory.mktemp(name)
        kind(kind.config_class(**MODELS[name])).save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def command(capsys):
    return lambda *words: (main(list(map(str, words))), *capsys.readouterr())


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path / "data") as running:
        yield running


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.slow
def test_a_text_file_goes_through_the_tokenizer(saved, command, tmp_path, request, is_remote):
    folder = saved("BertForSequenceClassification")
    transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)}).save_pretrained(folder)
    (tmp_path / "lines").write_text("[MASK] is hot\r\n\r\nclay\r\n" + "a kiln " * 40, encoding="utf-16")
    flags = ["--dataset", tmp_path / "lines", "--worst-samples", tmp_path, "--json", "--timing-budget", 0]
    where = ["--server", request.getfixturevalue("server").url] if is_remote else []
    status, out, _ = command("run", folder, *flags, *where)
    assert load_file(tmp_path / "sample_1.safetensors")["input_ids"].tolist() == [[2, 9, 3]]
    report = json.loads(out)
    assert (status, report["outputs"][0]["key"], report["outputs"][0]["shape"]) == (0, "logits", [1, 2])
    assert [each["name"] for each in report["inputs"]] == ["input_ids", "attention_mask", "token_type_ids"]
    worst = sorted(report["dataset"]["worst"], key=lambda sample: sample["index"])
    assert [sample["inputs"][0]["shape"][1] for sample in worst] == [5, 3, 16]
    assert "line 4" in worst[2]["name"]


def test_a_folder_of_images_goes_through_the_processor(saved, command, tmp_path):
    folder = saved("ViTForImageClassification")
    (tmp_path / "cats").mkdir()
    (tmp_path / "labels.txt").write_text("cats")
    for name, mode in {"cats/a.JPG": "L", "b.png": "RGBA"}.items():
        Image.new(mode, (30, 20), "grey").save(tmp_path / name)
    assert "has no image processor" in command("run", folder, "--dataset", tmp_path)[2]
    assert "takes no text" in command("run", folder, "--dataset", tmp_path / "labels.txt")[2]
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 16, "width": 16}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    status, out, _ = command("run", folder, "--dataset", tmp_path, "--timing-budget", 0)
    assert status == 0 and "2 samples: 0 fail" in out and "cats/a.JPG" in out
    (tmp_path / "a.png").write_text("no image")
    assert "sample 0 (a.png) cannot be used" in command("run", folder, "--dataset", tmp_path)[2]


def test_an_exported_decoder_generates_with_its_cache_as_transformers_does(saved, command, tmp_path):
    folder = saved("GPT2LMHeadModel")
    status, out, _ = command("export", folder, "-o", tmp_path / "gpt2.pt2")
    assert status == 0 and "past_key_values_0_key: float32[?, 2, ?, 8]" in out
    step = torchkiln.compile(tmp_path / "gpt2.pt2")
    ids, mask = torch.tensor([[0, 0, 5], [7, 8, 9]]), torch.tensor([[0, 0, 1], [1, 1, 1]])
    original = transformers.AutoModelForCausalLM.from_pretrained(folder)
    options = {"do_sample": False, "pad_token_id": 0, "output_logits": True, "return_dict_in_generate": True}
    expected = original.generate(ids, attention_mask=mask, max_new_tokens=3, **options).logits
    cache = [dict.fromkeys(("key", "value"), torch.empty(2, 2, 0, 8))]
    for logits in expected:
        result = step(input_ids=ids, attention_mask=mask, past_key_values=cache)
        torch.testing.assert_close(result["logits"][:, -1], logits, rtol=1e-4, atol=1e-4)
        ids, cache = logits.argmax(-1, keepdim=True), result["past_key_values"]
        mask = torch.cat([mask, torch.ones_like(ids)], 1)
    with pytest.raises(torchkiln.TorchKilnError, match="as long as the cache"):
        step(input_ids=ids, attention_mask=mask.repeat(1, 2), past_key_values=cache)


def test_a_decoder_is_checked_on_token_ids_alone(saved, command, tmp_path):
    np.save(tmp_path / "ids.npy", np.array([[3, 4, 5]]))
    status, out, _ = command("check", saved("GPT2LMHeadModel"), "--inputs", tmp_path / "ids.npy")
    assert status == 0 and "loaded as GPT2LMHeadModel" in out and "without one" not in out


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        (
            "T5ForConditionalGeneration",
            {"input_ids": [0, 1], "attention_mask": [0, 1], "decoder_input_ids": [0, 1]},
        ),
        ("Wav2Vec2ForCTC", {"input_values": [0, 1]}),
        ("ViTForImageClassification", {"pixel_values": [0]}),
    ],
)
def test_the_config_tells_the_inputs_and_their_dynamic_axes(saved, name, axes):
    hub = HubModel(load_pretrained(saved(name)))
    assert hub.dynamic_axes == axes
    assert hub.module(**hub.other).logits.isfinite().all()


def test_code_in_the_folder_is_never_run(command, tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = {
        "model_type": "custom",
        "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, _, err = command("run", tmp_path)
    assert (status, "never runs" in err, (tmp_path / "ran").exists()) == (2, True, False)


def test_a_folder_that_is_no_model_is_named(command, tmp_path):
    assert "without config.json" in command("check", tmp_path)[2]
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    status, _, err = command("export", tmp_path, "-o", tmp_path / "model.pt2")
    assert (status, "cannot load" in err, (tmp_path / "model.pt2").exists()) == (2, True, False)


def test_a_mistyped_file_is_not_taken_for_an_id(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    names = ["gpt2", "org/name-v1.5", "models", "model.pt2", "models/resnet", "a/b/c", "/absent", "two words"]
    assert [name for name in names if is_hub_model(Path(name))] == names[:3]

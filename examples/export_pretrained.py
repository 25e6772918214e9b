"""Export two pretrained models from huggingface.co: python examples/export_pretrained.py FOLDER

Needs `pip install transformers`. The server does not: the archives run without it.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoModelForImageClassification, AutoTokenizer

RESNET = "microsoft/resnet-50"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def export_resnet(folder: Path) -> None:
    """The example input is saved in the archive, so the model can be posted alone."""
    model = AutoModelForImageClassification.from_pretrained(RESNET).eval()
    pixel_values = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    torch.export.save(
        torch.export.export(model, (), {"pixel_values": pixel_values}), folder / "resnet-50.pt2"
    )


def export_minilm(folder: Path) -> None:
    """Exported on one sentence and run on another of the same padded length, bound by name."""
    model, tokenizer = AutoModel.from_pretrained(MINILM).eval(), AutoTokenizer.from_pretrained(MINILM)

    def tokens(sentence: str) -> dict[str, torch.Tensor]:
        return dict(tokenizer(sentence, padding="max_length", max_length=64, return_tensors="pt"))

    torch.export.save(torch.export.export(model, (), tokens("An example.")), folder / "minilm.pt2")
    inputs = tokens("A kiln turns soft clay into something that lasts.")
    np.savez(folder / "minilm-inputs.npz", **{name: tensor.numpy() for name, tensor in inputs.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    export_resnet(folder)
    export_minilm(folder)

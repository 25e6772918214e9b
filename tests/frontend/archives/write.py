"""Writes the archives beside this file, with the PyTorch that runs it: `python write.py`.

Each folder is named after the release that wrote it, a CPU build from conda-forge or PyPI on Python 3.11.
The archives are as `torch.export.save` left them, but for three edits: they are compressed, their stack
traces lose their folders, and those named `*_gpu` have every device changed to the first CUDA device, in the
graph and in the pickled storages. It needs nothing but PyTorch, from 2.4 on.
"""

import collections
import dataclasses
import io
import json
import re
import zipfile
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.export import Dim

Best = collections.namedtuple("Best", ["score", "label"])


@dataclasses.dataclass
class Prediction:
    logits: torch.Tensor
    best: Best


def wave(*shape):
    """The same values under every release, which a seed does not promise."""
    return torch.arange(torch.Size(shape).numel()).mul(1.7).sin().reshape(shape)


class Tagger(nn.Module):
    """Has every kind of weight, state, a device in its code, derived sizes, and classes for its result."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(4, 4)
        self.head = nn.Linear(4, 4, bias=False)
        self.head.weight = self.hidden.weight = nn.Parameter(wave(4, 4))
        self.hidden.bias = nn.Parameter(wave(4))
        self.register_buffer("calls", torch.ones(()))
        self.register_buffer("shift", wave(4) * 2, persistent=False)
        self.gain = wave(4) + 3

    def forward(self, x, power, *, mask):
        self.calls.add_(1)
        x = self.hidden(x) + torch.arange(x.size(1), device=x.device)[:, None] + self.shift
        x = x.masked_fill(mask[..., None], -torch.inf).softmax(1) ** power
        logits = self.head(x.flatten(0, 1)) * self.gain * self.calls
        return Prediction(logits, Best(*logits.max(-1)))


class Branching(nn.Module):
    """Has subgraphs, and a size that is computed from another."""

    def forward(self, x):
        with torch.no_grad():
            doubled = x * 2
        chosen = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (doubled,))
        return chosen, torch.ones((x.size(0) + 5) // 2)


class Selecting(nn.Module):
    """Has an argument in a container, and a size that comes from data."""

    def forward(self, batch):
        return batch["values"][batch["values"] > 0]


def tagger_call(batch=2, length=3):
    return (wave(batch, length, 4), 2), {"mask": torch.arange(length).expand(batch, -1).contiguous() == 1}


def saved(program, gpu=False):
    def on_gpu(entry):
        return {"type": "cuda", "index": 0} if entry.get("type") == "cpu" else entry

    plain, edited = io.BytesIO(), io.BytesIO()
    with mock.patch("torch.serialization.location_tag", return_value="cuda:0" if gpu else "cpu"):
        torch.export.save(program, plain)
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(edited, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith(".json"):
                text = json.dumps(json.loads(data, object_hook=on_gpu)) if gpu else data.decode()
                data = re.sub(r'(File \\")([^"]*site-packages/|[^"]*/)', r"\1", text)
            new.writestr(name, data)
    return edited.getvalue()


def main():
    torch.export.register_dataclass(Prediction, serialized_type_name="tagger.Prediction")
    torch.utils._pytree._register_namedtuple(Best, serialized_type_name="tagger.Best")
    sizes = {0: Dim("batch", max=64), 1: Dim("length", max=512)}
    shapes = {"x": sizes, "power": None, "mask": sizes}
    tagger = torch.export.export(Tagger().eval(), *tagger_call(), dynamic_shapes=shapes)
    branching = torch.export.export(Branching(), (wave(6),), dynamic_shapes=({0: Dim("size", max=64)},))
    folder = Path(__file__).with_name(re.match(r"\d+\.\d+\.\d+", torch.__version__)[0])
    folder.mkdir(exist_ok=True)
    (folder / "tagger_gpu.pt2").write_bytes(saved(tagger, gpu=True))
    (folder / "branching.pt2").write_bytes(saved(branching))
    (folder / "selecting.pt2").write_bytes(saved(torch.export.export(Selecting(), ({"values": wave(6)},))))


if __name__ == "__main__":
    main()

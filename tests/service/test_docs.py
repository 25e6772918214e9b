"""The docs' Python examples run: each page's in order, beside a small model and a real server."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import torchkiln

ROOT = Path(__file__).parents[2]
EXAMPLES = {
    page.name: blocks
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_run(page, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layers = torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 2)
    model, x = torch.nn.Sequential(*layers).eval(), torch.randn(1, 256)
    torch.export.save(torch.export.export(model, (x,)), "mlp.pt2")
    address = server.url.removeprefix("http://").rstrip("/")
    script = tmp_path / "example.py"  # in a file, since TorchScript reads its source
    script.write_text("\n".join(EXAMPLES[page]).replace("127.0.0.1:8000", address))
    try:
        runpy.run_path(
            str(script),
            {"torch": torch, "torchkiln": torchkiln, "model": model, "x": x, "aten": torch.ops.aten},
        )
    finally:
        torch.compiler.reset()

"""Does once, in the workers' parent, the importing that PyTorch leaves until first use."""

import io

import torch


def warm_up() -> None:
    """Starts no thread and makes no MLIR context: neither survives a fork."""
    torch.set_num_threads(1)
    archive = io.BytesIO()
    torch.export.save(torch.export.export(torch.nn.Linear(2, 2), (torch.ones(1, 2),)), archive)
    archive.seek(0)
    torch.export.load(archive).run_decompositions().module()

"""Writes a compiled model as an artifact."""

import dataclasses
from collections.abc import Sequence

import torch

from torchkiln._artifact.describing import describe
from torchkiln._artifact.format import write_blocks
from torchkiln._build import Build
from torchkiln._system.files import FilePath
from torchkiln.backend.runtime.instance import Instance


def save_artifact(path: FilePath, build: Build, instance: Instance, state: Sequence[torch.Tensor]) -> None:
    description = describe(build).model_dump_json(exclude_defaults=True).encode()
    code = dataclasses.replace(build.executable, texts={}).to_bytes()
    buffers = [tensor.contiguous().reshape(-1).view(torch.uint8).numpy() for tensor in state]
    write_blocks(path, [description, code, *buffers, *instance.packed()])

"""Writes a compiled model as an artifact."""

import dataclasses
from collections.abc import Sequence
from importlib import metadata

import torch

from torchkiln._artifact.description import Description
from torchkiln._artifact.format import write_blocks
from torchkiln._build import Build
from torchkiln._dtypes import dtype_name
from torchkiln._fallback.executable import PartitionedExecutable
from torchkiln._system.files import FilePath
from torchkiln.backend.runtime.instance import Instance
from torchkiln.frontend.calling.contract import ArrayType


def save_artifact(path: FilePath, build: Build, instance: Instance, state: Sequence[torch.Tensor]) -> None:
    if isinstance(build.executable, PartitionedExecutable):
        raise build.executable.no_artifact()
    description = _describe(build, state).model_dump_json(exclude_defaults=True).encode()
    code = dataclasses.replace(build.executable, texts={}).to_bytes()
    buffers = [tensor.contiguous().reshape(-1).view(torch.uint8).numpy() for tensor in state]
    write_blocks(path, [description, code, *buffers, *instance.packed()])


def _describe(build: Build, state: Sequence[torch.Tensor]) -> Description:
    program = build.program
    with torch.random.fork_rng(devices=[]):
        is_random, contract = bool(build.lowered.seeds()), program.binder.stored_contract()
    return Description(
        **dict(contract),
        made_by=f"torchkiln {metadata.version('torchkiln')}",
        state=tuple(
            ArrayType(name=weight.name, dtype=dtype_name(tensor.dtype), shape=tuple(tensor.shape))
            for weight, tensor in zip(program.state, state, strict=True)
        ),
        result_dtypes=tuple(dtype_name(node.meta["val"].dtype) for node in program.results),
        is_random=is_random,
    )

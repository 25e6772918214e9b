"""Writes a compiled model as an artifact."""

import hashlib
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchkiln._artifact.description import Contents, Description, StoredVariant, Version
from torchkiln._artifact.format import write_blocks
from torchkiln._bound import BoundModel
from torchkiln._build import Build
from torchkiln._dtypes import dtype_name
from torchkiln._errors import Code, TorchKilnError
from torchkiln._fallback.executable import PartitionedExecutable
from torchkiln._system.files import FilePath
from torchkiln._system.installation import release_name
from torchkiln.backend.options import PIPELINES
from torchkiln.backend.runtime.cpu import LEVELS
from torchkiln.backend.runtime.executable import Executable
from torchkiln.frontend.calling.contract import ArrayType


def check_savable(build: Build) -> None:
    if isinstance(build.executable, PartitionedExecutable):
        raise build.executable.no_artifact()
    if build.options.pipeline not in PIPELINES:
        raise TorchKilnError(
            "No artifact is made of code from your own pipeline, which is called in another way.",
            code=Code.UNSUPPORTED_FORMAT,
            hint="Compile the model with the tuned or the reference pipeline.",
        )


def save_artifact(path: FilePath, versions: Sequence[BoundModel]) -> None:
    """The versions share their state, and its lock."""
    with versions[0].state_lock:
        state = {
            weight.name: tensor.clone(memory_format=torch.contiguous_format)
            for bound in versions
            for weight, tensor in zip(bound.build.program.state, bound.state, strict=True)
        }
    blocks = _Blocks()
    contents = Contents(
        versions=tuple(
            Version(description=_describe(bound.build, bound.state), variants=_variants(bound, blocks))
            for bound in versions
        ),
        state={name: blocks.add(t.reshape(-1).view(torch.uint8).numpy()) for name, t in state.items()},
    )
    write_blocks(path, [contents.model_dump_json(exclude_defaults=True).encode(), *blocks.stored])


class _Blocks:
    """The blocks after the first. Equal ones are stored once."""

    def __init__(self) -> None:
        self.stored: list[Any] = []
        self._numbers: dict[bytes, int] = {}

    def add(self, block: Any) -> int:
        number = self._numbers.setdefault(hashlib.sha256(block).digest(), len(self.stored) + 1)
        if number > len(self.stored):
            self.stored.append(block)
        return number


def _variants(bound: BoundModel, blocks: _Blocks) -> tuple[StoredVariant, ...]:
    executable, variants = bound.build.executable, {}
    assert isinstance(executable, Executable)
    executables, instances = (executable, *executable.siblings), (bound.instance, *bound.instance.siblings)
    for code, instance in zip((each.target_code for each in executables), instances, strict=True):
        cuts = [stage.constant_cuts for stage in code.manifest.stages or [code.manifest]]
        pieces = map(np.split, instance.packed(), itertools.chain(cuts, itertools.repeat(())))
        variants[code.manifest.level] = StoredVariant(
            code=blocks.add(code.to_bytes()), weights=tuple(tuple(map(blocks.add, each)) for each in pieces)
        )
    return tuple(variants[level] for level in reversed(LEVELS) if level in variants)


def _describe(build: Build, state: Sequence[torch.Tensor]) -> Description:
    program = build.program
    with torch.random.fork_rng(devices=[]):
        is_random, contract = bool(build.lowered.seeds()), program.binder.stored_contract()
    return Description(
        **dict(contract),
        made_by=release_name(),
        state=tuple(
            ArrayType(name=weight.name, dtype=dtype_name(tensor.dtype), shape=tuple(tensor.shape))
            for weight, tensor in zip(program.state, state, strict=True)
        ),
        result_dtypes=tuple(dtype_name(node.meta["val"].dtype) for node in program.results),
        is_random=is_random,
        precision=build.precision,
    )

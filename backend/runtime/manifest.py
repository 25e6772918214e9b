"""What the runtime needs to know about a piece of native code."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from torchkiln._dtypes import BY_MLIR
from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.control import Control

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorType:
    """A tensor's dtype and shape.

    None stands for a dynamic size, and `names` ties those that must be equal. `typical` holds the example's
    sizes, for tuning.
    """

    dtype: str
    shape: tuple[int | None, ...]
    names: tuple[str, ...] = ()
    typical: tuple[int, ...] = ()

    @property
    def numpy_type(self) -> np.dtype[np.generic]:
        return np.dtype(BY_MLIR[self.dtype].numpy)


@dataclass(frozen=True)
class EntrySignature:
    weights: tuple[TensorType, ...]
    inputs: tuple[TensorType, ...]
    results: tuple[TensorType, ...]


@dataclass(frozen=True)
class KernelInfo:
    """One kernel call. `nodes` names the graph nodes that it computes."""

    name: str
    kind: str
    nodes: tuple[str, ...]
    plain_loops: bool


@dataclass(frozen=True)
class KernelProfile:
    kernel: KernelInfo
    seconds: float
    flops: int
    bytes: int


@dataclass(frozen=True)
class Probe:
    """Where a node's value lies once kernel `after` has run: in a result, or else in the workspace."""

    node: str
    after: int
    dtype: str
    shape: Shape
    byte_strides: Shape
    byte_offset: int
    result: int | None


@dataclass(frozen=True)
class Manifest:
    """The description of a piece of native code. Its field names are a stored format.

    `convention` is "frame" for the tuned pipeline and "memref" for MLIR's standard C interface. A "staged"
    program is several of the first kind, its `stages`, run as `control` says.
    """

    convention: Literal["frame", "memref", "staged"]
    level: str
    signature: EntrySignature
    kernels: tuple[KernelInfo, ...]
    messages: tuple[str, ...]
    constant_bytes: int = 0
    copied_weights: tuple[tuple[int, int], ...] = ()  # each one's number, and its offset among the constants
    preparation_kernels: int = 0
    probes: tuple[Probe, ...] = ()
    stages: tuple["Manifest", ...] = ()
    control: Control | None = None
    constant_cuts: tuple[int, ...] = ()  # page boundaries between the constants' large buffers
    extensions: tuple[str, ...] = ()  # the features beyond `level` that the code uses
    in_place: tuple[tuple[int, int], ...] = ()  # pairs of a result and an input that may share memory

    def failure(self, status: int, first: int, second: int) -> TorchKilnError:
        """The error for a failed check. Status n stands for message n - 1."""
        message = self.messages[status - 1].replace("{0}", str(first)).replace("{1}", str(second))
        return _failed_check(message)


def bad_size(size: int) -> TorchKilnError:
    return _failed_check(f"a size or position would be {size}")


def _failed_check(message: str) -> TorchKilnError:
    return TorchKilnError(
        f"A run-time check failed: {message}.",
        code=Code.CHECK_FAILED,
        hint="Check the sizes and values of the inputs.",
    )

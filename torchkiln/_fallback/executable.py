"""A partition whose stages are compiled, in the place of an Executable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from torchkiln._errors import Code, TorchKilnError
from torchkiln._fallback.instance import PartitionedInstance
from torchkiln._fallback.partition import Partition, eager_operations, joined
from torchkiln._fallback.stage import Stage
from torchkiln.backend.runtime.executable import Executable
from torchkiln.backend.runtime.manifest import KernelInfo
from torchkiln.frontend.program.program import origin_of


@dataclass(frozen=True)
class PartitionedExecutable:
    partition: Partition
    stages: Mapping[Stage, Executable]

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        return tuple(kernel for stage in self.stages.values() for kernel in stage.kernels)

    @property
    def cached(self) -> bool:
        return bool(self.stages) and all(stage.cached for stage in self.stages.values())

    @property
    def notes(self) -> tuple[str, ...]:
        eager = (
            f"PyTorch runs {origin_of(each.node)} ({each.why})." for each in eager_operations(self.partition)
        )
        return tuple(
            dict.fromkeys((*eager, *(note for stage in self.stages.values() for note in stage.notes)))
        )

    def ir(self, stage: str) -> str:
        return joined([each.ir(stage) for each in self.stages.values()])

    def no_artifact(self) -> TorchKilnError:
        names = dict.fromkeys(origin_of(each.node).op for each in eager_operations(self.partition))
        return TorchKilnError(
            "No artifact is made of a build that falls back, because an artifact runs without PyTorch. "
            f"This one needs it for {', '.join(names) or 'an input or a result'}.",
            code=Code.UNSUPPORTED_OPERATION,
            stage="artifact",
            hint="Replace these operations, so that the model compiles without fallback.",
        )

    def bind(self, weights: Sequence[torch.Tensor], threads: int) -> PartitionedInstance:
        return PartitionedInstance(self.partition, self.stages, weights, threads)

"""A compiled model, called like the original."""

from collections.abc import Sequence
from typing import Any

from torchkiln._artifact.saving import check_savable, save_artifact
from torchkiln._bound import BoundModel
from torchkiln._build import Build
from torchkiln._schemas.precision import Precision, PrecisionPlan
from torchkiln._system.files import FilePath
from torchkiln._versions import Versions


class CompiledModel:
    """Safe to call from several threads. Results are new tensors, without gradients.

    It holds a snapshot of the weights, and its own copy of any buffer that the model changes.
    """

    def __init__(self, build: Build, threads: int, others: Sequence[Build] = ()) -> None:
        self._versions = Versions(build, threads, others)

    @property
    def _bound(self) -> BoundModel:
        return self._versions.first

    @property
    def precision(self) -> Precision:
        """What was asked for, or "exact" if no layer was lowered."""
        return self._bound.build.precision

    @property
    def plan(self) -> PrecisionPlan | None:
        """Each layer's precision and calibration. `plan.save(path)` keeps it, to give again as `plan`."""
        return self._bound.build.plan

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        bound, inputs = self._versions.bound_for(args, kwargs)
        return bound.call(inputs)

    def refresh(self) -> None:
        """Take the model's current weights and buffers. Nothing is compiled again."""
        self._versions = self._versions.refreshed()

    def save(self, path: FilePath) -> None:
        """Write the native code, and the weights and buffers that it holds now, for `torchkiln.load`."""
        check_savable(self._bound.build)
        save_artifact(path, self._versions.for_saving())

    def ir(self, stage: str) -> str:
        """The IR at "torch", "tosa", "linalg" or "llvm", with large constants elided."""
        return self._bound.build.ir(stage)

    def __repr__(self) -> str:
        build = self._bound.build
        specs = build.program.signature.inputs
        inputs = ", ".join(f"{spec.name}: [{', '.join(map(str, spec.shape))}]" for spec in specs)
        precision = "" if self.precision == "exact" else f", {self.precision}"
        return f"<compiled model ({inputs}), {len(build.executable.kernels)} kernels{precision}>"

"""What the benchmark measured, as it is written to JSON."""

import statistics

from pydantic import Field, computed_field

from torchkiln._bench.catalogue import EAGER, OURS
from torchkiln._schemas.report import FrozenModel, Latency, OutputParity, Profile


class Memory(FrozenModel):
    """Peak resident memory beyond the loaded model."""

    compiling_mb: float
    running_mb: float


class SideResult(FrozenModel):
    latency_ms: Latency
    samples: int
    compile_s: float = Field(description="From the module to the first result, with empty caches.")
    memory: Memory
    parity: OutputParity | None = Field(description="None at a lower precision.")
    relative_error: float = Field(
        default=0.0, description="The mean, on inputs that calibration did not see."
    )


class ModelResult(FrozenModel):
    model: str
    threads: int
    sides: dict[str, SideResult]
    errors: dict[str, str] = Field(description="The sides that could not run it, and why.")
    profile: Profile | None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def speedups(self) -> dict[str, float]:
        """Each other side's median over TorchKiln's: above 1, TorchKiln is faster."""
        if OURS not in self.sides:
            return {}
        ours = self.sides[OURS].latency_ms.median
        return {name: side.latency_ms.median / ours for name, side in self.sides.items() if name != OURS}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def against_fastest(self) -> float | None:
        """The speed-up over the fastest other side, which may be eager."""
        return min(self.speedups.values(), default=None)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def error_against_fastest(self) -> float | None:
        """TorchKiln's relative error over that of the fastest peer."""
        peers = [name for name in self.speedups if name != EAGER]
        theirs = self.sides[min(peers, key=self.speedups.__getitem__)].relative_error if peers else 0
        return self.sides[OURS].relative_error / theirs if theirs else None

    def speed_over_eager(self, side: str) -> float | None:
        if side not in self.sides or EAGER not in self.sides:
            return None
        return self.sides[EAGER].latency_ms.median / self.sides[side].latency_ms.median


class Results(FrozenModel):
    cpu: str
    versions: dict[str, str]
    precision: str = "exact"
    sides: list[str]
    models: list[ModelResult]

    def by_threads(self) -> dict[int, list[ModelResult]]:
        counts = dict.fromkeys(result.threads for result in self.models)
        return {count: [result for result in self.models if result.threads == count] for count in counts}


def geometric_mean(ratios: list[float | None]) -> float | None:
    """The geometric mean, or None if a ratio is missing, since leaving a model out would bias it."""
    known = [ratio for ratio in ratios if ratio is not None]
    return statistics.geometric_mean(known) if len(known) == len(ratios) else None

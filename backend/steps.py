"""A pipeline is a list of named steps, applied by one runner."""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from torchkiln._errors import Code, TorchKilnError

Subject = TypeVar("Subject")
# Told each step's name, its seconds and what it left: a module, a Program, or None after the last.
Observer = Callable[[str, float, object], None]


@dataclass(frozen=True)
class PipelineStep(Generic[Subject]):
    """A named change to a module or program, made in place.

    An `optional` step is an optimisation, which may be left out.
    """

    name: str
    apply: Callable[[Subject], None]
    optional: bool = False


def passes(pipeline: str, *, on_functions: bool = False) -> PipelineStep[ir.Module]:
    """Upstream passes as a step, named after the first."""
    name = pipeline.split(",")[0].split("{")[0]
    nested = f"func.func({pipeline})" if on_functions else pipeline

    def apply(module: ir.Module) -> None:
        try:
            PassManager.parse(f"builtin.module({nested})", module.context).run(module.operation)
        except ir.MLIRError as error:
            raise TorchKilnError(
                f"The step {name} failed: {str(error)[:2000]}", code=Code.LOWERING_FAILED
            ) from None

    return PipelineStep(name, apply)


def run(
    steps: Iterable[PipelineStep[Subject]],
    subject: Subject,
    observer: Observer,
    disabled: frozenset[str] = frozenset(),
) -> None:
    for step in steps:
        if not (step.optional and step.name in disabled):
            start = time.perf_counter()
            step.apply(subject)
            observer(step.name, time.perf_counter() - start, subject)


def unobserved(name: str, seconds: float, subject: object) -> None:
    pass

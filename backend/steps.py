"""A pipeline is a list of named steps, applied by one runner."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from torch_mlir import ir
from torch_mlir.passmanager import PassManager

from torchkiln._errors import TorchKilnError

Subject = TypeVar("Subject")
Observer = Callable[[str, float], None]


@dataclass(frozen=True)
class Step(Generic[Subject]):
    """Changes its subject in place. An `optional` step is an optimisation: results do not rest on it."""

    name: str
    apply: Callable[[Subject], None]
    optional: bool = False


def passes(pipeline: str, *, on_functions: bool = False) -> Step[ir.Module]:
    """Upstream passes as a step, named after the first."""
    name = pipeline.split(",")[0].split("{")[0]
    nested = f"func.func({pipeline})" if on_functions else pipeline

    def apply(module: ir.Module) -> None:
        try:
            PassManager.parse(f"builtin.module({nested})", module.context).run(module.operation)
        except ir.MLIRError as error:
            raise TorchKilnError(
                f"The step {name} failed: {str(error)[:2000]}", code="lowering_failed", stage="lower"
            ) from None

    return Step(name, apply)


def run(
    steps: Iterable[Step[Subject]],
    subject: Subject,
    observer: Observer,
    disabled: frozenset[str] = frozenset(),
) -> None:
    for step in steps:
        if not (step.optional and step.name in disabled):
            with timed(step.name, observer):
                step.apply(subject)


@contextmanager
def timed(name: str, observer: Observer) -> Iterator[None]:
    start = time.perf_counter()
    yield
    observer(name, time.perf_counter() - start)


def unobserved(name: str, seconds: float) -> None:
    pass

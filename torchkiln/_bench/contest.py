"""All sides on one model, taking turns."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torchkiln._bench.catalogue import OURS
from torchkiln._bench.process import ContenderError, ContenderProcess
from torchkiln._bench.results import ModelResult, SideResult
from torchkiln._measure.timing import MIN_SAMPLES, latencies

TURN_S = 0.2


def run_contest(
    model: str, sides: Sequence[str], threads: int, seconds: float, on_stage: Callable[[str], None]
) -> ModelResult:
    """Only one side works at any moment, once all have loaded. One that fails drops out."""
    running: dict[str, ContenderProcess] = {}
    errors: dict[str, str] = {}

    @contextlib.contextmanager
    def surviving(side: str) -> Iterator[ContenderProcess]:
        try:
            yield running[side]
        except ContenderError as error:
            errors[side] = str(error)
            del running[side]

    def ask_each(method: str, *args: Any) -> dict[str, Any]:
        replies = {}
        for side in list(running):
            with surviving(side) as process:
                replies[side] = process.ask(method, *args)
        return replies

    with contextlib.ExitStack() as stack:
        on_stage(f"{model}: loading")
        for side in sides:
            running[side] = stack.enter_context(contextlib.closing(ContenderProcess(side, model, threads)))
        for side in sides:
            with surviving(side) as process:
                process.wait_until_loaded()

        on_stage(f"{model}: compiling")
        compile_s = ask_each("compile")

        on_stage(f"{model}: timing")
        turns = max(MIN_SAMPLES, round(seconds / TURN_S))
        ask_each("take_turn", seconds / turns)  # to warm up
        rounds = [ask_each("take_turn", seconds / turns) for _ in range(turns)]
        memory = ask_each("memory")
        profile = ask_each("profile").get(OURS)
        parity = ask_each("check")

    samples = {side: [sample for turn in rounds for sample in turn[side]] for side in running}
    measured = {
        side: SideResult(
            latency_ms=latencies([samples[side]])[0],
            samples=len(samples[side]),
            compile_s=compile_s[side],
            memory=memory[side],
            parity=parity[side],
        )
        for side in running
    }
    return ModelResult(model=model, threads=threads, sides=measured, errors=errors, profile=profile)

"""Benchmark one model on every side, in alternation."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torchkiln._bench.catalogue import OURS
from torchkiln._bench.process import RunnerError, RunnerProcess
from torchkiln._bench.results import ModelResult, SideResult
from torchkiln._measure.timing import MIN_SAMPLES, latencies

TURN_S = 0.2


def measure_model(
    model: str,
    sides: Sequence[str],
    threads: int,
    seconds: float,
    on_stage: Callable[[str], None],
    precision: str = "exact",
) -> ModelResult:
    """Compile and time `model`, one side at a time. A side that fails is dropped, with its error."""
    running: dict[str, RunnerProcess] = {}
    errors: dict[str, str] = {}

    def call_each(method: str | None, *args: Any) -> dict[str, Any]:
        replies = {}
        for side in list(running):
            try:
                replies[side] = running[side].call(method, *args)
            except RunnerError as error:
                errors[side] = str(error)
                del running[side]
        return replies

    with contextlib.ExitStack() as stack:
        on_stage(f"{model}: loading")
        for side in sides:
            running[side] = stack.enter_context(
                contextlib.closing(RunnerProcess(side, model, threads, precision))
            )
        call_each(None)

        on_stage(f"{model}: compiling")
        compile_s = call_each("compile")

        on_stage(f"{model}: timing")
        turns = max(MIN_SAMPLES, round(seconds / TURN_S))
        call_each("time_calls", seconds / turns)  # to warm up
        rounds = [call_each("time_calls", seconds / turns) for _ in range(turns)]
        memory = call_each("memory")
        profile = call_each("profile").get(OURS)
        parity = call_each("check") if precision == "exact" else {}
        relative_error = call_each("relative_error")

    samples = {side: [sample for turn in rounds for sample in turn[side]] for side in running}
    measured = {
        side: SideResult(
            latency_ms=latencies([samples[side]])[0],
            samples=len(samples[side]),
            compile_s=compile_s[side],
            memory=memory[side],
            parity=parity.get(side),
            relative_error=relative_error[side],
        )
        for side in running
    }
    return ModelResult(model=model, threads=threads, sides=measured, errors=errors, profile=profile)

"""Compile an OpInfo entry's samples and compare them with eager."""

import multiprocessing
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.opinfo.samples import Calls, can_be_exported, chosen_samples, kind_left_out
from torchkiln import TorchKilnError
from torchkiln._build import build
from torchkiln._compiled import CompiledModel
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.program.structure import Call

TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SECONDS_PER_ENTRY = 600
FAULTS = ("crashed", "wrong", "failed")
_WORST_FIRST = (*FAULTS, "left out", "refused", "passed")


@dataclass(frozen=True)
class Plan:
    samples: int = 20
    seed: int = 0
    pipeline: str = "tuned"


@dataclass(frozen=True)
class Verdict:
    """`passed` counts samples. "failed" is any error but a refusal that names the operation."""

    outcome: str
    detail: str = ""
    passed: int = 0
    samples: int = 0


def judge(entry: Any, dtype: torch.dtype, plan: Plan) -> Verdict:
    """The worst of the samples' outcomes. Those beside one that is left out must still not be wrong."""
    samples = chosen_samples(entry, dtype, plan.samples, plan.seed)
    kinds = [kind_left_out(entry, sample) for sample in samples]
    kept = [sample for sample, kind in zip(samples, kinds, strict=True) if kind is None]
    verdicts = [Verdict("left out", kind) for kind in kinds if kind] + _judge_all(entry, kept, plan)
    if not verdicts:
        return Verdict("left out", "no samples")
    worst = min(verdicts, key=lambda verdict: _WORST_FIRST.index(verdict.outcome))
    passed = sum(verdict.outcome == "passed" for verdict in verdicts)
    return Verdict(worst.outcome, " ".join(worst.detail.split()), passed, len(samples))


def judge_apart(entry: Any, dtype: torch.dtype, plan: Plan) -> Verdict:
    """In a fork of this process, so that a crash is one line of the report."""

    def child(reply: Connection) -> None:
        try:
            reply.send(judge(entry, dtype, plan))
        except Exception as error:
            reply.send(Verdict("crashed", repr(error)))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child, args=(sender,))
    process.start()
    sender.close()
    try:
        verdict: Verdict = receiver.recv() if receiver.poll(SECONDS_PER_ENTRY) else Verdict("crashed", "hung")
        return verdict
    except EOFError:
        process.join()
        return Verdict("crashed", f"exit status {process.exitcode}")
    finally:
        process.kill()
        process.join()


def compiled(model: torch.nn.Module, inputs: tuple[torch.Tensor, ...], plan: Plan) -> CompiledModel:
    """As `torchkiln.compile`, but it leaves the cache alone and the compiler in memory."""
    return CompiledModel(build(adopt(model), Call(inputs, {}), CompileOptions(plan.pipeline)), threads=1)


def _judge_all(entry: Any, samples: list[Any], plan: Plan) -> list[Verdict]:
    """One program holds all the samples, which is several times quicker. If it fails, each gets its own."""
    if not samples:
        return []
    model = Calls(entry, samples)
    ours, eagers = model.inputs(), model.inputs()
    expected = model(*eagers)
    try:
        actual = compiled(model, model.inputs(), plan)(*ours)
    except TorchKilnError as error:
        if len(samples) > 1:
            return [verdict for sample in samples for verdict in _judge_all(entry, [sample], plan)]
        if not can_be_exported(model):
            return [Verdict("left out", "not exportable")]
        refused = error.code in ("unsupported_operation", "unsupported_model")
        return [Verdict("refused" if refused else "failed", error.message)]
    if difference := _difference(ours, eagers):
        return [Verdict("wrong", f"an input after the call: {difference}")] * len(samples)
    return [_verdict(entry, *each) for each in zip(samples, actual, expected, strict=True)]


def _verdict(entry: Any, sample: Any, actual: list[Any], expected: list[Any]) -> Verdict:
    """Where eager's own rounding exceeds the tolerance, its result in float64 decides."""
    if (difference := _difference(actual, expected)) and _difference(actual, _exact(entry, sample, expected)):
        return Verdict("wrong", f"{difference} {sample.summary()}")
    return Verdict("passed")


def _exact(entry: Any, sample: Any, expected: list[Any]) -> list[Any]:
    """Computed in float64, then rounded to the types of `expected`."""
    model = Calls(entry, [sample])
    try:
        (exact,) = model(*(x.double() if x.is_floating_point() else x for x in model.inputs()))
    except RuntimeError:
        return expected
    pairs = zip(exact, expected, strict=True)
    return [x.to(y.dtype) if torch.is_tensor(y) and y.is_floating_point() else y for x, y in pairs]


def _difference(actual: Any, expected: Any) -> str:
    """Shapes, types, integers and the places of NaN and infinity must be equal."""
    if len(actual) != len(expected):
        return f"{len(actual)} results, not {len(expected)}"
    for place, (found, wanted) in enumerate(zip(actual, expected, strict=True)):
        tolerance = TOLERANCES.get(getattr(wanted, "dtype", torch.float32), 0)
        try:
            torch.testing.assert_close(found, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
        except (AssertionError, TypeError) as error:
            return f"result {place}: {error}"
    return ""

"""Compile an entry's samples and compare them with eager."""

import contextlib
import copy
import multiprocessing
import resource
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.opinfo.entries import Entry, Sample
from benchmarks.opinfo.guard_pages import guard_pages
from benchmarks.opinfo.resizing import resized_inputs
from benchmarks.opinfo.samples import Calls, can_be_exported, chosen_samples, kind_left_out
from torchkiln import TorchKilnError
from torchkiln._build import build
from torchkiln._compiled import CompiledModel
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.program.structure import Call

TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
TOLERANCES |= {torch.complex128: 1e-7, torch.complex64: 1e-4}
CPU_SECONDS_PER_ENTRY = 600
FAULTS = ("crashed", "wrong", "failed")
_WORST_FIRST = (*FAULTS, "left out", "refused", "passed")
_in_eager = multiprocessing.RawValue("b")  # shared with the fork, to tell whose crash it is


@dataclass(frozen=True)
class Plan:
    samples: int = 20
    seed: int = 0
    pipeline: str = "tuned"
    suite: str = "operators"
    sizes: str = "fixed"  # or "dynamic", or "edges": dynamic down to 0, with guard pages


@dataclass(frozen=True)
class Verdict:
    """ "failed" is any error but a refusal that names the operation.

    `passed` counts samples. `other_sizes` counts the calls with other sizes that matched eager, and
    `refused_sizes` those that eager takes and that got an error.
    """

    outcome: str
    detail: str = ""
    passed: int = 0
    samples: int = 0
    other_sizes: int = 0
    refused_sizes: int = 0


def judge(entry: Entry, plan: Plan) -> Verdict:
    """The worst of the samples' outcomes. Those beside one that is left out must still not be wrong."""
    samples = chosen_samples(entry, plan.samples, plan.seed)
    kinds = [kind_left_out(entry, sample) for sample in samples]
    kept = [sample for sample, kind in zip(samples, kinds, strict=True) if kind is None]
    verdicts = [Verdict("left out", kind) for kind in kinds if kind] + _judge_all(kept, plan)
    if not verdicts:
        return Verdict("left out", "no samples")
    worst = min(verdicts, key=lambda verdict: _WORST_FIRST.index(verdict.outcome))
    passed = sum(verdict.outcome == "passed" for verdict in verdicts)
    sizes = sum(each.other_sizes for each in verdicts), sum(each.refused_sizes for each in verdicts)
    detail = worst.detail or next((each.detail for each in verdicts if each.detail), "")
    return Verdict(worst.outcome, " ".join(detail.split()), passed, len(samples), *sizes)


def judge_apart(entry: Entry, plan: Plan, cpu_seconds: int = CPU_SECONDS_PER_ENTRY) -> Verdict:
    """Judges in a fork of this process, so that a crash or an endless loop is one line of the report."""

    def child(reply: Connection) -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (cpu_seconds, cpu_seconds))
        try:
            reply.send(judge(entry, plan))
        except Exception as error:
            reply.send(Verdict("crashed", repr(error)))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child, args=(sender,))
    _in_eager.value = False
    process.start()
    sender.close()
    try:
        verdict: Verdict = receiver.recv() if receiver.poll(10 * cpu_seconds) else Verdict("crashed", "hung")
        return verdict
    except EOFError:
        process.join()
        if _in_eager.value:
            return Verdict("left out", "eager crashes or hangs at other sizes")
        return Verdict("crashed", f"exit status {process.exitcode}")
    finally:
        process.kill()
        process.join()


def compiled(model: Calls, inputs: tuple[torch.Tensor, ...], plan: Plan) -> CompiledModel:
    """As `torchkiln.compile`, but it leaves the cache alone and the compiler in memory."""
    axes = tuple(dict.fromkeys(range(x.dim()), torch.export.Dim.AUTO) or None for x in inputs)
    shapes = (axes,) if plan.sizes != "fixed" and any(axes) else None
    return CompiledModel(build(adopt(model), Call(inputs, {}), CompileOptions(plan.pipeline), shapes), 1)


def _judge_all(samples: list[Sample], plan: Plan) -> list[Verdict]:
    """One program holds all the samples, which is several times quicker. If it fails, each gets its own."""
    if len(samples) != 1 and (not samples or plan.sizes != "fixed"):
        return [verdict for sample in samples for verdict in _judge_all([sample], plan)]
    model = Calls(samples)
    ours, eagers = model.inputs(), model.inputs()
    expected = model(*eagers)
    try:
        code = compiled(model, model.inputs(), plan)
        actual = code(*ours)
    except TorchKilnError as error:
        if len(samples) > 1:
            return [verdict for sample in samples for verdict in _judge_all([sample], plan)]
        if not can_be_exported(model):
            return [Verdict("left out", "not exportable")]
        refused = error.code in ("unsupported_operation", "unsupported_model")
        return [Verdict("refused" if refused else "failed", error.message)]
    if difference := _difference(ours, eagers):
        return [Verdict("wrong", f"an input after the call: {difference}")] * len(samples)
    verdicts = []
    for sample, found, wanted in zip(samples, actual, expected, strict=True):
        alone = Calls([sample])
        difference = _inexact(alone, alone.inputs(), found, wanted)
        verdicts.append(Verdict("wrong", f"{difference} {sample}") if difference else Verdict("passed"))
    if plan.sizes == "fixed" or verdicts[0].outcome != "passed":
        return verdicts
    return [_at_other_sizes(samples[0], code, plan.sizes == "edges")]


def _at_other_sizes(sample: Sample, code: CompiledModel, edges: bool) -> Verdict:
    """A size may be refused, but not be wrong. Where eager raises, the code must only not crash."""
    model, built = Calls([sample]), code._bound.build
    if note := next((note for note in built.notes if "sizes were fixed" in note), None):
        return Verdict("failed" if "has a bug" in note else "refused", note)
    shapes = [spec.shape for spec in built.program.signature.inputs]
    dynamic = [[axis for axis, size in enumerate(shape) if not isinstance(size, int)] for shape in shapes]
    matched, refusals = 0, []
    for inputs in resized_inputs(model.inputs(), dynamic, edges):
        eagers, expected = [x.clone() for x in inputs], None
        _in_eager.value = True
        with contextlib.suppress(Exception):
            (expected,) = model(*eagers)
        _in_eager.value = False
        where = f"at {[list(x.shape) for x in inputs]} {sample}"
        try:
            for at_end in (False, True) if edges else (None,):
                ours = [x.clone() for x in inputs]
                with contextlib.nullcontext() if at_end is None else guard_pages(code, at_end):
                    (actual,) = code._bound(*ours)  # this build, and not another for these sizes
        except TorchKilnError as error:
            refusals += [] if expected is None else [f"{error.message} {where}"]
            continue
        if expected is not None:
            if difference := _inexact(model, inputs, actual, expected) or _difference(ours, eagers):
                return Verdict("wrong", f"{difference} {where}")
            matched += 1
    return Verdict("passed", "".join(refusals[:1]), other_sizes=matched, refused_sizes=len(refusals))


def _inexact(model: Calls, inputs: Any, actual: list[Any], expected: list[Any]) -> str:
    """The difference, if any. Where eager's rounding exceeds the tolerance, its float64 result decides."""
    if not (difference := _difference(actual, expected)):
        return ""
    try:
        (exact,) = copy.deepcopy(model).double()(
            *(x.double() if x.is_floating_point() else x for x in inputs)
        )
    except RuntimeError:
        return difference
    pairs = zip(exact, expected, strict=True)
    rounded = [x.to(y.dtype) if torch.is_tensor(y) and y.is_floating_point() else y for x, y in pairs]
    return difference if _difference(actual, rounded) else ""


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

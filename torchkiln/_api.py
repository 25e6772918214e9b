"""The functions that `torchkiln` exports."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch.export import ExportedProgram

from torchkiln._compiled import CompiledModel
from torchkiln._diagnosis.engine import diagnose_job
from torchkiln._diagnosis.report import Diagnosis
from torchkiln._errors import Code, TorchKilnError
from torchkiln._inputs.datasets import Sample, from_iterable, from_path, peek
from torchkiln._inputs.matching import describe_all
from torchkiln._inputs.snapshots import copy_call
from torchkiln._run import RunRequest, build_job, open_model, run_job, saved_tolerance
from torchkiln._schemas.options import Limits, RunOptions, TrialKind, parse_options
from torchkiln._schemas.precision import Precision, PrecisionPlan, read_plan
from torchkiln._schemas.report import ModelInfo, Report
from torchkiln._system.cache_dir import default_cache_dir
from torchkiln._system.memory import release_compiler
from torchkiln.backend.runtime.resources import default_threads
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.loading.model import Model
from torchkiln.frontend.program.structure import Call

ModelSource = torch.nn.Module | ExportedProgram | str | os.PathLike[str]
Inputs = Sequence[Any] | torch.Tensor | None
DatasetSource = Iterable[Any] | str | os.PathLike[str] | None
PlanSource = PrecisionPlan | Mapping[str, Any] | str | os.PathLike[str] | None


def compile(
    model: ModelSource,
    example_inputs: Inputs = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    threads: int | None = None,
    pipeline: str = "tuned",
    target: str | Sequence[str] | None = None,
    fallback: bool = False,
    precision: Precision = "exact",
    max_error: float | None = None,
    plan: PlanSource = None,
    dataset: DatasetSource = None,
) -> CompiledModel:
    """Compile `model` for calls like `model(*example_inputs, **example_kwargs)`.

    `model` is an `nn.Module`, `ScriptModule`, `GraphModule`, `ExportedProgram` or the path of a saved one;
    an export brings its own examples. `dynamic_shapes` is as for `torch.export`, or `{"x": [0]}`.
    `threads` defaults to PyTorch's count, within the container's CPU quota. The weights are copied:
    `refresh()` takes them again. With `fallback`, what cannot be compiled runs in PyTorch.
    `target` is "avx512", "avx2", "portable" or a list of them, for an artifact that runs elsewhere.

    `precision` is "bfloat16", "int8", "int8-weights", "int4-weights", or "auto" for the fastest mix whose
    mean relative error on `dataset` is within `max_error`. The others are calibrated on `dataset` if there
    is one, and refused if they are over `max_error`. `plan` repeats an earlier build: its `plan`, or the
    path where that was saved.
    """
    job, options = prepare(**locals())
    built = build_job(job, options, default_cache_dir())
    for note in dict.fromkeys((*job.model.notes, *built.notes)):
        logging.getLogger("torchkiln").warning(note)
    compiled = CompiledModel(built, options.threads or default_threads())
    release_compiler()
    return compiled


def compare(
    model: ModelSource,
    example_inputs: Inputs = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    threads: int | None = None,
    pipeline: str = "tuned",
    target: str | Sequence[str] | None = None,
    fallback: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    artifact: str | os.PathLike[str] | None = None,
    timing_budget_s: float = 0.5,
    trials: Sequence[TrialKind] = (),
    trial_seeds: int = 3,
    seed: int = 0,
    dataset: DatasetSource = None,
    precision: Precision = "exact",
    max_error: float | None = None,
    plan: PlanSource = None,
) -> Report:
    """Compile `model` as `compile` does, then report its parity with eager and the time of each.

    `rtol` and `atol`, if given, alone decide the verdict. `trials` adds more inputs: any of "seeds",
    "scaled", "zeros" and "extreme". `dataset` is an iterable of more calls, each a tuple or a dict of
    arguments, or the path of a saved one. The model and the inputs are left as they were.
    `max_error` bounds the mean relative error and decides the verdict, which at a lower precision is
    otherwise inconclusive. With `artifact`, that file is judged and timed in place of new code.
    """
    job, options = prepare(**locals())
    return run_job(job, options, cache_dir=default_cache_dir()).report


def diagnose(
    model: ModelSource,
    example_inputs: Inputs = None,
    *,
    example_kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    threads: int | None = None,
    pipeline: str = "tuned",
    target: str | Sequence[str] | None = None,
    fallback: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    trials: Sequence[TrialKind] = (),
    trial_seeds: int = 3,
    seed: int = 0,
    dataset: DatasetSource = None,
) -> Diagnosis:
    """Compare every operation with eager and float64. `first_divergence` is None if all agree.

    The arguments are those of `compare`. If only trials or samples fail, the worst one is diagnosed.
    """
    job, options = prepare(**locals())
    return diagnose_job(job, options, cache_dir=default_cache_dir())


def prepare(
    model: ModelSource,
    example_inputs: Inputs,
    example_kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    dataset: DatasetSource = None,
    artifact: str | os.PathLike[str] | None = None,
    plan: PlanSource = None,
    **options: Any,
) -> tuple[RunRequest, RunOptions]:
    """Check the arguments that the public functions share, and load the model."""
    parsed = parse_options(options | {"plan": read_plan(plan)})
    if isinstance(model, str | os.PathLike):
        loaded, info = open_model(Path(model), Limits())
        tolerance = saved_tolerance(Path(model), loaded)
    else:
        loaded, tolerance = adopt(model), None
        info = ModelInfo(id="", name=type(model).__name__, format=loaded.format)
    has_example = example_inputs is not None or example_kwargs is not None or loaded.examples is not None
    call = _example_call(loaded, example_inputs, example_kwargs) if has_example or dataset is None else None
    samples = None
    if dataset is not None:
        if isinstance(dataset, str | os.PathLike):
            first, samples = peek(from_path(loaded, Path(dataset), Limits()))
        else:
            first, samples = peek(from_iterable(loaded, dataset, call))
        call, samples = call or copy_call(first.call), _with_progress_bar(samples, first.total)
    assert call is not None
    judged = None if artifact is None else Path(artifact)
    return RunRequest(loaded, info, call, dynamic_shapes, (), tolerance, samples, judged), parsed


def _with_progress_bar(samples: Iterator[Sample], total: int | None) -> Iterator[Sample]:
    console = Console(stderr=True)
    is_seen = console.is_terminal or console.is_jupyter
    yield from track(samples, "dataset", total, console=console, transient=True) if is_seen else samples


def _example_call(model: Model, args: Inputs, kwargs: Mapping[str, Any] | None) -> Call:
    if args is None and kwargs is None:
        if model.examples is not None:
            return model.examples
        if model.variadic or any(argument.required for argument in model.arguments):
            raise _bad_examples(f"The model takes {describe_all(model)}, but no example_inputs were given.")
    if isinstance(args, torch.Tensor):
        args = (args,)
    if not isinstance(args, tuple | list | None):
        raise _bad_examples(f"example_inputs must be a tuple, but a {type(args).__name__} came.")
    if not isinstance(kwargs, Mapping | None):
        raise _bad_examples(f"example_kwargs must be a dict, but a {type(kwargs).__name__} came.")
    return Call(tuple(args or ()), dict(kwargs or {}))


def _bad_examples(message: str) -> TorchKilnError:
    return TorchKilnError(
        message,
        code=Code.INVALID_INPUTS,
        hint='Pass tensors as example_inputs=(x,), and named ones as example_kwargs={"mask": mask}.',
    )

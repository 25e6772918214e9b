"""Open a Hugging Face model for a run, or write it as files that the service takes."""

import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

from torchkiln._hub.loading import load_pretrained  # first, since it says when the extra is missing

# isort: split
import torch
from torch.export import Dim

from torchkiln._build import OnStage
from torchkiln._errors import Code, TorchKilnError
from torchkiln._hub.calls import HubModel
from torchkiln._hub.datasets import read_dataset
from torchkiln._hub.decoder import is_decoder
from torchkiln._inputs.datasets import Sample, choose_example, peek
from torchkiln._inputs.files import as_safetensors
from torchkiln._inputs.snapshots import copy_call
from torchkiln._parity.judge import judge_output
from torchkiln._run import RunRequest
from torchkiln._schemas.options import Limits, RunOptions
from torchkiln._schemas.report import ModelInfo
from torchkiln._torch import pytree
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.loading.model import call_eager
from torchkiln.frontend.program.evaluation import leaves, reason
from torchkiln.frontend.program.structure import Call


def open_hub_job(
    source: Path,
    inputs: Path | None,
    dataset: Path | None,
    options: RunOptions,
    on_stage: OnStage = lambda stage: None,
) -> RunRequest:
    """The batch and the lengths are dynamic, unless the options have their own `dynamic_shapes`."""
    on_stage("load")
    hub = HubModel(load_pretrained(source))
    model = hub.as_model()
    on_stage("inputs")
    first, samples = peek(read_dataset(hub, model, dataset)) if dataset else (None, None)
    if options.input_specs:
        model = replace(model, examples=None)
    call, notes = choose_example(model, inputs, first, options, Limits())
    if hub.example and not (inputs or options.input_specs):
        notes.append("The example input is random. Give your own with --inputs, or many with --dataset.")
    if is_decoder(hub.pretrained.module) and not hub.is_cached:
        notes.append("The model's cache is not one of keys and values, so it runs without one.")
    shapes = hub.dynamic_axes if options.dynamic_shapes is None else options.dynamic_shapes
    info = ModelInfo(id="", name=source.resolve().name if source.is_dir() else str(source), format="module")
    return RunRequest(model, info, call, shapes or None, (*hub.pretrained.notes, *notes), dataset=samples)


def write_archive(job: RunRequest, file: IO[bytes]) -> None:
    """Export the job's model with its dynamic axes and its example, once that agrees with the model."""
    module = job.model.source
    assert isinstance(module, torch.nn.Module)
    call = Call((), _by_name(job, job.call))
    inputs, spec = pytree.tree_flatten(call.kwargs)
    axes = [(job.dynamic_shapes or {}).get(name, ()) for name in _flat(call.kwargs)]
    shapes = spec.unflatten([dict.fromkeys(each, Dim.AUTO) or None for each in axes])
    larger = Call((), spec.unflatten([_enlarged(*pair) for pair in zip(inputs, axes, strict=True)]))
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            program = torch.export.export(
                module, (), dict(larger.kwargs), dynamic_shapes=shapes, strict=False
            )
    except Exception as error:
        raise TorchKilnError(
            f"torch.export cannot trace {job.info.name}: {reason(error)}",
            code=Code.UNSUPPORTED_MODEL,
            hint="Try it with fixed sizes: --options '{\"dynamic_shapes\": {}}'.",
        ) from error
    program.example_inputs = (), dict(copy_call(call).kwargs)
    # A run of the archive compares with the archive, so only here would a fault of export show.
    results = (leaves(call_eager(model, (), call.kwargs)) for model in (adopt(program), job.model))
    for exported, original in zip(*results, strict=True):
        if (judged := judge_output("", exported, original, summarise=False)).verdict == "fail":
            raise TorchKilnError(
                f"torch.export changes what {job.info.name} computes. {judged.reason}",
                code=Code.UNSUPPORTED_MODEL,
            )
    torch.export.save(program, file)


def write_dataset(job: RunRequest, samples: Iterator[Sample], file: IO[bytes]) -> None:
    """A zip with an inputs file for each sample."""
    with zipfile.ZipFile(file, "w") as archive:
        for sample in samples:
            named = _flat(_by_name(job, sample.call))
            name = f"{sample.index} {sample.source}".strip().replace("/", " ")
            archive.writestr(f"{name}.safetensors", as_safetensors(named))


def _by_name(job: RunRequest, call: Call) -> dict[str, Any]:
    names = (argument.name for argument in job.model.arguments)
    return dict(zip(names, call.args, strict=False), **call.kwargs)


def _flat(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The leaves, under the names that an inputs file gives them."""
    paths = pytree.tree_flatten_with_path(arguments)[0]
    return {
        "_".join(str(getattr(key, "key", getattr(key, "idx", ""))) for key in path): leaf
        for path, leaf in paths
    }


def _enlarged(tensor: Any, axes: list[int]) -> Any:
    """Export fixes an axis whose example has size 1."""
    for axis in axes:
        if tensor.shape[axis] == 1:
            tensor = torch.cat([tensor, tensor], axis)
    return tensor

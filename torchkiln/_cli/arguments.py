"""Turn the arguments that several subcommands share into options, a loaded model, or files to upload."""

import argparse
import contextlib
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from torchkiln._cli.terminal import StageProgress
from torchkiln._errors import Code, TorchKilnError
from torchkiln._hub.names import is_hub_model
from torchkiln._schemas.options import TRIAL_KINDS, Limits, RunOptions, parse_options
from torchkiln._schemas.precision import read_plan
from torchkiln._system.files import files_under

if TYPE_CHECKING:
    from torchkiln._run import RunRequest


def options_from(arguments: argparse.Namespace) -> RunOptions:
    flags = {key: value for key, value in vars(arguments).items() if key in RunOptions.model_fields}
    if trials := flags.get("trials"):
        flags["trials"] = TRIAL_KINDS if trials == "all" else [kind.strip() for kind in trials.split(",")]
    flags["plan"] = read_plan(flags.get("plan"))
    given = parse_options(arguments.options).model_dump(exclude_unset=True)
    options = parse_options(given | {key: value for key, value in flags.items() if value is not None})
    if getattr(arguments, "save_plan", None) and options.precision == "exact" and not options.plan:
        raise TorchKilnError("--save-plan needs a --precision.", code=Code.INVALID_OPTIONS)
    return options


def require_files(arguments: argparse.Namespace) -> None:
    """Report a missing file before torch is imported, which takes seconds."""
    for role in ("model", "inputs", "dataset"):
        path = getattr(arguments, role, None)
        if path is None or path.is_file() or (role == "dataset" and path.is_dir()):
            continue
        if role != "model" or not is_hub_model(path):
            problem = "is not a regular file" if path.exists() else "does not exist"
            raise TorchKilnError(f"The {role} file {path} {problem}.", code=Code.MISSING_FILE)


def open_request(arguments: argparse.Namespace, options: RunOptions, begin: StageProgress) -> "RunRequest":
    """Load the model, which is a file or a Hugging Face folder or id, with its inputs and dataset."""
    begin("start")
    from torchkiln._measure.timing import torch_threads
    from torchkiln._run import open_job

    model, inputs, dataset = arguments.model, arguments.inputs, getattr(arguments, "dataset", None)
    with torch_threads(options.threads):
        if not is_hub_model(model):
            return open_job(model, inputs, options, Limits(), on_stage=begin, dataset=dataset)
        from torchkiln._hub.jobs import open_hub_job

        return open_hub_job(model, inputs, dataset, options, begin)


@contextlib.contextmanager
def files_to_upload(
    arguments: argparse.Namespace, options: RunOptions, begin: StageProgress
) -> Iterator[tuple[Path, Path | None, Path | None]]:
    """The model, inputs and dataset as files: a Hugging Face model is exported, and a folder is zipped."""
    model, inputs, dataset = arguments.model, arguments.inputs, getattr(arguments, "dataset", None)
    with tempfile.TemporaryDirectory() as scratch:
        zipped = Path(scratch) / "dataset.zip"
        if is_hub_model(model):
            job = open_request(arguments, options, begin)
            from torchkiln._hub.jobs import write_archive, write_dataset

            begin("export")
            model, inputs = Path(scratch) / f"{Path(job.info.name).name}.pt2", None  # It holds the inputs.
            with model.open("wb") as file:
                write_archive(job, file)
            if job.dataset:
                with zipped.open("wb") as file:
                    write_dataset(job, job.dataset, file)
        elif dataset and dataset.is_dir():
            with zipfile.ZipFile(zipped, "w", strict_timestamps=False) as archive:
                for path in files_under(dataset):
                    # In a folder, so that a few .npy files are not taken for an .npz.
                    archive.write(path, Path("dataset") / path.relative_to(dataset))
        yield model, inputs, zipped if zipped.exists() else dataset

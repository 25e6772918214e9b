"""`torchkiln run`."""

import argparse
import json
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchkiln._cli.arguments import files_to_upload, open_request, options_from, require_files
from torchkiln._cli.report_view import show_report
from torchkiln._cli.terminal import StageProgress, say, stages
from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.options import RunOptions
from torchkiln._schemas.report import Report
from torchkiln._system.cache_dir import default_cache_dir
from torchkiln._system.files import replacing, writing

EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}


def main(arguments: argparse.Namespace) -> int:
    options = options_from(arguments)
    require_files(arguments)
    if arguments.outputs and arguments.outputs.suffix not in (".npz", ".safetensors"):
        raise TorchKilnError(f"--outputs must end in .npz or .safetensors, but is {arguments.outputs}.")
    if arguments.worst_samples and not arguments.dataset:
        raise TorchKilnError("--worst-samples needs a --dataset.")
    if arguments.check_artifact and arguments.server:
        raise TorchKilnError("A server takes no artifact: leave out --server.", code=Code.ARTIFACT_REFUSED)
    with stages() as begin:
        reply = (_on_server if arguments.server else _locally)(arguments, options, begin)
    report = Report.model_validate(reply)
    if arguments.save_plan and report.plan:
        report.plan.save(arguments.save_plan)
    if arguments.json:
        print(json.dumps(reply))
    else:
        show_report(report, arguments.profile)
        if arguments.server:
            say(f"Run {reply['id']} on {arguments.server}")
    if arguments.artifact and report.parity.verdict == "fail":
        print("No artifact was saved, since parity fails.", file=sys.stderr)
    return EXIT_CODES[report.parity.verdict]


def _locally(arguments: argparse.Namespace, options: RunOptions, begin: StageProgress) -> dict[str, Any]:
    job = replace(open_request(arguments, options, begin), artifact=arguments.check_artifact)
    from torchkiln._run import run_job
    from torchkiln._system.npz import safetensors_to_npz

    result = run_job(job, options, cache_dir=default_cache_dir(), on_stage=begin, on_progress=begin.samples)
    for rank, (_, path) in enumerate(_sample_files(arguments, result.report)):
        with writing(path):
            result.save_sample(rank, path)
    if arguments.outputs:
        with replacing(arguments.outputs) as file, tempfile.NamedTemporaryFile() as saved:
            result.save_outputs(Path(saved.name))
            if arguments.outputs.suffix == ".npz":
                safetensors_to_npz(Path(saved.name), file)
            else:
                shutil.copyfileobj(saved, file)
    if arguments.artifact and result.report.parity.verdict != "fail":
        begin("artifact")
        result.save_artifact(arguments.artifact)
    return {"status": "done", **result.report.model_dump(mode="json")}


def _sample_files(arguments: argparse.Namespace, report: Report) -> list[tuple[int, Path]]:
    """The index of each of the worst samples and where to save it, if that was asked for."""
    folder = arguments.worst_samples
    if not folder or not report.dataset:
        return []
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    return [(each.index, folder / f"sample_{each.index}.safetensors") for each in report.dataset.worst]


def _on_server(arguments: argparse.Namespace, options: RunOptions, begin: StageProgress) -> dict[str, Any]:
    from torchkiln._client.client import Client

    with Client(arguments.server) as client, files_to_upload(arguments, options, begin) as files:
        begin("upload")
        model, inputs, dataset = files
        run = client.run(
            model,
            inputs,
            dataset=dataset,
            on_upload=begin.upload,
            on_stage=begin,
            **options.model_dump(exclude_unset=True),
        )
        for index, path in _sample_files(arguments, run):
            client.save_sample(run.id, index, path)
        if arguments.outputs:
            client.save_outputs(run.id, arguments.outputs)
        if arguments.artifact and run.parity.verdict != "fail":
            begin("artifact")
            client.save_artifact(run.id, arguments.artifact)
    return run.model_dump(mode="json")

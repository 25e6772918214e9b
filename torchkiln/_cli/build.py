"""`torchkiln build`."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from torchkiln._c_export.folder import check_folder, write_folder
from torchkiln._cli.arguments import open_request, options_from, require_files
from torchkiln._cli.report_view import show_report
from torchkiln._cli.run import EXIT_CODES
from torchkiln._cli.terminal import say, stages
from torchkiln._system.cache_dir import default_cache_dir

if TYPE_CHECKING:
    from torchkiln._run import RunResult


def main(arguments: argparse.Namespace) -> int:
    options = options_from(arguments).model_copy(update={"timing_budget_s": 0})
    require_files(arguments)
    if arguments.c:
        check_folder(arguments.c)
    with stages() as begin:
        job = open_request(arguments, options, begin)
        from torchkiln._run import run_job

        result = run_job(
            job, options, cache_dir=default_cache_dir(), on_stage=begin, on_progress=begin.samples
        )
        verdict = result.report.parity.verdict
        if is_accepted := verdict == "pass" or (verdict == "inconclusive" and arguments.allow_inconclusive):
            begin("write")
            _write(result, arguments)
    if arguments.save_plan and result.report.plan:
        result.report.plan.save(arguments.save_plan)
    if arguments.json:
        print(json.dumps({"status": "done", **result.report.model_dump(mode="json")}))
    else:
        show_report(result.report, with_profile=False)
    if not is_accepted:
        is_unbounded = result.report.precision != "exact" and options.max_error is None
        advice = (
            " Give a budget with --max-error." * is_unbounded
            + " To write it anyway, add --allow-inconclusive."
        )
        advice *= verdict == "inconclusive"
        print(f"Nothing was written, since parity does not pass.{advice}", file=sys.stderr)
        return EXIT_CODES[verdict]
    if not arguments.json:
        say(f"Wrote {arguments.output or arguments.c}")
    return 0


def _write(result: "RunResult", arguments: argparse.Namespace) -> None:
    if arguments.output:
        result.save_artifact(arguments.output)
        return
    name = arguments.model.stem
    with tempfile.TemporaryDirectory() as scratch:
        result.save_artifact(artifact := Path(scratch, "model.kiln"))
        write_folder(artifact, arguments.c, name, [tuple(each.shape) for each in result.report.inputs])

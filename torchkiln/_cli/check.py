"""`torchkiln check`."""

import argparse
import collections

from torchkiln._check.report import Check
from torchkiln._cli.arguments import files_to_upload, open_request, options_from, require_files
from torchkiln._cli.terminal import StageProgress, say, show_table, stages
from torchkiln._schemas.options import RunOptions


def main(arguments: argparse.Namespace) -> int:
    options = options_from(arguments)
    require_files(arguments)
    with stages() as begin:
        check = (_on_server if arguments.server else _locally)(arguments, options, begin)
    if arguments.json:
        print(check.model_dump_json())
    else:
        _show(check, arguments.all)
    return 0 if check.supported else 1


def _locally(arguments: argparse.Namespace, options: RunOptions, begin: StageProgress) -> Check:
    job = open_request(arguments, options, begin)
    from torchkiln._check.engine import check_job

    return check_job(job, on_stage=begin)


def _on_server(arguments: argparse.Namespace, options: RunOptions, begin: StageProgress) -> Check:
    from torchkiln._client.client import Client

    with Client(arguments.server) as client, files_to_upload(arguments, options, begin) as (model, inputs, _):
        begin("upload")
        given = options.model_dump(exclude_unset=True)
        return client.check(model, inputs, on_upload=begin.upload, **given)


def _show(check: Check, everything: bool) -> None:
    if everything:
        rows = [[each.node, each.op, each.route, each.module, each.source] for each in check.operations]
        show_table(["Node", "Operation", "Route", "Module", "Source"], rows)
    else:
        counts = collections.Counter((each.op, each.route) for each in check.operations)
        show_table(["Operation", "Route", ">Count"], [[*kind, str(n)] for kind, n in sorted(counts.items())])
    for each in check.unsupported:
        say(f"\n{each.op}{f' in {each.module}' if each.module else ''}: {each.reason}", "red")
        if each.source:
            say(f"  {each.source}")
    for note in check.notes:
        say(f"\nNote: {note}")
    routes = check.lowering
    verdict = f"{check.model.name} {'compiles' if check.supported else 'does not compile'}"
    say(
        f"\n{verdict}: {routes.tosa} through TOSA, {routes.direct} direct, {routes.unsupported} unsupported.",
        "bold green" if check.supported else "bold red",
    )

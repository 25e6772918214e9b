"""`torchkiln export`."""

import argparse

from torchkiln._cli.arguments import open_request, options_from, require_files
from torchkiln._cli.terminal import say, stages
from torchkiln._errors import Code, TorchKilnError
from torchkiln._hub.names import is_hub_model
from torchkiln._system.files import replacing


def main(arguments: argparse.Namespace) -> int:
    options = options_from(arguments)
    require_files(arguments)
    if not is_hub_model(arguments.model):
        raise TorchKilnError(
            f"{arguments.model} is a file, but export takes a Hugging Face model's folder or id.",
            code=Code.BAD_MODEL,
            hint="A saved model can be run or posted as it is.",
        )
    with replacing(arguments.output) as file, stages() as begin:
        job = open_request(arguments, options, begin)
        from torchkiln._hub.jobs import write_archive
        from torchkiln._inputs.matching import describe

        begin("export")
        write_archive(job, file)
    for note in job.notes:
        say(f"Note: {note}")
    say(f"Wrote {arguments.output}, which takes:", "bold")
    for argument in job.model.arguments:
        say(f"  {describe(argument).removesuffix(' (optional)')}")
    return 0

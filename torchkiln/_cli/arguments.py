"""Turn the flags that several subcommands share into options."""

import argparse

from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.options import TRIAL_KINDS, RunOptions, parse_options


def options_from(arguments: argparse.Namespace) -> RunOptions:
    flags = {key: value for key, value in vars(arguments).items() if key in RunOptions.model_fields}
    if trials := flags.get("trials"):
        flags["trials"] = TRIAL_KINDS if trials == "all" else [kind.strip() for kind in trials.split(",")]
    given = parse_options(arguments.options).model_dump(exclude_unset=True)
    return parse_options(given | {key: value for key, value in flags.items() if value is not None})


def require_files(arguments: argparse.Namespace) -> None:
    """Report a missing file before torch is imported, which takes seconds."""
    for role, path in (("model", arguments.model), ("inputs", arguments.inputs)):
        if path is not None and not path.is_file():
            problem = "is not a regular file" if path.exists() else "does not exist"
            raise TorchKilnError(f"The {role} file {path} {problem}.", code=Code.MISSING_FILE)

"""The `torchkiln` command. A subcommand's module is imported only when it runs, so that start-up is quick."""

import importlib
import json
import sys
import traceback
from collections.abc import Sequence

from torchkiln._cli.escapes import printable
from torchkiln._cli.parser import make_parser
from torchkiln._errors import Code, TorchKilnError
from torchkiln._system.installation import not_installed

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130

_SERVICE_COMMANDS = {
    "serve": "torchkiln.service.main",
    "node": "torchkiln.service.cluster.main",
    "verify": "torchkiln.service.verify",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    command = words[0] if words else ""
    try:
        if command in _SERVICE_COMMANDS:
            # By name, because the service imports this package and never the other way round.
            status: int = importlib.import_module(_SERVICE_COMMANDS[command]).main(words[1:])
        else:
            arguments = make_parser(command).parse_args(words)
            status = importlib.import_module(f"torchkiln._cli.{arguments.command}").main(arguments)
    except TorchKilnError as error:
        return _report_error(error, as_json="--json" in words)
    except ModuleNotFoundError as error:
        return _report_error(not_installed(f"`torchkiln {command}`", error), as_json="--json" in words)
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except Exception as error:  # Python's own status, 1, would read as "parity fails"
        traceback.print_exc()
        return _report_error(TorchKilnError(repr(error), code=Code.INTERNAL_ERROR), as_json="--json" in words)
    return status


def _report_error(error: TorchKilnError, as_json: bool) -> int:
    if as_json:
        print(
            json.dumps({"error": error.message, "code": error.code, "stage": error.stage, "hint": error.hint})
        )
    print(f"error: {printable(str(error))}", file=sys.stderr)
    return EXIT_ERROR

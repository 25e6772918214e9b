"""`torchkiln lower`: the workbench in a terminal."""

import argparse
import multiprocessing
import re
import signal
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

from torchkiln._cli.escapes import printable
from torchkiln._cli.terminal import milliseconds, say, show_table
from torchkiln._errors import Code, TorchKilnError
from torchkiln._schemas.options import parse_into
from torchkiln._schemas.precision import read_plan
from torchkiln._system.files import writing
from torchkiln._workbench.journal import DOING, RESULT, TRACE, JournalReader, after_crash
from torchkiln._workbench.options import STAGES, LoweringOptions
from torchkiln._workbench.report import Extra, LoweringReport
from torchkiln.backend.workbench.catalogue import available_passes

_FILE_NAMES: dict[Extra, str] = {
    "llvm-ir": "llvm-ir.ll",
    "assembly": "assembly.s",
    "resumable": "resumable.mlir",
}
_FIRST_VALUES = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 it got there, 1 the pipeline fell short or its outputs differ, 2 an error."
    )
    add = parser.add_argument
    add("source", type=Path, metavar="FILE", nargs="?", help="MLIR text or bytecode, or a saved model")
    add("--pipeline", metavar="TEXT", help="tuned, reference, pass text, an mlir-opt command line, or @FILE")
    add("--schedule", type=Path, dest="schedule_file", metavar="FILE", help="a transform-dialect script")
    add("--to", choices=STAGES, metavar="STAGE", help=f"stop at {', '.join(STAGES)} and print the IR")
    add("--inputs", type=Path, metavar="FILE", help="run it on these")
    add("--weights", type=Path, metavar="MODEL", help="resume a model's edited IR with this model's weights")
    add("--entry", metavar="NAME", help="the function to run")
    add("--dump", type=Path, metavar="DIR", help="write every step, the LLVM IR and the assembly")
    add("--show", metavar="STEP", help="print a step by its number, or llvm-ir or assembly")
    add("--diff", type=int, metavar="STEP", help="print what a step changed")
    add("--kernel", help="narrow --show, --diff and --dump to one kernel")
    add("--line", help="or to one source line")
    add("--precision", help="of a model: exact (default), bfloat16, int8, int8-weights or int4-weights")
    add("--plan", type=Path, metavar="FILE", help="lower a model as the build that saved this plan")
    add("--threads", type=int, metavar="N")
    add("--options", metavar="JSON", help="any of a lowering's options; flags override it")
    add("--json", action="store_true", help="print the report as JSON")
    add("--list-passes", action="store_true", help="list the passes and their options")


def main(arguments: argparse.Namespace) -> int:
    if arguments.list_passes:
        for info in available_passes().values():
            print(info.name, f"({info.anchor})", *(f"{name}={value}" for name, value in info.options.items()))
        return 0
    options = _options(arguments)
    with tempfile.TemporaryDirectory() as name:
        report = _lower_in_subprocess(arguments, options, Path(name))
        trace = JournalReader(Path(name) / TRACE, report)
        if arguments.dump:
            _dump(report, trace, arguments)
        text = _wanted_text(report, trace, arguments)
    if arguments.json:
        print(report.model_dump_json())
    elif text is None:
        _show(report)
    else:
        print(printable(text), end="")
        for note in report.notes:
            print(f"note: {printable(note)}", file=sys.stderr)
    differs = report.parity is not None and report.parity.verdict != "pass"
    return int(bool(report.failure or report.leftovers or differs))


def _options(arguments: argparse.Namespace) -> LoweringOptions:
    if arguments.source is None:
        raise TorchKilnError("Expected a FILE to lower.", code=Code.MISSING_FILE)
    for path in filter(None, (arguments.source, arguments.inputs, arguments.weights)):
        _require_file(path)
    flags = {key: value for key, value in vars(arguments).items() if key in LoweringOptions.model_fields}
    if (arguments.pipeline or "").startswith("@"):
        flags["pipeline"] = _read(Path(arguments.pipeline[1:]))
    flags["plan"] = read_plan(arguments.plan)
    if arguments.schedule_file:
        flags["schedule"] = _read(arguments.schedule_file)
    given = parse_into(LoweringOptions, arguments.options).model_dump(exclude_unset=True)
    return parse_into(
        LoweringOptions, given | {key: value for key, value in flags.items() if value is not None}
    )


def _require_file(path: Path) -> Path:
    if not path.is_file():
        problem = "is not a regular file" if path.exists() else "does not exist"
        raise TorchKilnError(f"The file {path} {problem}.", code=Code.MISSING_FILE)
    return path


def _read(path: Path) -> str:
    return _require_file(path).read_text("utf-8-sig", errors="replace")


def _lower_in_subprocess(
    arguments: argparse.Namespace, options: LoweringOptions, folder: Path
) -> LoweringReport:
    """Lowers in another process, since a pass or the code that it made may crash."""
    context = multiprocessing.get_context("spawn")
    errors, sender = context.Pipe(duplex=False)
    paths = arguments.source, arguments.inputs, arguments.weights
    child = context.Process(target=_lower, args=(paths, options, folder, sender), daemon=True)
    child.start()
    sender.close()
    try:
        message, code, stage, hint = errors.recv()
    except EOFError:
        child.join()
    else:
        child.join()
        raise TorchKilnError(message, code=code, stage=stage, hint=hint)
    status = child.exitcode or 0
    cause = (
        f"The process was killed by {signal.strsignal(-status)}." if status < 0 else "See the error above."
    )
    if not (folder / RESULT).exists():
        raise TorchKilnError(f"The source could not be read. {cause}", code=Code.WORKER_CRASHED)
    report = LoweringReport.model_validate_json((folder / RESULT).read_bytes())
    doing = (folder / DOING).read_bytes() if (folder / DOING).exists() else b""
    return after_crash(report, doing, cause) if status else report


def _lower(
    paths: tuple[Path, Path | None, Path | None], options: LoweringOptions, folder: Path, errors: Connection
) -> None:
    from torchkiln._workbench.session import lower_files
    from torchkiln._workbench.subjects import SourceFiles

    try:
        lower_files(SourceFiles(*paths), options, folder)
    except TorchKilnError as error:
        errors.send((error.message, error.code, error.stage, error.hint))


def _wanted_text(report: LoweringReport, trace: JournalReader, arguments: argparse.Namespace) -> str | None:
    if arguments.diff is not None:
        return trace.diff(arguments.diff, arguments.kernel, arguments.line)
    if arguments.show is not None:
        key = int(arguments.show) if arguments.show.isdecimal() else arguments.show
        return trace.text(key, arguments.kernel, arguments.line)
    stopped = arguments.to and "resumable" in report.extras and not report.leftovers
    return trace.text("resumable") if stopped and not (arguments.inputs and report.outputs) else None


def _dump(report: LoweringReport, trace: JournalReader, arguments: argparse.Namespace) -> None:
    files: dict[str, int | Extra] = {"000-source.mlir": 0}
    for step in report.steps:
        suffix = "txt" if "nest" in step.ops else "mlir"
        files[f"{step.index:03}-{re.sub(r'[^a-z0-9]+', '-', step.name)}.{suffix}"] = step.index
    files |= {_FILE_NAMES[name]: name for name in report.extras}
    with writing(arguments.dump):
        arguments.dump.mkdir(parents=True, exist_ok=True)
        for name, key in files.items():
            narrowing = (None, None) if key == "resumable" else (arguments.kernel, arguments.line)
            (arguments.dump / name).write_text(trace.text(key, *narrowing))


def _show(report: LoweringReport) -> None:
    def counts(ops: dict[str, int]) -> str:
        return ", ".join(f"{dialect} {count:,}" for dialect, count in ops.items())

    rows = [
        [
            str(step.index),
            step.name,
            milliseconds(step.seconds * 1e3),
            counts(step.ops) if step.changed else "no change",
        ]
        for step in report.steps
    ]
    show_table(
        [">Step", "Name", ">ms", "Operations"], [["0", "source", "", counts(report.source_ops)], *rows]
    )
    say()
    for note in report.notes:
        say(f"note: {note}", "yellow")
    if report.suggested_pipeline:
        say(f"Suggested pipeline: {report.suggested_pipeline}", "bold")
    for number, kernel in enumerate(report.kernels):
        say(f"kernel {number}: {kernel.name} ({', '.join(kernel.nodes)})", "dim")
    for output in report.outputs or ():
        shown = (output.data or [])[:_FIRST_VALUES]
        values = " ".join(f"{value:.6g}" if isinstance(value, float) else str(value) for value in shown)
        say(f"{output.name}: {output.dtype}{output.shape} {values}{' ...' * (shown != output.data)}")
    if report.parity:
        say(f"Against the reference pipeline: {report.parity.verdict}", "bold")
    if timing := report.timing:
        reference = (
            f" (reference: {milliseconds(timing.reference_ms.median)} ms)" if timing.reference_ms else ""
        )
        say(f"Median of {timing.samples:,} calls: {milliseconds(timing.compiled_ms.median)} ms{reference}")
        if timing.overlapped:
            say("Other work had the cores during this timing, so it is unreliable.", "yellow")

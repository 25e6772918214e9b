"""Rewrites passes.json for the installed torch-mlir. Run it with `python -m`.

The bindings cannot list passes, so every word in the native library is offered to the pipeline parser.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path

from torch_mlir import _mlir_libs, ir
from torch_mlir.passmanager import PassManager

from torchkiln.backend.workbench.catalogue import ANY, FUNCTION, LIST, MODULE, PassInfo
from torchkiln.backend.workbench.context import new_context
from torchkiln.backend.workbench.passes.repairs import parse_error


def describe(name: str, context: ir.Context, words: Iterable[str]) -> PassInfo:
    """A pass's anchor and options. MLIR prints only options with defaults, so `words` are tried too."""
    printed = str(PassManager.parse(f"any({name})", context))
    is_pipeline = not printed.startswith((f"any({name}{{", f"any({name})"))
    settings = [] if is_pipeline else printed.partition("{")[2].removesuffix("})").split(" ")
    options = dict(setting.split("=", 1) for setting in settings if "=" in setting)
    if is_pipeline or ("{" in printed and "" in settings):
        accepted = (
            word for word in words if "no such option" not in parse_error(f"any({name}{{{word}}})", context)
        )
        if "no such option" in parse_error(f"any({name}{{-}})", context):
            options = dict.fromkeys(accepted, "") | options
    return PassInfo(name, MODULE if is_pipeline else _anchor(name, context), dict(sorted(options.items())))


def _anchor(name: str, context: ir.Context) -> str:
    if restricted := re.search(
        r"restricted to '([^']+)'", parse_error(f"{MODULE}(scf.for({name}))", context)
    ):
        return restricted[1]
    if "unable to schedule" in _failure(f"{MODULE}({name})"):
        return FUNCTION
    return MODULE if "symbol table" in _failure(f"{MODULE}({FUNCTION}({name}))") else ANY


def _failure(pipeline: str) -> str:
    """The error of running a pipeline on an empty function, in a subprocess since some passes crash."""
    with ProcessPoolExecutor(1) as pool, contextlib.suppress(BrokenProcessPool):
        return pool.submit(_run, pipeline).result()
    return ""


def _run(pipeline: str) -> str:
    context = new_context()
    try:
        PassManager.parse(pipeline, context).run(
            ir.Module.parse("func.func @f() { return }", context).operation
        )
    except ir.MLIRError as error:
        return str(error)
    return ""


def main() -> None:
    library = Path(_mlir_libs.__file__).with_name("libTorchMLIRAggregateCAPI.so").read_bytes()
    strings = {found.decode() for found in re.findall(rb"([a-z][a-z0-9_-]{2,80})\0", library)}
    # The linker stores a string that ends another only once.
    tails = {text[start:] for text in strings for start in range(len(text) - 2)}
    context = new_context()
    names = sorted(tail for tail in tails if not parse_error(f"any({tail})", context))
    words = {text.split("-", cut)[-1] for text in strings if "_" not in text for cut in range(3)} - {""}
    rows = [json.dumps(dataclasses.asdict(describe(name, context, words))) for name in names]
    LIST.write_text("[\n" + ",\n".join(rows) + "\n]\n")


if __name__ == "__main__":
    main()

"""Finds the module path and source line of an operation."""

import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from traceback import FrameSummary, extract_stack, walk_stack
from types import FrameType

from torch import fx
from torch.fx import traceback as fx_traceback

from torchkiln import _torch
from torchkiln.frontend.program.program import Origin

_KEY = "torchkiln_origin"
_FRAME = re.compile(
    r'File "(?P<file>[^\n]*)", line (?P<line>\d+), in [^\n]*(?:\n(?!\s*File ")(?P<text>[^\n]*))?'
)
# The file may come from another machine, so torch is known by the shape of its paths.
_TORCH = re.compile(
    r"(?:-packages[\\/]torch[\\/])|(?:^|[\\/])torch[\\/](?:nn|fx|jit|export|autograd|amp|utils|_\w+|functional\.py)"
)
_TORCH_LAYER = re.compile(r"torch[\\/]nn[\\/](?!modules[\\/]module\.py)")
_NOT_THE_MODEL = (f"{Path(__file__).parents[1]}/", f"{Path(_torch.__file__).parent}/", "<frozen ", "<string>")
# PyTorch's functions that only pass a call on.
_RELAYS = {"__bool__", "__torch_function__", "_tensor_min_max", "handle_torch_function", "sym_max", "sym_min"}
_GENERATED = ("<eval_with_key>", "fx_generated_")


def innermost(frames: Sequence[FrameSummary]) -> FrameSummary | None:
    """The innermost frame outside torch; for a model made of torch's layers alone, the layer's own line."""
    frames = [f for f in reversed(frames) if not f.filename.startswith(_NOT_THE_MODEL)]
    outside = [
        f for f in frames if not _TORCH.search(f.filename) and not f.filename.endswith("contextlib.py")
    ]
    written = [f for f in outside if not f.filename.startswith(_GENERATED)]
    return next(iter(written or outside or [f for f in frames if _TORCH_LAYER.search(f.filename)]), None)


def innermost_running(frame: FrameType, within: str) -> FrameSummary | None:
    """`innermost`, of the running frames from this one out to the first in the file `within`."""
    frames = []
    for each, line in walk_stack(frame):
        code = each.f_code
        if code.co_filename == within:
            break
        if _may_be_source(code.co_filename):
            frames.append(FrameSummary(code.co_filename, line, code.co_name, lookup_line=False))
    return innermost(frames[::-1])


@functools.lru_cache(1024)
def _may_be_source(file: str) -> bool:
    return innermost([FrameSummary(file, 0, "", lookup_line=False)]) is not None


def is_users(frame: FrameSummary) -> bool:
    return innermost([frame]) is frame and not _TORCH.search(frame.filename)


def _model_frame(frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_code.co_name in _RELAYS and not _is_users_module(frame):
        frame = frame.f_back
    return frame


def _is_users_module(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    is_tracer = f"{module}.".startswith(("torch.", "torchkiln.frontend.tracing."))
    # Dynamo's utilities run the model's code inside the bodies of `torch.cond`.
    return not is_tracer or module.startswith(("torch.nn.", "torch._dynamo.utils"))


def is_model_code(frame: FrameType) -> bool:
    """Whether a call from this running frame comes from the model, and not from the tracer or an operator."""
    return _is_users_module(_model_frame(frame))


def at_running_frame(op: str, frame: FrameType) -> Origin:
    return at_frame(op, "", innermost(extract_stack(frame)))


def at_frame(op: str, module: str, frame: FrameSummary | None) -> Origin:
    if frame is None:
        return Origin(op, module)
    text = (frame.line or "").strip()
    if frame.filename.startswith(_GENERATED):
        # FX numbers its files by process, and ends each line by releasing dead values.
        return Origin(op, module, "<fx>", frame.lineno or 0, text.split(";  ")[0], generated=True)
    return Origin(op, module, frame.filename, frame.lineno or 0, text)


def recorded_origin(node: fx.Node, prefix: str = "") -> Origin:
    """What export recorded for `node`. `prefix` is the path of the model within the exported module."""
    op = (
        str(node.target) if hasattr(node.target, "namespace") else getattr(node.target, "__name__", node.name)
    )
    if given := node.meta.get("custom", {}).get(_KEY):
        return Origin(op, *given)
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return parse_origin(
        op, (stack[-1][0] if stack else "").removeprefix(prefix), node.meta.get("stack_trace") or ""
    )


def parse_origin(op: str, path: str, stack_trace: str) -> Origin:
    path = re.sub(r"@\d+", "", path).lstrip(".")
    if path.startswith("_empty_nn_module_stack"):
        path = ""
    frames = [
        FrameSummary(match["file"], int(match["line"]), "", line=match["text"] or "")
        for match in _FRAME.finditer(stack_trace)
    ]
    return at_frame(op, path, innermost(frames))


def annotation(origin: Origin) -> dict[str, list[object]]:
    """A value for `meta["custom"]`, which survives tracing and `torch.export.save`."""
    return {_KEY: list(astuple(origin)[1:])}


@contextmanager
def attributed_to(origin: Origin) -> Iterator[None]:
    """Gives `origin`'s place to each operation traced inside."""
    with fx_traceback.preserve_node_meta(), fx_traceback.annotate(annotation(origin)):
        fx_traceback.set_stack_trace([origin.source or origin.op])  # Spares the tracer a walk of the stack.
        yield

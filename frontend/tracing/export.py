"""Traces any callable with `torch.export`, as a function of flat tensors."""

import contextlib
import io
import logging
import operator
import re
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from torchkiln._errors import Code, TorchKilnError, in_words
from torchkiln._torch import pytree
from torchkiln._torch.attention import flex_attention_without_dynamo
from torchkiln._torch.graphs import EXPORT_LOCK, node_numbers_by_line, record_sources
from torchkiln._torch.memory import strided_copy
from torchkiln._torch.ops import composed_as
from torchkiln._torch.shapes import LOGGER_NAME, GuardOnDataDependentSymNode, detect_fake_mode
from torchkiln.frontend.loading import exported
from torchkiln.frontend.program import origins, structure
from torchkiln.frontend.program.composites import counting_classes
from torchkiln.frontend.program.control import every_node
from torchkiln.frontend.program.program import Origin, Weight, autocast_dtype
from torchkiln.frontend.program.recurrence import NETWORKS
from torchkiln.frontend.tracing.assignments import BufferAssignments
from torchkiln.frontend.tracing.comparisons import SizeComparison, recording_comparisons
from torchkiln.frontend.tracing.functions import Interceptor
from torchkiln.frontend.tracing.packed_sequences import packed_layers_unchecked
from torchkiln.frontend.tracing.python_state import PythonState

PREFIX = "model"
CONSTANT_TYPES = (type(None), bool, int, float, str)
_STATEMENT = re.compile(r"\b(if|elif|while|for)\b")


@dataclass(frozen=True)
class Traceable:
    """`call(tensors of weights, leaves of a call)` runs the model. Export finds `module`'s weights itself.

    `call_apart` does the same with a larger graph, in which writes in place are easier to follow.
    """

    call: Callable[[Sequence[torch.Tensor], Sequence[Any]], Any]
    weights: tuple[Weight, ...] = ()
    module: torch.nn.Module | None = None
    call_apart: Callable[[Sequence[torch.Tensor], Sequence[Any]], Any] | None = None
    autocast: torch.dtype | None = field(default_factory=autocast_dtype)


@dataclass(frozen=True)
class Trace:
    """An exported program, with what the model did that its graph does not show.

    `changed_state` names the Python state that it changed, and `layout_readers` is the Interceptor's.
    """

    program: ExportedProgram
    weights: dict[int, Weight]
    result: pytree.TreeSpec
    branches_on_sizes: bool
    comparisons: Sequence[SizeComparison]
    measures_unused_values: bool
    changed_state: Sequence[str]
    layout_readers: Mapping[int, Origin]


class _Flat(torch.nn.Module):
    """The model as a function of flat tensors. `report` is given the Trace's fields that it observes."""

    def __init__(self, traceable: Traceable, leaves: Sequence[Any], report: Callable[..., None]) -> None:
        super().__init__()
        self.add_module(PREFIX, traceable.module)
        count, root, autocast = (
            len(traceable.weights),
            traceable.module or torch.nn.Module(),
            traceable.autocast,
        )

        def run(tensors: Sequence[torch.Tensor]) -> list[Any]:
            rest = iter(tensors[count:])
            given = [next(rest) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            assignments, state, interceptor = (
                BufferAssignments(root),
                PythonState(root),
                Interceptor(tensors[count:]),
            )
            try:
                with (
                    torch.autocast("cpu", autocast) if autocast else contextlib.nullcontext(),
                    interceptor,
                    flex_attention_without_dynamo(),
                    packed_layers_unchecked(),
                    recording_comparisons() as comparisons,
                ):
                    results, spec = structure.flatten(traceable.call(tensors[:count], given))
                results = assignments.settle(interceptor.write_back(results), interceptor.current)
                changed = [slot.name for slot in state.changed()] + [
                    "a random generator"
                ] * state.drew_random_numbers()
            finally:
                state.restore()
            report(
                result=spec,
                comparisons=comparisons,
                measures_unused_values=interceptor.measures_unused_values(results),
                changed_state=changed,
                layout_readers=interceptor.layout_readers,
            )
            return list(map(_checked_result, results))

        self._run = run

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        # Export records only frames named `forward`, and would miss the line in a helper function.
        record_sources(lambda frame: origins.innermost_running(frame, within=__file__))
        return self._run(tensors)


def _model_frames(stack: Sequence[traceback.FrameSummary]) -> Sequence[traceback.FrameSummary]:
    start = max((index for index, frame in enumerate(stack) if frame.filename == __file__), default=0)
    return stack[start:]


def _checked_result(value: Any) -> Any:
    if isinstance(value, (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, *CONSTANT_TYPES)):
        return value
    raise TorchKilnError(
        f"Expected the model to return tensors and numbers, got {in_words(value)}.",
        code=Code.UNSUPPORTED_MODEL,
        hint="Return tensors, alone or in tuples, lists, dicts or dataclasses.",
    )


def trace(
    traceable: Traceable, leaves: Sequence[Any], dims: Sequence[dict[int, Any]], *, keep_strides: bool = False
) -> Trace:
    """`dims` holds the dynamic axes of each tensor among `leaves`, as export's `Dim`s.

    A tensor with gaps between its elements is traced as a dense one, unless `keep_strides`.
    """
    observed: dict[str, Any] = {}
    with EXPORT_LOCK, torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Copies, or export would take two arguments that are one tensor to be one for ever.
        tensors = [
            strided_copy(leaf) if keep_strides else leaf.detach().clone()
            for leaf in leaves
            if isinstance(leaf, torch.Tensor)
        ]
        weights = [weight.read().detach() for weight in traceable.weights]
        shapes = (tuple([None] * len(weights) + [axes or None for axes in dims]),) if any(dims) else None
        flat = _Flat(traceable, leaves, observed.update)
        try:
            with _silenced(), composed_as(NETWORKS | counting_classes()):
                program = torch.export.export(flat, (*weights, *tensors), dynamic_shapes=shapes, strict=False)
        except GuardOnDataDependentSymNode as error:
            raise depends_on_data(failing_line(error, "A branch, loop or size")) from error
    found = {
        index: read_by_path(weight, flat, f"{PREFIX}.")
        for index, weight in exported.weights_of(program).items()
    }
    found |= dict(enumerate(traceable.weights, len(found)))
    return Trace(program, found, branches_on_sizes=_branches_on_sizes(program), **observed)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """A failed export prints its whole graph and logs a warning, although the next attempt may succeed."""
    logger = logging.getLogger(LOGGER_NAME)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logger.disabled = was_disabled


def _branches_on_sizes(program: ExportedProgram) -> bool:
    """Whether a Python `if` or loop in the model's own code took the side that the example's sizes chose."""
    mode = detect_fake_mode([node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")])
    places = [guard.sloc.framework_loc for guard in mode.shape_env.guards] if mode and mode.shape_env else []
    frames = [place for place in places if isinstance(place, traceback.FrameSummary)]
    return any(origins.is_users(frame) and _STATEMENT.search(frame.line or "") for frame in frames)


def failing_line(error: Exception, op: str) -> Origin:
    frames = _model_frames(traceback.extract_tb(error.__traceback__))
    return origins.at_frame(op, "", origins.innermost(frames))


def depends_on_data(origin: Origin) -> TorchKilnError:
    return TorchKilnError(
        f"{origin} depends on the values in a tensor, and cannot be compiled.",
        code=Code.UNSUPPORTED_OPERATION,
        hint="Write a branch with torch.cond and a loop with torch.while_loop, or script the model.",
    )


def read_by_path(weight: Weight, root: torch.nn.Module, prefix: str = "") -> Weight:
    """Reads by path, so that a parameter that is replaced, and not just written to, is seen too."""
    name = weight.name.removeprefix(prefix)
    read = operator.attrgetter(weight.name)
    try:
        is_attribute = isinstance(read(root), torch.Tensor)
    except AttributeError:
        is_attribute = False
    return Weight(name, (lambda: read(root)) if is_attribute else weight.read)


def restore_fx_lines(graph: fx.Graph, module: fx.GraphModule) -> None:
    """Replaces lines of `module`'s generated code by the source lines that its nodes recorded, if any."""
    nodes = list(module.graph.nodes)
    lines = node_numbers_by_line(module)
    for node in every_node(graph):
        origin: Origin | None = node.meta.get("origin")
        index = (
            lines.get(origin.line - module.forward.__code__.co_firstlineno)
            if origin and origin.generated
            else None
        )
        if origin and index is not None:
            recorded = origins.recorded_origin(nodes[index])
            place = recorded if recorded.file else origin
            module_path = origin.module or recorded.module
            node.meta["origin"] = Origin(
                origin.op, module_path, place.file, place.line, place.text, place.generated
            )

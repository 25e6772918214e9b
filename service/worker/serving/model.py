"""A compiled model that is called on flat lists of tensors, as the protocol has them."""

import itertools
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

from torchkiln._build import OnStage, build
from torchkiln._compiled import CompiledModel
from torchkiln._dtypes import BY_NAME, dtype_name
from torchkiln._errors import Code, TorchKilnError
from torchkiln._inputs.snapshots import copy_call
from torchkiln._parity.check import CallResult, ParityChecker, output_name
from torchkiln._parity.judge import Tolerance
from torchkiln._run import RunRequest
from torchkiln._schemas.report import Parity
from torchkiln._schemas.served import ANY_SIZE, TensorSpec
from torchkiln.backend.options import CompileOptions
from torchkiln.frontend.lowering.steps.graph import plain
from torchkiln.frontend.lowering.steps.independence import NotBatchable, batch_axes
from torchkiln.frontend.program import structure
from torchkiln.frontend.program.evaluation import leaves
from torchkiln.frontend.program.program import Program
from torchkiln.frontend.program.structure import Call
from torchkiln.service.core.schemas import ModelInterface
from torchkiln.service.jobs.protocol import Task
from torchkiln.service.serving.frames import sendable

Tensors = Sequence[torch.Tensor]


class FlatModel:
    """A compiled model. `axes` has each output's batch axis, or is None if it cannot be batched."""

    def __init__(self, job: RunRequest, task: Task, on_stage: OnStage) -> None:
        options = task.options
        backend = CompileOptions(
            pipeline=options.pipeline,
            cache_dir=task.folder.cache,
            threads=task.threads,
            fallback=options.fallback,
        )
        built = build(job.model, job.call, backend, job.dynamic_shapes, task.limits, on_stage, options.plan)
        self._program = program = built.program
        self._compiled = CompiledModel(built, task.threads)
        tolerance = Tolerance.given(options.rtol, options.atol)
        self._checker = ParityChecker(job.model, self._compiled, tolerance, options.max_error)
        self._call = _call_maker(program, job.call)
        on_stage("parity")
        self._require_parity(job.call)

        inputs = [node.meta["val"] for node in program.placeholders[len(program.weights) :]]
        outputs = _outputs(program, inputs)
        self.axes: list[int] | None = None
        why_unbatched = ""
        try:
            self.axes = _output_axes(program, inputs, outputs, batch_axes(program, built.lowered.steps))
        except NotBatchable as reason:
            why_unbatched = sendable(str(reason))
        self.interface = ModelInterface(
            inputs=[_spec(spec.name, value) for spec, value in zip(program.signature.inputs, inputs)],  # noqa: B905
            outputs=[_spec(output_name(index), value) for index, value in enumerate(outputs)],
            stateful=bool(program.state),
            max_rows=min(map(_most_rows, inputs)) if self.axes else 0,
            rows_lead=bool(self.axes) and all(map(_has_rows_first, outputs, itertools.repeat(inputs))),
            why_unbatched=why_unbatched,
            smallest_shapes={
                spec.name: shape
                for spec, shape in zip(
                    program.signature.inputs, self._smallest_shapes(inputs, job.call), strict=True
                )
            },
        )

    def __call__(self, tensors: Tensors) -> list[torch.Tensor]:
        call = self._call(tensors)
        result = self._compiled(*call.args, **call.kwargs)
        return [result] if isinstance(result, torch.Tensor) else leaves(result)

    def check_sizes(self, tensors: Tensors) -> None:
        """Raises what a call would, if these sizes are outside the model's ranges and guards."""
        call = self._call(tensors)
        self._program.signature.flatten(call.args, call.kwargs)

    def judge(self, inputs: Tensors, outputs: Tensors) -> Parity:
        """Compares outputs that were served with eager's. The server holds their mean error to the budget."""
        call = self._call(inputs)
        checker = self._checker.for_call(call).unbounded()
        eager = checker.run_eager(call)
        return checker.judge(call, CallResult(list(outputs), eager.tensors), eager, summarise=False)

    def _smallest_shapes(self, inputs: Tensors, example: Call) -> list[list[int]]:
        """Each dynamic size at the start of its range, or the example's sizes if a guard forbids those."""
        tensors = self._program.signature.flatten(example.args, example.kwargs)
        with suppress(TorchKilnError):
            shapes = [[*map(_least, value.shape)] for value in inputs[: len(tensors)]]
            self.check_sizes([each.new_empty(shape) for each, shape in zip(tensors, shapes, strict=True)])
            return shapes
        return [list(tensor.shape) for tensor in tensors]

    def _require_parity(self, call: Call) -> None:
        """Checks parity again: the code may be for another CPU or release than the run's."""
        parity = self._checker.check(call)
        if parity.verdict != "pass":
            raise TorchKilnError(
                f"The model does not pass parity on this machine: {parity.reason}",
                code=Code.PARITY_FAILED,
                hint="Post it as a run, and ask for that run's diagnosis.",
            )


def _call_maker(program: Program, example: Call) -> Callable[[Tensors], Call]:
    """A function that builds a call from flat tensors, with the example's other arguments."""
    example = copy_call(example)  # so that no tensor is in it twice
    tensors = program.signature.flatten(example.args, example.kwargs)
    if not example.kwargs and [*map(id, example.args)] == [*map(id, tensors)]:
        return lambda given: Call(tuple(given))
    values, tree = structure.flatten((example.args, dict(example.kwargs)))
    numbers = {id(tensor): number for number, tensor in enumerate(tensors)}
    places = [(numbers.get(id(value)), value) for value in values]
    return lambda given: Call(*tree.unflatten([value if at is None else given[at] for at, value in places]))


def _outputs(program: Program, inputs: Tensors) -> list[torch.Tensor]:
    """A fake tensor for each output. The signature is run on markers, to see where it puts each."""
    results = [node.meta["val"] for node in program.results]
    markers = [torch.zeros((), dtype=value.dtype) for value in (*results, *inputs)]
    marked = dict(zip(map(id, markers), (*results, *inputs), strict=True))
    rebuilt = program.signature.rebuild(markers[: len(results)], markers[len(results) :])
    return [marked.get(id(leaf), leaf) for leaf in leaves(rebuilt)]


def _output_axes(program: Program, inputs: Tensors, outputs: Tensors, of_results: list[int]) -> list[int]:
    axes = {id(value): 0 for value in inputs}
    axes |= {id(node.meta["val"]): axis for node, axis in zip(program.results, of_results, strict=True)}
    if not all(id(output) in axes for output in outputs):
        raise NotBatchable("An output does not have one part for each row of the batch.")
    return [axes[id(output)] for output in outputs]


def _has_rows_first(output: torch.Tensor, inputs: Tensors) -> bool:
    return any(plain(output.shape[0]) == plain(each.shape[0]) for each in inputs)


def _most_rows(value: torch.Tensor) -> int:
    size = value.shape[0]
    assert isinstance(size, torch.SymInt)
    return int(min(size.node.shape_env.bound_sympy(size.node.expr).upper, sys.maxsize))


def _least(size: int | torch.SymInt) -> int:
    if isinstance(size, int):
        return size
    expression, bound = size.node.expr, size.node.shape_env.bound_sympy
    # PyTorch starts a range at 2 where it also allows 0 and 1.
    starts = {symbol: bound(symbol).lower for symbol in expression.free_symbols}
    return max(
        0, int(expression.subs({symbol: start if start > 2 else 1 for symbol, start in starts.items()}))
    )


def _spec(name: str, value: torch.Tensor) -> TensorSpec:
    if dtype_name(value.dtype) not in BY_NAME:
        raise TorchKilnError(
            f"{name} is {dtype_name(value.dtype)}, which cannot be served.",
            code=Code.UNSUPPORTED_MODEL,
            stage="serve",
            hint=f"Have the model take and give only {', '.join(BY_NAME)}.",
        )
    shape = tuple(size if isinstance(size, int) else ANY_SIZE for size in value.shape)
    return TensorSpec(name=name, datatype=BY_NAME[dtype_name(value.dtype)].datatype, shape=shape)

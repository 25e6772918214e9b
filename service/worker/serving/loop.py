"""A served model's worker: loads the model, then answers the server's frames until the channel closes."""

import gc
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from torchkiln._build import OnStage
from torchkiln._dtypes import BY_DATATYPE
from torchkiln._errors import Code, TorchKilnError
from torchkiln._run import open_job
from torchkiln._schemas.served import TensorSpec
from torchkiln._system.memory import keep_heap, release_compiler
from torchkiln.frontend.program.evaluation import reason
from torchkiln.service.jobs.protocol import Task
from torchkiln.service.serving import frames
from torchkiln.service.worker.serving.channel import Channel, bytes_of
from torchkiln.service.worker.serving.model import FlatModel, Tensors
from torchkiln.service.worker.serving.threads import ThreadPolicy

_Result = Tensors | frames.CallError


def serve(task: Task, on_stage: OnStage, ready: Callable[[], int]) -> None:
    torch.set_num_threads(task.threads)
    inputs, dataset = map(task.folder.given_file, ("inputs", "dataset"))
    job = open_job(
        task.folder.given / "model",
        inputs,
        task.options,
        task.limits,
        task.model_filename,
        on_stage,
        dataset=dataset,
    )
    model = FlatModel(job, task, on_stage)
    gc.collect()
    gc.freeze()  # else a full collection would now and then delay a request
    release_compiler()
    keep_heap()
    channel = Channel(ready())
    channel.send(frames.header_of(model.interface))
    with suppress(EOFError, ConnectionError):
        _Responder(model, channel, task).respond_forever()


@dataclass
class _Plan:
    """Input buffers for one request header, reused while that header repeats."""

    header: bytes
    rows: list[int]  # of each call, if there are several
    inputs: Tensors
    buffers: list[memoryview]
    flags: Tensors


class _Responder:
    def __init__(self, model: FlatModel, channel: Channel, task: Task) -> None:
        self._model = model
        self._channel = channel
        self._limits = task.limits
        self._threads = ThreadPolicy(task.threads)

    def respond_forever(self) -> None:
        plan = None
        while True:
            header = self._channel.receive_header()
            if plan is None or plan.header != header:
                request = frames.REQUESTS.validate_json(header)
                if isinstance(request, frames.CheckRequest):
                    self._check(request)
                    continue
                plan = self._plan(header, request.calls)
            self._infer(plan)

    def _plan(self, header: bytes, calls: Sequence[frames.Shapes]) -> _Plan:
        shapes, rows = calls[0], []
        if len(calls) > 1:
            rows = [call[0][0] for call in calls]
            shapes = tuple((sum(rows), *shape[1:]) for shape in shapes)
        inputs = _empty(self._model.interface.inputs, shapes)
        self._threads.expect(shapes)
        return _Plan(header, rows, inputs, [*map(bytes_of, inputs)], _flags(inputs))

    def _infer(self, plan: _Plan) -> None:
        self._channel.fill(plan.buffers)
        _normalise(plan.flags)
        started = time.perf_counter_ns()
        results, batched = self._run_batch(plan) if plan.rows else ([self._run_single(plan.inputs)], False)
        nanoseconds = time.perf_counter_ns() - started
        calls: list[frames.Shapes | frames.CallError] = []
        outputs: list[torch.Tensor] = []
        for result in results:
            if isinstance(result, frames.CallError):
                calls.append(result)
            else:
                calls.append(tuple([tensor.shape for tensor in result]))
                outputs += result
        self._channel.send(frames.reply_header(tuple(calls), batched), outputs, nanoseconds)
        if outputs:
            self._threads.learn(nanoseconds)

    def _run_batch(self, plan: _Plan) -> tuple[Sequence[_Result], bool]:
        """Runs the batch in one call. If that fails, runs each request alone."""
        calls = list(_split(plan.inputs, [0] * len(plan.inputs), plan.rows))
        if self._model.axes is not None:
            with suppress(Exception):
                for inputs in calls:
                    self._model.check_sizes(inputs)  # a batch must not let a request evade a guard
                return list(_split(self._run(plan.inputs), self._model.axes, plan.rows)), True
        return [self._run_single([tensor.clone() for tensor in inputs]) for inputs in calls], False

    def _run_single(self, inputs: Tensors) -> _Result:
        try:
            return self._run(inputs)
        except TorchKilnError as error:
            return frames.CallError(error=frames.sendable(error.message), code=error.code)
        except Exception as error:
            message = f"The model could not run on these inputs: {reason(error)}"
            return frames.CallError(error=frames.sendable(message), code=Code.INFERENCE_FAILED)

    def _run(self, inputs: Tensors) -> Tensors:
        outputs = self._model(inputs)
        self._limits.check_tensor("The result", sum([output.nbytes for output in outputs]))
        return outputs

    def _check(self, request: frames.CheckRequest) -> None:
        interface = self._model.interface
        inputs, outputs = _empty(interface.inputs, request.inputs), _empty(interface.outputs, request.outputs)
        self._channel.fill([bytes_of(tensor) for tensor in (*inputs, *outputs)])
        _normalise(_flags(inputs))
        relative = None
        try:
            parity = self._model.judge(inputs, outputs)
            verdict, finding, error = parity.verdict, parity.reason, parity.max_abs_error
            relative = parity.relative_error
        except TorchKilnError as raised:
            verdict, finding, error = "fail", f"The request was answered. {raised.message}", 0.0
        error = error if math.isfinite(error) else sys.float_info.max
        reply = frames.CheckReply(
            verdict=verdict, reason=frames.sendable(finding), max_abs_error=error, relative_error=relative
        )
        self._channel.send(frames.header_of(reply))


def _empty(specs: Sequence[TensorSpec], shapes: frames.Shapes) -> Tensors:
    return [
        torch.empty(shape, dtype=getattr(torch, BY_DATATYPE[spec.datatype].name))
        for spec, shape in zip(specs, shapes, strict=True)
    ]


def _flags(tensors: Tensors) -> Tensors:
    return [tensor.view(torch.uint8) for tensor in tensors if tensor.dtype == torch.bool]


def _normalise(flags: Tensors) -> None:
    """Clamps boolean bytes to 0 or 1, since compiled code reads only the lowest bit."""
    for each in flags:
        each.clamp_(max=1)


def _split(tensors: Tensors, axes: Sequence[int], rows: Sequence[int]) -> Iterator[Tensors]:
    """Each call's part of every tensor. A row may take several places on the axis."""
    total = sum(rows)
    parts = [
        tensor.split([count * tensor.shape[axis] // total for count in rows], axis)
        for tensor, axis in zip(tensors, axes, strict=True)
    ]
    return zip(*parts, strict=True)

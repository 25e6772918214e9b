"""A served model's worker: load the model, then answer the server's frames until it hangs up."""

import gc
import itertools
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import torch

from torchkiln._build import OnStage
from torchkiln._errors import TorchKilnError
from torchkiln._memory import keep_heap, release_compiler
from torchkiln._run import open_job
from torchkiln._served import TensorSpec
from torchkiln.frontend.evaluation import reason
from torchkiln.service.jobs.protocol import Task
from torchkiln.service.serving import frames
from torchkiln.service.serving.tensors import DTYPE_NAMES
from torchkiln.service.worker.serving.channel import Channel, bytes_of
from torchkiln.service.worker.serving.model import FlatModel, Tensors

_Result = Tensors | frames.Refusal


def serve(task: Task, inputs: Path | None, on_stage: OnStage, ready: Callable[[], int]) -> None:
    torch.set_num_threads(task.threads)
    job = open_job(
        task.folder.given / "model", inputs, task.options, task.limits, task.model_filename, on_stage
    )
    model = FlatModel(job, task, on_stage)
    gc.collect()
    gc.freeze()  # or a request would now and then wait for a walk over the whole graph
    release_compiler()
    keep_heap()
    channel = Channel(ready())
    channel.send(model.interface)
    with suppress(EOFError, ConnectionError):
        _Responder(model, channel, task).respond_forever()


class _Responder:
    def __init__(self, model: FlatModel, channel: Channel, task: Task) -> None:
        self._model = model
        self._channel = channel
        self._limits = task.limits
        # The last call's inputs, whose memory is used again while the shapes stay the same.
        self._shapes: frames.Shapes | None = None
        self._inputs: Tensors = []
        self._buffers: list[memoryview] = []

    def respond_forever(self) -> None:
        while True:
            order = self._channel.receive_order()
            if isinstance(order, frames.Infer):
                self._infer(order.calls)
            else:
                self._check(order)

    def _infer(self, calls: list[frames.Shapes]) -> None:
        shapes = calls[0]
        if len(calls) > 1:
            rows = [call[0][0] for call in calls]
            shapes = [(sum(rows), *shape[1:]) for shape in shapes]
        if shapes != self._shapes:
            self._shapes, self._inputs = shapes, _empty(self._model.interface.inputs, shapes)
            self._buffers = [bytes_of(tensor) for tensor in self._inputs]
        self._channel.fill(self._buffers)

        started = time.perf_counter()
        results, batched = self._together(rows) if len(calls) > 1 else ([self._alone(self._inputs)], False)
        answers = frames.Answers(
            calls=[
                result if isinstance(result, frames.Refusal) else [tuple(each.shape) for each in result]
                for result in results
            ],
            batched=batched,
            seconds=time.perf_counter() - started,
        )
        served = (result for result in results if not isinstance(result, frames.Refusal))
        self._channel.send(answers, list(itertools.chain(*served)))

    def _together(self, rows: list[int]) -> tuple[Sequence[_Result], bool]:
        """One call for all if that works. If not, each is made alone, and only the faulty ones fail."""
        calls = list(_split(self._inputs, [0] * len(self._inputs), rows))
        if self._model.axes is not None:
            with suppress(Exception):
                for inputs in calls:
                    self._model.check_sizes(inputs)  # company must not get a request past a guard
                return list(_split(self._run(self._inputs), self._model.axes, rows)), True
        return [self._alone([tensor.clone() for tensor in inputs]) for inputs in calls], False

    def _alone(self, inputs: Tensors) -> _Result:
        try:
            return self._run(inputs)
        except TorchKilnError as error:
            return frames.Refusal(error=frames.sendable(error.message), code=error.code)
        except Exception as error:
            message = f"The model could not run on these inputs: {reason(error)}"
            return frames.Refusal(error=frames.sendable(message), code="inference_failed")

    def _run(self, inputs: Tensors) -> Tensors:
        outputs = self._model(inputs)
        self._limits.check_tensor("The result", sum(output.nbytes for output in outputs))
        return outputs

    def _check(self, order: frames.Check) -> None:
        interface = self._model.interface
        inputs, outputs = _empty(interface.inputs, order.inputs), _empty(interface.outputs, order.outputs)
        self._channel.fill([bytes_of(tensor) for tensor in (*inputs, *outputs)])
        try:
            parity = self._model.judge(inputs, outputs)
            verdict, finding, error = parity.verdict, parity.reason, parity.max_abs_error
        except TorchKilnError as raised:
            verdict, finding, error = "fail", f"The request was answered. {raised.message}", 0.0
        error = error if math.isfinite(error) else sys.float_info.max
        self._channel.send(
            frames.Judgement(verdict=verdict, reason=frames.sendable(finding), max_abs_error=error)
        )


def _empty(specs: Sequence[TensorSpec], shapes: frames.Shapes) -> Tensors:
    return [
        torch.empty(shape, dtype=getattr(torch, DTYPE_NAMES[spec.datatype]))
        for spec, shape in zip(specs, shapes, strict=True)
    ]


def _split(tensors: Tensors, axes: Sequence[int], rows: Sequence[int]) -> Iterator[Tensors]:
    """Each call's part of every tensor. A row may take several places on the axis."""
    total = sum(rows)
    parts = [
        tensor.split([count * tensor.shape[axis] // total for count in rows], axis)
        for tensor, axis in zip(tensors, axes, strict=True)
    ]
    return zip(*parts, strict=True)

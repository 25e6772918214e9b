"""Parses a worker's inference replies, and validates them against the model's outputs."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from torchkiln._schemas.served import TensorSpec
from torchkiln.service.serving import frames
from torchkiln.service.serving.tensors import RawTensor, Shape, admits, byte_size

Outcome = list[RawTensor] | frames.CallError


@dataclass(frozen=True)
class _ReplyLayout:
    """The byte range of each call's outputs in a reply with this `header`."""

    header: bytes
    calls: list[list[tuple[Shape, slice]] | frames.CallError]
    batched: bool
    size: int


class ResultReader:
    def __init__(self, outputs: Sequence[TensorSpec]) -> None:
        self._outputs = outputs
        self._last: _ReplyLayout | None = None

    def read(self, calls: int, frame: frames.ReplyFrame) -> tuple[list[Outcome], bool, float]:
        """Each call's outcome, whether they were batched, and the time taken. Raises `ValueError`."""
        layout = self._last
        if layout is None or layout.header != frame.header:
            layout = self._last = self._lay_out(frame.header)
        if len(layout.calls) != calls or layout.size != len(frame.tensors):
            raise ValueError("it does not hold one answer for each request")
        outcomes: list[Outcome] = [
            [RawTensor(shape, frame.tensors[span]) for shape, span in call]
            if isinstance(call, list)
            else call
            for call in layout.calls
        ]
        return outcomes, layout.batched, frame.seconds

    def _lay_out(self, header: bytes) -> _ReplyLayout:
        answers = frames.InferReply.model_validate_json(header)
        calls: list[list[tuple[Shape, slice]] | frames.CallError] = []
        size = 0
        for shapes in answers.calls:
            if isinstance(shapes, frames.CallError):
                calls.append(shapes)
                continue
            if len(shapes) != len(self._outputs) or not all(map(admits, self._outputs, shapes)):
                raise ValueError("its outputs are not the model's")
            edges = list(itertools.accumulate(map(byte_size, self._outputs, shapes), initial=size))
            calls.append(list(zip(shapes, itertools.starmap(slice, itertools.pairwise(edges)), strict=True)))
            size = edges[-1]
        return _ReplyLayout(header, calls, answers.batched, size)

"""What crosses to and from a served model's worker. A frame is a prefix, a JSON header, then tensors.

The worker sends its `Interface` first. After that it answers each frame with one of its own. Headers
repeat from call to call, so both ends remember what they made of each.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import Field, FiniteFloat, TypeAdapter

from torchkiln._schemas.report import Verdict
from torchkiln._schemas.served import TensorSpec
from torchkiln.service.schemas import Schema
from torchkiln.service.serving.tensors import Bytes

PREFIX = struct.Struct("<IQQ")  # the bytes of the header and of the tensors, and a reply's nanoseconds
MAX_HEADER_BYTES = 2**24
MAX_TEXT_CHARS = 2000
REMEMBERED_HEADERS = 64

Shapes = tuple[tuple[Annotated[int, Field(ge=0, lt=2**63)], ...], ...]
_Text = Annotated[str, Field(max_length=MAX_TEXT_CHARS, pattern=r"^[^\x00]*$")]


class Interface(Schema):
    inputs: list[TensorSpec] = Field(max_length=10_000)
    outputs: list[TensorSpec] = Field(max_length=10_000)
    stateful: bool
    max_rows: int = Field(ge=0, description="Of a batch. 0 if requests may not share a call.")
    rows_lead: bool = Field(default=False, description="The first axis of every output is the batch.")
    why_unbatched: _Text = ""


class Infer(Schema):
    """Each call's input shapes. The first input of every call follows, then the second, and so on."""

    calls: tuple[Shapes, ...]


class Check(Schema):
    """A call that was served. Its inputs follow, then its outputs."""

    inputs: Shapes
    outputs: Shapes


class Refusal(Schema):
    error: _Text
    code: str = Field(pattern=r"^[a-z0-9_-]{1,64}$")


class Answers(Schema):
    """Each call's output shapes, or why it has none. The outputs follow, call by call."""

    calls: tuple[Shapes | Refusal, ...]
    batched: bool


class Judgement(Schema):
    verdict: Verdict
    reason: _Text
    max_abs_error: FiniteFloat = Field(ge=0)


ORDERS: TypeAdapter[Infer | Check] = TypeAdapter(Annotated[Infer | Check, Field(union_mode="left_to_right")])


class Frame(NamedTuple):
    header: bytes
    tensors: memoryview
    seconds: float


def frame(header: bytes, tensors: Sequence[Bytes] = (), nanoseconds: int = 0) -> list[Bytes]:
    return [PREFIX.pack(len(header), sum(map(len, tensors)), nanoseconds) + header, *filter(len, tensors)]


def header_of(message: Schema) -> bytes:
    return message.model_dump_json().encode()


@functools.lru_cache(REMEMBERED_HEADERS)
def infer_header(calls: tuple[Shapes, ...]) -> bytes:
    return header_of(Infer(calls=calls))


@functools.lru_cache(REMEMBERED_HEADERS)
def answers_header(calls: tuple[Shapes | Refusal, ...], batched: bool) -> bytes:
    return header_of(Answers(calls=calls, batched=batched))


def sendable(text: str) -> str:
    return text.replace("\0", "").encode(errors="replace").decode()[:MAX_TEXT_CHARS]

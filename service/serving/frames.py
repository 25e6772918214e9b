"""The framing between the server and a served model's worker: a prefix, a JSON header, then tensors.

The worker sends its `ModelInterface` first, then one frame in reply to each. Headers repeat from call to
call, so both ends cache them.
"""

import functools
import struct
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import Field, FiniteFloat, TypeAdapter

from torchkiln._schemas.report import Verdict
from torchkiln.service.core.schemas import MAX_WORKER_TEXT_CHARS, Schema, WorkerText
from torchkiln.service.serving.tensors import Bytes

PREFIX = struct.Struct("<IQQ")  # the bytes of the header and of the tensors, and a reply's nanoseconds
MAX_HEADER_BYTES = 2**24
REMEMBERED_HEADERS = 64

Shapes = tuple[tuple[Annotated[int, Field(ge=0, lt=2**63)], ...], ...]


class InferRequest(Schema):
    """Each call's input shapes. The first input of every call follows, then the second, and so on."""

    calls: tuple[Shapes, ...]


class CheckRequest(Schema):
    """Asks for a served call to be compared with eager. Its inputs follow, then its outputs."""

    inputs: Shapes
    outputs: Shapes


class CallError(Schema):
    error: WorkerText
    code: str = Field(pattern=r"^[a-z0-9_-]{1,64}$")


class InferReply(Schema):
    """Each call's output shapes, or why it has none. The outputs follow, call by call."""

    calls: tuple[Shapes | CallError, ...]
    batched: bool


class CheckReply(Schema):
    verdict: Verdict
    reason: WorkerText
    max_abs_error: FiniteFloat = Field(ge=0)
    relative_error: FiniteFloat | None = Field(default=None, ge=0)


REQUESTS: TypeAdapter[InferRequest | CheckRequest] = TypeAdapter(
    Annotated[InferRequest | CheckRequest, Field(union_mode="left_to_right")]
)


class ReplyFrame(NamedTuple):
    header: bytes
    tensors: memoryview
    seconds: float


def frame(header: bytes, tensors: Sequence[Bytes] = (), nanoseconds: int = 0) -> list[Bytes]:
    return [PREFIX.pack(len(header), sum(map(len, tensors)), nanoseconds) + header, *filter(len, tensors)]


def header_of(message: Schema) -> bytes:
    return message.model_dump_json().encode()


@functools.lru_cache(REMEMBERED_HEADERS)
def infer_header(calls: tuple[Shapes, ...]) -> bytes:
    return header_of(InferRequest(calls=calls))


@functools.lru_cache(REMEMBERED_HEADERS)
def reply_header(calls: tuple[Shapes | CallError, ...], batched: bool) -> bytes:
    return header_of(InferReply(calls=calls, batched=batched))


def sendable(text: str) -> str:
    return text.replace("\0", "").encode(errors="replace").decode()[:MAX_WORKER_TEXT_CHARS]

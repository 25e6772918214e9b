"""What the server makes of frames that a sound worker would not send."""

import asyncio
import socket

import pytest

from torchkiln._schemas.served import TensorSpec
from torchkiln.service.serving import frames
from torchkiln.service.serving.link import WorkerLink
from torchkiln.service.serving.results import ResultReader

OUTPUTS = [TensorSpec(name="output_0", datatype="FP32", shape=(-1, 2))]


def answers(calls, size):
    return b"".join(
        frames.frame(frames.header_of(frames.InferReply(calls=calls, batched=False)), [bytes(size)])
    )


async def received(sent):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        link = await WorkerLink.over(ours, max_bytes=1000)
        theirs.sendall(sent)
        theirs.shutdown(socket.SHUT_WR)
        try:
            return ResultReader(OUTPUTS).read(1, await link.reply)[0]
        finally:
            link.close()


def test_a_sound_frame_is_read():
    ((output,),) = asyncio.run(received(answers([[(3, 2)]], 24)))
    assert (output.shape, len(output.data)) == ((3, 2), 24)


@pytest.mark.parametrize(
    ("sent", "finding"),
    [
        (frames.PREFIX.pack(2, 2**40, 0), "too long"),
        (frames.PREFIX.pack(2**31, 0, 0), "too long"),
        (frames.PREFIX.pack(2, 0, 0) + b"{}", "validation error"),
        (answers([[(1, 2)]], 8) + b"more", "longer than it says"),
        (answers([[(1, 3)]], 12), "not the model's"),
        (answers([[]], 0), "not the model's"),
        (answers([[(2, 2)]], 8), "one answer for each"),
        (answers([[(1, 2)], [(1, 2)]], 16), "one answer for each"),
    ],
)
def test_a_broken_frame_is_refused(sent, finding):
    with pytest.raises(ValueError, match=finding):
        asyncio.run(received(sent))


def test_half_a_frame_ends_the_wait():
    with pytest.raises(ConnectionError):
        asyncio.run(received(answers([[(1, 2)]], 8)[:-1]))

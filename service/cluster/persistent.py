"""A persistent worker on a node of the cluster."""

import socket
import threading
from contextlib import suppress

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.cluster.messages import Heartbeat, TaskEnded
from torchkiln.service.cluster.transport import ConnectionLost, MessageSocket


class RemotePersistentWorker:
    """The host relays `channel` to the worker, and reports its health on `peer`."""

    def __init__(self, peer: MessageSocket, channel: socket.socket, memory_bytes: int) -> None:
        channel.settimeout(None)
        self.channel = channel
        self.memory_bytes = memory_bytes
        self._peer = peer
        self._error: TorchKilnError | None = None
        self._listener = threading.Thread(target=self._listen, name="persistent-worker", daemon=True)
        self._listener.start()

    def stop(self) -> TorchKilnError | None:
        self._peer.hang_up()
        self._listener.join()
        self._peer.close()
        self.channel.close()
        return self._error

    def _listen(self) -> None:
        try:
            while isinstance(message := self._peer.receive(), Heartbeat):
                self.memory_bytes = message.memory_bytes
            if isinstance(message, TaskEnded) and message.failure:
                self._error = message.failure.as_error()
        except ConnectionLost as loss:
            self._error = node_lost(f"The worker's node was lost: {loss}.", "serve")
            with suppress(OSError):  # a machine that has died closes nothing
                self.channel.shutdown(socket.SHUT_RDWR)


def node_lost(finding: str, stage: str) -> TorchKilnError:
    hint = "Try again. If nodes keep dying under this model, lower TORCHKILN_JOB_MEMORY_MB."
    return TorchKilnError(finding, code=Code.NODE_LOST, stage=stage, hint=hint)

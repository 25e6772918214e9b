"""A worker that stays on a node of the cluster."""

import socket
import threading
from contextlib import suppress

from torchkiln._errors import Code, TorchKilnError
from torchkiln.service.cluster.line import Line, Lost
from torchkiln.service.cluster.messages import Ended, Pulse


class RemoteResident:
    """The host relays the channel to the worker, and tells of the worker's health on `line`."""

    def __init__(self, line: Line, channel: socket.socket, memory_bytes: int) -> None:
        channel.settimeout(None)
        self.channel = channel
        self.memory_bytes = memory_bytes
        self._line = line
        self._ending: TorchKilnError | None = None
        self._listener = threading.Thread(target=self._listen, name="resident", daemon=True)
        self._listener.start()

    def stop(self) -> TorchKilnError | None:
        self._line.hang_up()
        self._listener.join()
        self._line.close()
        self.channel.close()
        return self._ending

    def _listen(self) -> None:
        try:
            while isinstance(message := self._line.receive(), Pulse):
                self.memory_bytes = message.memory_bytes
            if isinstance(message, Ended) and message.failure:
                self._ending = message.failure.as_error()
        except Lost as loss:
            self._ending = node_lost(f"The worker's node was lost: {loss}.", "serve")
            with suppress(OSError):  # a machine that has died closes nothing
                self.channel.shutdown(socket.SHUT_RDWR)


def node_lost(finding: str, stage: str) -> TorchKilnError:
    hint = "Try again. If nodes keep dying under this model, lower TORCHKILN_JOB_MEMORY_MB."
    return TorchKilnError(finding, code=Code.NODE_LOST, stage=stage, hint=hint)

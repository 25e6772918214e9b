"""The executor for a cluster. A job's folder is copied to a node, and what the worker left is copied back."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TypeVar

import structlog

from torchkiln.service.cluster import messages
from torchkiln.service.cluster.broker_client import BrokerClient
from torchkiln.service.cluster.persistent import RemotePersistentWorker, node_lost
from torchkiln.service.cluster.transport import IO_TIMEOUT_S, ConnectionLost, MessageSocket
from torchkiln.service.core.schemas import Protections
from torchkiln.service.jobs.executor import Execution, Interrupted, PersistentWorker
from torchkiln.service.jobs.kinds import LOWERING, RUN
from torchkiln.service.jobs.protocol import Task

# A job that was running each time a node died may be what killed it.
MAX_NODES = 3

_Result = TypeVar("_Result")
_log = structlog.get_logger()


class ClusterExecutor:
    def __init__(self, broker: BrokerClient) -> None:
        self._broker = broker

    def start(self) -> Protections:
        """Joins the cluster, and returns the protections that all nodes have."""
        nodes = self._broker.start().protections
        return Protections(
            seccomp=all(node.seccomp for node in nodes),
            landlock=all(node.landlock for node in nodes),
            resource_limits=all(node.resource_limits for node in nodes),
            missing=sorted({gap for node in nodes for gap in node.missing}),
        )

    def execute(self, task: Task, execution: Execution) -> None:
        def on(host_address: messages.HostAddress) -> None:
            for leftover in task.folder.made.iterdir():  # from a node that was lost as it sent them
                leftover.unlink()
            with closing(MessageSocket.connect_to(host_address)) as peer:
                _send(peer, task, persistent=False)
                _follow(peer, task, execution)

        self._run_on_a_node(on, task.threads if _is_timed(task) else 1, task, execution)

    def start_persistent(self, task: Task, execution: Execution) -> PersistentWorker:
        def on(host_address: messages.HostAddress) -> PersistentWorker:
            with ExitStack() as on_failure:
                peer = on_failure.enter_context(closing(MessageSocket.connect_to(host_address)))
                _send(peer, task, persistent=True)
                if (ready := _follow(peer, task, execution)) is None:
                    raise ConnectionLost("it stopped the worker unasked")
                channel = on_failure.enter_context(closing(MessageSocket.connect_to(host_address)))
                channel.send(messages.Attach(key=ready.key))
                on_failure.pop_all()
            return RemotePersistentWorker(peer, channel.socket, ready.memory_bytes)

        return self._run_on_a_node(on, 0, task, execution)

    def close(self) -> None:
        self._broker.close()

    def _run_on_a_node(
        self, on: Callable[[messages.HostAddress], _Result], cores: int, task: Task, execution: Execution
    ) -> _Result:
        """Calls `on` with a node, and retries on another only if that node is lost."""
        lost: list[str] = []
        while True:
            request = messages.PlacementRequest(cores=cores, memory_bytes=task.memory_bytes, avoid=lost)
            with self._broker.placed(request, execution.interrupt) as host_address:
                _log.info("placed", node=host_address.ip, node_id=host_address.node_id, cores=cores)
                try:
                    return on(host_address)
                except ConnectionLost as loss:
                    _log.warning(
                        "node lost", node=host_address.ip, node_id=host_address.node_id, cause=str(loss)
                    )
                    lost.append(host_address.node_id)
                    if len(lost) == MAX_NODES:
                        finding = (
                            f"The job lost its node {MAX_NODES} times, the last at {host_address.ip}: {loss}."
                        )
                        raise node_lost(finding, execution.stage) from None


def _is_timed(task: Task) -> bool:
    return task.kind in (RUN, LOWERING) and (task.lowering or task.options).timing_budget_s > 0


def _send(peer: MessageSocket, task: Task, *, persistent: bool) -> None:
    peer.send(messages.TaskRequest(task=task, persistent=persistent))
    for path in task.folder.given.iterdir():
        peer.send_file("given", path)
    for path in task.folder.cache.iterdir():
        peer.send_file("cache", path)
    peer.send(messages.EndOfFiles())


def _follow(peer: MessageSocket, task: Task, execution: Execution) -> messages.WorkerReady | None:
    while True:
        match _next(peer, execution):
            case messages.StageUpdate(stage=stage):
                execution.begin(stage)
            case messages.File(folder="made" | "cache") as file:
                peer.receive_file(file, task.folder)
            case messages.WorkerReady() as ready:
                return ready
            case messages.TaskEnded() as ended:
                execution.inputs_are_data = ended.inputs_are_data
                if ended.failure:
                    raise ended.failure.as_error()
                return None
            case messages.Heartbeat():
                pass
            case _:
                raise ConnectionLost("its message came out of order")


def _next(peer: MessageSocket, execution: Execution) -> messages.Message:
    deadline = time.monotonic() + IO_TIMEOUT_S
    while not execution.interrupt.is_set():
        if peer.readable(0.05):
            return peer.receive()
        if time.monotonic() > deadline:
            raise ConnectionLost(f"it was silent for {IO_TIMEOUT_S} s")
    peer.hang_up()
    peer.drain()  # the host closes the connection once the worker is dead
    raise Interrupted

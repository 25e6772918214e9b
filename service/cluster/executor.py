"""The executor for a cluster. A job's folder is copied to a node, and what the worker left is copied back."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import TypeVar

import structlog

from torchkiln.service.cluster import messages
from torchkiln.service.cluster.line import SILENCE_S, Line, Lost
from torchkiln.service.cluster.link import BrokerLink
from torchkiln.service.cluster.resident import RemoteResident, node_lost
from torchkiln.service.jobs.executor import Execution, Interrupted, Resident
from torchkiln.service.jobs.kinds import LOWERING, RUN
from torchkiln.service.jobs.protocol import Task
from torchkiln.service.schemas import Protections

# A job that was running each time a node died may be what killed it.
MAX_NODES = 3

_Result = TypeVar("_Result")
_log = structlog.get_logger()


class ClusterExecutor:
    def __init__(self, broker: BrokerLink) -> None:
        self._broker = broker

    def start(self) -> Protections:
        """Those that every node has."""
        nodes = self._broker.start().protections
        return Protections(
            seccomp=all(node.seccomp for node in nodes),
            landlock=all(node.landlock for node in nodes),
            resource_limits=all(node.resource_limits for node in nodes),
            missing=sorted({gap for node in nodes for gap in node.missing}),
        )

    def execute(self, task: Task, execution: Execution) -> None:
        def on(door: messages.Door) -> None:
            for leftover in task.folder.made.iterdir():  # from a node that was lost as it sent them
                leftover.unlink()
            with closing(Line.through(door)) as line:
                _send(line, task, stays=False)
                _follow(line, task, execution)

        self._somewhere(on, task.threads if _is_timed(task) else 1, task, execution)

    def reside(self, task: Task, execution: Execution) -> Resident:
        def on(door: messages.Door) -> Resident:
            with ExitStack() as unsettled:
                line = unsettled.enter_context(closing(Line.through(door)))
                _send(line, task, stays=True)
                if (settled := _follow(line, task, execution)) is None:
                    raise Lost("it stopped the worker unasked")
                channel = unsettled.enter_context(closing(Line.through(door)))
                channel.send(messages.Attach(key=settled.key))
                unsettled.pop_all()
            return RemoteResident(line, channel.socket, settled.memory_bytes)

        return self._somewhere(on, 0, task, execution)

    def close(self) -> None:
        self._broker.close()

    def _somewhere(
        self, on: Callable[[messages.Door], _Result], cores: int, task: Task, execution: Execution
    ) -> _Result:
        """Only the loss of a node is tried again. A worker's death is an answer, as it is on one machine."""
        lost: list[str] = []
        while True:
            wish = messages.Wish(cores=cores, memory_bytes=task.memory_bytes, avoid=lost)
            with self._broker.placed(wish, execution.interrupt) as door:
                _log.info("placed", node=door.ip, node_id=door.node_id, cores=cores)
                try:
                    return on(door)
                except Lost as loss:
                    _log.warning("node lost", node=door.ip, node_id=door.node_id, cause=str(loss))
                    lost.append(door.node_id)
                    if len(lost) == MAX_NODES:
                        finding = f"The job lost its node {MAX_NODES} times, the last at {door.ip}: {loss}."
                        raise node_lost(finding, execution.stage) from None


def _is_timed(task: Task) -> bool:
    return task.kind in (RUN, LOWERING) and (task.lowering or task.options).timing_budget_s > 0


def _send(line: Line, task: Task, *, stays: bool) -> None:
    line.send(messages.Order(task=task, stays=stays))
    for path in task.folder.given.iterdir():
        line.send_file("given", path)
    for path in task.folder.cache.iterdir():
        line.send_file("cache", path)
    line.send(messages.Sent())


def _follow(line: Line, task: Task, execution: Execution) -> messages.Settled | None:
    while True:
        match _next(line, execution):
            case messages.Stage(stage=stage):
                execution.begin(stage)
            case messages.File(folder="made" | "cache") as file:
                line.receive_file(file, task.folder)
            case messages.Settled() as settled:
                return settled
            case messages.Ended() as ended:
                execution.inputs_are_data = ended.inputs_are_data
                if ended.failure:
                    raise ended.failure.as_error()
                return None
            case messages.Pulse():
                pass
            case _:
                raise Lost("its message came out of order")


def _next(line: Line, execution: Execution) -> messages.Message:
    deadline = time.monotonic() + SILENCE_S
    while not execution.interrupt.is_set():
        if line.readable(0.05):
            return line.receive()
        if time.monotonic() > deadline:
            raise Lost(f"it was silent for {SILENCE_S} s")
    line.hang_up()
    line.drain()  # the host closes the line once the worker is dead
    raise Interrupted

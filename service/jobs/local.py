"""The default executor: one confined process on this machine for each job."""

import selectors
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from torchkiln.service.jobs.cores import Cores
from torchkiln.service.jobs.executor import Execution, Interrupted, Resident
from torchkiln.service.jobs.forker import Forker, Worker
from torchkiln.service.jobs.protocol import Done, Ready, Task
from torchkiln.service.jobs.resident import LocalResident
from torchkiln.service.jobs.supervisor import Supervisor
from torchkiln.service.schemas import Protections

_FORK_ATTEMPTS = 5


class LocalExecutor:
    def __init__(self, home: Path, private: list[Path], cores: int) -> None:
        self._forker = Forker(home, private)
        self._cores = Cores(cores)

    def start(self) -> Protections:
        return self._forker.start()

    def execute(self, task: Task, execution: Execution) -> None:
        worker, supervisor = self._fork(task, execution)
        with closing(worker):
            supervisor.watch(Done)

    def reside(self, task: Task, execution: Execution) -> Resident:
        worker, supervisor = self._fork(task, execution)
        try:
            supervisor.watch(Ready)
        except BaseException:
            worker.close()
            raise
        return LocalResident(worker, supervisor)

    def close(self) -> None:
        self._forker.close()

    def _fork(self, task: Task, execution: Execution) -> tuple[Worker, Supervisor]:
        for _ in range(_FORK_ATTEMPTS):
            with suppress(ChildProcessError), ExitStack() as unborn:
                worker = unborn.enter_context(closing(self._forker.fork()))
                pid = _await_birth(worker, execution)
                if pid is not None:
                    unborn.pop_all()
                    return worker, Supervisor(worker, pid, task, execution, self._cores)
        raise ChildProcessError("the workers' parent process keeps dying; see its output above")


def _await_birth(worker: Worker, execution: Execution) -> int | None:
    """The first job waits here for the parent to import PyTorch, which its time limit does not count."""
    with selectors.PollSelector() as selector:
        selector.register(worker.control, selectors.EVENT_READ)
        while not selector.select(0.1):
            if execution.interrupt.is_set():
                raise Interrupted
    return worker.receive_number()

"""The default executor: one confined process on this machine for each job."""

import selectors
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from torchkiln.service.core.schemas import Protections
from torchkiln.service.jobs.cores import CoreAllocator
from torchkiln.service.jobs.executor import Execution, Interrupted, PersistentWorker
from torchkiln.service.jobs.forker import ForkServerClient, Worker
from torchkiln.service.jobs.persistent import LocalPersistentWorker
from torchkiln.service.jobs.protocol import Done, Ready, Task
from torchkiln.service.jobs.supervisor import Supervisor

_FORK_ATTEMPTS = 5


class LocalExecutor:
    def __init__(self, home: Path, private: list[Path], cores: int) -> None:
        self._forker = ForkServerClient(home, private)
        self._cores = CoreAllocator(cores)

    def start(self) -> Protections:
        return self._forker.start()

    def execute(self, task: Task, execution: Execution) -> None:
        worker, supervisor = self._fork(task, execution)
        with closing(worker):
            supervisor.watch(Done)

    def start_persistent(self, task: Task, execution: Execution) -> PersistentWorker:
        worker, supervisor = self._fork(task, execution)
        try:
            supervisor.watch(Ready)
        except BaseException:
            worker.close()
            raise
        return LocalPersistentWorker(worker, supervisor)

    def close(self) -> None:
        self._forker.close()

    def _fork(self, task: Task, execution: Execution) -> tuple[Worker, Supervisor]:
        for _ in range(_FORK_ATTEMPTS):
            with suppress(ChildProcessError), ExitStack() as on_failure:
                worker = on_failure.enter_context(closing(self._forker.fork()))
                pid = _await_pid(worker, execution)
                if pid is not None:
                    on_failure.pop_all()
                    return worker, Supervisor(worker, pid, task, execution, self._cores)
        raise ChildProcessError("the workers' parent process keeps dying; see its output above")


def _await_pid(worker: Worker, execution: Execution) -> int | None:
    """Waits for the fork. For the first job that includes importing PyTorch, outside its time limit."""
    with selectors.PollSelector() as selector:
        selector.register(worker.control, selectors.EVENT_READ)
        while not selector.select(0.1):
            if execution.interrupt.is_set():
                raise Interrupted
    return worker.receive_number()

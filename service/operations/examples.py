"""Runs the bundled examples on an empty store for `--examples`, and prints their results."""

from torchkiln._errors import TorchKilnError
from torchkiln._examples.catalogue import EXAMPLES
from torchkiln._schemas.options import RunOptions
from torchkiln.service.core.schemas import FinishedRun, PageQuery
from torchkiln.service.operations.runs import Runs


def run_examples(runs: Runs, address: str) -> None:
    if not runs.page(PageQuery(limit=1)).runs:
        print(f"Running {len(EXAMPLES)} bundled examples:", flush=True)
        for name in EXAMPLES:
            print(f"  {name:<12} {_outcome(runs, name)}", flush=True)
    print(f"Dashboard: {address}/    API docs: {address}/docs    Ctrl-C stops the server.", flush=True)


def _outcome(runs: Runs, name: str) -> str:
    try:
        handle = runs.submit_example(name, RunOptions())
        if error := handle.outcome.result():
            raise error
        run = runs.get(handle.job.id)
    except TorchKilnError as error:
        return f"failed: {error.message}"
    if not isinstance(run, FinishedRun):
        return run.status
    timing = run.timing
    assert timing.compiled_ms and timing.eager_ms
    return (
        f"parity {run.parity.verdict} (max error {run.parity.max_abs_error:.1e})   "
        f"compiled {timing.compiled_ms.median:.3f} ms   eager {timing.eager_ms.median:.3f} ms   "
        f"speed-up {timing.speedup:.2f}x"
    )

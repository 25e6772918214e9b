"""Random graphs and random writes through views against eager, and random layers against `reference`.

    python -m benchmarks.fuzz [--graphs 2000] [--rounds 3] [--writes 200] [--first-seed 0]

The targets take turns, by seed, and the loop IR is verified after each rewrite. Exits 1 on any difference,
invalid IR, refusal or crash.
"""

import argparse
import gc
import multiprocessing
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from tests.backend.layer_families import FAMILIES, check_family
from tests.backend.random_graphs import check_graphs
from tests.frontend import random_writes
from torchkiln._system.memory import gc_paused
from torchkiln.backend.target import TARGETS

_GRAPHS_IN_A_BUILD = 8
_GRAPHS_IN_A_LINE = 200


def _start() -> None:
    torch.set_num_threads(1)
    gc.freeze()


def _attempt(check: Callable[..., object], *arguments: Any) -> str | None:
    try:
        with gc_paused():
            check(*arguments)
    except Exception as error:
        return f"{type(error).__name__}: {str(error)[:2000]}"
    return None


class _Worker:
    """A process of its own, so that a crash is a failure with a seed like any other."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def fault(self, check: Callable[..., object], *arguments: Any) -> str | None:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start)
        try:
            return self._pool.submit(_attempt, check, *arguments).result()
        except BrokenProcessPool:
            self._pool = None
            return "The process died."


def _target(turn: int) -> str:
    return TARGETS[turn % len(TARGETS)]


def _graph_faults(worker: _Worker, seeds: range, target: str) -> dict[range, str]:
    """A build that fails is halved until the fault is down to one seed, or needs both halves."""
    fault = worker.fault(check_graphs, seeds, target)
    if fault is None:
        return {}
    halves = (seeds[: len(seeds) // 2], seeds[len(seeds) // 2 :]) if len(seeds) > 1 else ()
    found = {part: text for half in halves for part, text in _graph_faults(worker, half, target).items()}
    return found or {seeds: fault}


def _try_graphs(worker: _Worker, seeds: range) -> int:
    failed, start = 0, time.perf_counter()
    for turn in range(seeds.start // _GRAPHS_IN_A_BUILD, -(-seeds.stop // _GRAPHS_IN_A_BUILD)):
        first = turn * _GRAPHS_IN_A_BUILD
        build = range(max(first, seeds.start), min(first + _GRAPHS_IN_A_BUILD, seeds.stop))
        for part, fault in _graph_faults(worker, build, _target(turn)).items() if build else ():
            failed += len(part)
            print(f"--first-seed {part.start} --graphs {len(part)} ({_target(turn)}): {fault}\n", flush=True)
        if build.stop % _GRAPHS_IN_A_LINE == 0 or build.stop == seeds.stop:
            done = build.stop - seeds.start
            print(f"{done} graphs, {failed} failed, {time.perf_counter() - start:.0f} s", flush=True)
    return failed


def _try_layers(worker: _Worker, seeds: range) -> int:
    failed, start = 0, time.perf_counter()
    for rounds, seed in enumerate(seeds, 1):
        for family in FAMILIES:
            if fault := worker.fault(check_family, family, seed, [_target(seed)]):
                failed += 1
                print(f"{family.__name__}, seed {seed}: {fault}\n", flush=True)
        print(f"{rounds} rounds of layers, {failed} failed, {time.perf_counter() - start:.0f} s", flush=True)
    return failed


def _check_writes(seed: int) -> None:
    if refusals := random_writes.check(seed):
        raise AssertionError(refusals[0])


def _try_writes(worker: _Worker, seeds: range) -> int:
    failed, start = 0, time.perf_counter()
    for seed in seeds:
        if fault := worker.fault(_check_writes, seed):
            failed += 1
            print(f"--graphs 0 --rounds 0 --first-seed {seed} --writes 1: {fault}\n", flush=True)
    print(
        f"{len(seeds)} programs that write, {failed} failed, {time.perf_counter() - start:.0f} s", flush=True
    )
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--graphs", type=int, default=2000)
    parser.add_argument("--rounds", type=int, default=3, help="of every family of layers")
    parser.add_argument("--writes", type=int, default=200, help="programs that write through views")
    parser.add_argument("--first-seed", type=int, default=0)
    given, worker = parser.parse_args(), _Worker()
    first = given.first_seed
    failed = _try_graphs(worker, range(first, first + given.graphs))
    # The tests try the layers of seed 0.
    failed += _try_layers(worker, range(first + 1, first + 1 + given.rounds))
    failed += _try_writes(worker, range(first, first + given.writes))
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())

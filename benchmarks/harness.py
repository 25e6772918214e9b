"""What the benchmarks share: their command line, and median times."""

import argparse
import functools
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import torch

from torchkiln._measure.timing import time_in_turns
from torchkiln._system.memory import keep_heap


def parse_names(description, names, default=None):
    """Parse the command line: set the thread count, and return the names asked for, the default or all."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no such name: {', '.join(sorted(unknown))}")
    torch.set_num_threads(arguments.threads)
    keep_heap()
    return arguments.names or default or list(names)


def median_seconds(sides, args, budget_s, mode=torch.inference_mode):
    """Each side's median time for `side(*args)`, timed in turns."""
    with mode():
        samples = time_in_turns([functools.partial(side, *args) for side in sides], budget_s)
    return [statistics.median(times) for times in samples.seconds]


def in_new_process(function, *args):
    """Call it in a new interpreter, on as many threads as this one has."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _start_worker, (torch.get_num_threads(),)) as pool:
        return pool.submit(function, *args).result()


def _start_worker(threads):
    torch.set_num_threads(threads)
    keep_heap()

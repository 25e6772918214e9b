"""What the benchmarks share: their command line, and median times."""

import argparse
import functools
import statistics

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


def median_seconds(sides, args, budget_s):
    """Each side's median time for `side(*args)`, timed in turns."""
    with torch.inference_mode():
        samples = time_in_turns([functools.partial(side, *args) for side in sides], budget_s)
    return [statistics.median(times) for times in samples.seconds]

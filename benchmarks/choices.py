"""The command line of a benchmark that times some named models."""

import argparse

import torch

from torchkiln._system.memory import keep_heap


def chosen(description, names):
    """The names that were asked for, or all. The threads that were asked for are put in force."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(names):
        parser.error(f"no such name: {', '.join(sorted(unknown))}")
    torch.set_num_threads(arguments.threads)
    keep_heap()
    return arguments.names or list(names)

"""Compare compiled code with eager on PyTorch's own OpInfo samples.

    python benchmarks/operator_sweep.py [--dtype float32] [--samples 6] [--pipeline reference] [PATTERN...]

Each entry runs in a process of its own, so that a crash is one line of the report. The exit status is 1 if
any entry is wrong or crashes; a refusal is not a failure.
"""

import argparse
import collections
import fnmatch
import logging
import multiprocessing
import random
import sys
import warnings
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import torchkiln

UNINITIALISED = "*empty*"
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SECONDS_PER_ENTRY = 120


class Samples(torch.nn.Module):
    """Calls one operator on several samples, whose tensors are the module's inputs."""

    def __init__(self, entry: Any, samples: list[Any]) -> None:
        super().__init__()
        self.operator = entry.op
        self.leaves, self.structure = pytree.tree_flatten([(s.input, s.args, s.kwargs) for s in samples])

    def inputs(self) -> tuple[torch.Tensor, ...]:
        return tuple(leaf.clone() for leaf in self.leaves if isinstance(leaf, torch.Tensor))

    def forward(self, *tensors: torch.Tensor) -> list[Any]:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        calls = pytree.tree_unflatten(leaves, self.structure)
        return [pytree.tree_leaves(self.operator(first, *args, **kwargs)) for first, args, kwargs in calls]


def judge(entry: Any, options: argparse.Namespace) -> tuple[str, str]:
    torch.manual_seed(0)
    samples = list(entry.sample_inputs("cpu", options.dtype))
    samples = random.Random(options.seed).sample(samples, min(len(samples), options.samples))
    model = Samples(entry, samples)
    try:
        expected = model(*model.inputs())
    except Exception as error:
        return "skipped", str(error)
    try:
        compiled = torchkiln.compile(model, model.inputs(), pipeline=options.pipeline, threads=1)
        generator = torch.get_rng_state()
        actual = compiled(*model.inputs())
        if not torch.equal(generator, torch.get_rng_state()):
            return "skipped", "random"
    except torchkiln.TorchKilnError as error:
        if error.stage == "capture":
            return "skipped", error.message
        return "refused" if error.code == "unsupported_operation" else "failed", error.message
    for sample, found, wanted in zip(samples, actual, expected, strict=True):
        for one, other in zip(found, wanted, strict=True):
            tolerance = TOLERANCES.get(getattr(other, "dtype", torch.float64), 0)
            try:
                torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance, equal_nan=True)
            except AssertionError as error:
                return "wrong", f"{error} {sample.summary()}"
    return "passed", ""


def judge_apart(entry: Any, options: argparse.Namespace) -> tuple[str, str]:
    def child(reply: Connection) -> None:
        reply.send(judge(entry, options))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child, args=(sender,))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(SECONDS_PER_ENTRY) else ("crashed", "timed out")
    except EOFError:
        return "crashed", ""
    finally:
        process.kill()
        process.join()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="entry names, such as 'nn.functional.*'")
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.float32)
    parser.add_argument("--samples", type=int, default=6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--pipeline", default="reference")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    torch.set_num_threads(1)
    # One compilation here spares each child the imports.
    torchkiln.compile(torch.nn.LayerNorm(2), (torch.ones(2),), pipeline=options.pipeline, threads=1)
    counts: collections.Counter[str] = collections.Counter()
    for entry in op_db:
        wanted = any(fnmatch.fnmatch(entry.full_name, pattern) for pattern in options.patterns)
        if (
            wanted
            and options.dtype in entry.supported_dtypes("cpu")
            and not fnmatch.fnmatch(entry.name, UNINITIALISED)
        ):
            outcome, detail = judge_apart(entry, options)
            counts[outcome] += 1
            print(f"{outcome:8} {entry.full_name}  {' '.join(detail.split())[:600]}", flush=True)
    print(dict(counts))
    return int(any(counts[outcome] for outcome in ("wrong", "failed", "crashed")))


if __name__ == "__main__":
    sys.exit(main())

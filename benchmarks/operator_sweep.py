"""Compare compiled code with eager on PyTorch's own OpInfo and ModuleInfo samples.

The exit status is 1 if an entry is wrong, fails or crashes, or if under 80% of a type's entries pass.
Verdicts are kept in build/ops. Once they cover float32 and int64, docs/operator-table.md is written.
"""

import argparse
import fnmatch
import gc
import logging
import random
import sys
import warnings
from pathlib import Path

import torch

from benchmarks.opinfo.entries import Sample, entries_of
from benchmarks.opinfo.judging import CPU_SECONDS_PER_ENTRY, Plan, compiled, judge_apart
from benchmarks.opinfo.results import Journal, Tally, Verdicts, page, summary
from benchmarks.opinfo.samples import Calls
from torchkiln.backend.options import PIPELINES
from torchkiln.frontend.lowering.steps.dtypes import DTYPES

ROOT = Path(__file__).parent.parent
TYPES = {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES}
TABLE_TYPES = ["float32", "int64"]
LEAST_SHARE = 0.8


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="entry names, such as 'nn.functional.*' (default: all)")
    parser.add_argument("--dtype", action="append", choices=TYPES, help="default: float32 and int64")
    parser.add_argument("--samples", type=int, default=Plan.samples, help="the most for one entry")
    parser.add_argument("--seed", type=int, default=Plan.seed)
    parser.add_argument("--pipeline", choices=PIPELINES, default=Plan.pipeline)
    parser.add_argument("--slice", type=int, metavar="N", help="only N entries, chosen by the seed")
    parser.add_argument("--cpu-seconds", type=int, default=CPU_SECONDS_PER_ENTRY, help="for one entry")
    suites, sizes = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    for group, name, choice, meaning in [
        (suites, "suite", "in-place", "the operators' in-place variants"),
        (suites, "suite", "modules", "the layers of PyTorch's ModuleInfo database"),
        (sizes, "sizes", "dynamic", "make every size dynamic, and call with other sizes too"),
        (sizes, "sizes", "edges", "as --dynamic, with sizes 0, 1 and 2 and with guard pages"),
    ]:
        group.add_argument(f"--{choice}", dest=name, action="store_const", const=choice, help=meaning)
    parser.set_defaults(suite=Plan.suite, sizes=Plan.sizes)
    parser.add_argument("--resume", action="store_true", help="skip entries that passed or were left out")
    return parser.parse_args()


def warm_up(plan: Plan) -> None:
    """What is imported and set up here, no fork has to."""
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2), torch.nn.ELU())
    model = Calls([Sample(layers, (torch.ones(2, 2),), {})])
    compiled(model, model.inputs(), plan)
    torch.testing.assert_close(torch.ones(1), torch.ones(1))
    gc.freeze()


def write_table(kept: Verdicts) -> None:
    names = {dtype: entries_of(Plan.suite, TYPES[dtype]).keys() for dtype in TABLE_TYPES}
    if all(names[dtype] <= kept[dtype].keys() for dtype in TABLE_TYPES):
        verdicts = {dtype: {name: kept[dtype][name] for name in names[dtype]} for dtype in TABLE_TYPES}
        (ROOT / "docs" / "operator-table.md").write_text(page(verdicts))


def main() -> int:
    options = arguments()
    plan = Plan(options.samples, options.seed, options.pipeline, options.suite, options.sizes)
    journal = Journal(ROOT / "build" / "ops", plan)
    earlier = journal.read()
    warm_up(plan)
    verdicts: Verdicts = {dtype: {} for dtype in options.dtype or TABLE_TYPES}
    for dtype, found in verdicts.items():
        entries = entries_of(plan.suite, TYPES[dtype])
        names = [name for name in entries if any(fnmatch.fnmatch(name, p) for p in options.patterns or ["*"])]
        if options.slice:
            names = random.Random(plan.seed).sample(names, len(names))[: options.slice]
        for name in names:
            verdict = earlier[dtype].get(name) if options.resume else None
            if verdict is None or verdict.outcome not in ("passed", "left out"):
                verdict = judge_apart(entries[name], plan, options.cpu_seconds)
                journal.add(dtype, name, verdict)
                print(f"{verdict.outcome:8} {dtype:8} {name}  {verdict.detail[:500]}", flush=True)
            found[name] = verdict
    if not any(verdicts.values()):
        sys.exit(f"No entry matches {' '.join(options.patterns)}.")
    print(f"\n{summary(verdicts)}")
    if plan.sizes != "fixed":
        every = [verdict for found in verdicts.values() for verdict in found.values()]
        matched, refused = sum(v.other_sizes for v in every), sum(v.refused_sizes for v in every)
        print(
            f"\nOf the calls at other sizes that eager takes, {matched} matched and {refused} were refused."
        )
    if plan == Plan():
        write_table(journal.read())
    tallies = [Tally.of(found) for found in verdicts.values()]
    too_few = not (options.patterns or options.slice) and any(tally.share < LEAST_SHARE for tally in tallies)
    return int(too_few or any(tally.faults for tally in tallies))


if __name__ == "__main__":
    sys.exit(main())

"""The tuned pipeline on random graphs, against eager, and on random layers, against the reference pipeline.

    python -m benchmarks.fuzz [--graphs 300] [--rounds 9] [--first-seed 100]

Exits 1 on any difference or error.
"""

import argparse
import functools
import sys

from tests.backend.layer_families import FAMILIES, check_family
from tests.backend.random_graphs import check_graph
from torchkiln.backend.target import TARGETS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--graphs", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=9, help="of every family, with the targets in turn")
    parser.add_argument("--first-seed", type=int, default=100)
    given = parser.parse_args()
    seeds = functools.partial(range, given.first_seed)
    cases = {f"graph {n}": functools.partial(check_graph, n) for n in seeds(given.first_seed + given.graphs)}
    for seed in seeds(given.first_seed + given.rounds):
        for family in FAMILIES:
            target = TARGETS[seed % len(TARGETS)]
            cases[f"{family.__name__} {seed}"] = functools.partial(check_family, family, seed, [target])
    failed = 0
    for name, check in cases.items():
        try:
            check()
        except Exception as error:
            failed += 1
            print(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{len(cases) - failed} passed, {failed} failed")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())

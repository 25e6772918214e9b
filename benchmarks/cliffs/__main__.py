"""Operations and architectures, built for static and for dynamic sizes, timed beside eager, slowest first.

    python -m benchmarks.cliffs [NAME...] [--threads N]

A name is a case or a family of them. `operations` is the default, and `architectures` takes much longer.
The exit status is 1 if a result differs from eager's, or if anything is slower than eager.
"""

import functools
import logging
import sys
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.progress import track
from torch.utils import _pytree as pytree

import torchkiln
from benchmarks.architectures import REALISTIC
from benchmarks.cliffs.operations import FAMILIES, OPERATIONS, dynamic_axes
from benchmarks.harness import median_seconds, parse_names
from tests.frontend.lowering.architectures import seeded
from tests.models import Fn

GROUPS = {"operations": OPERATIONS, "architectures": REALISTIC, **FAMILIES}
# Of the largest magnitude. It only shows that the same work was timed: parity is tested elsewhere.
TOLERANCE = {torch.float16: 1e-2, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Row:
    name: str
    eager_ms: float
    speedups: list[float]
    agrees: bool

    def __str__(self):
        cells = f"{self.eager_ms:.3g}", *(f"{speedup:.2f}" for speedup in self.speedups)
        return f"| `{self.name}`{'' if self.agrees else ' (DIFFERS from eager)'} | {' | '.join(cells)} |"


def operation(name):
    torch.manual_seed(0)
    function, *args = OPERATIONS[name]()
    shapes = tuple(map(dynamic_axes, args))
    if isinstance(function, torch.nn.Module):
        return function.eval().requires_grad_(False), tuple(args), {}, shapes
    return Fn(function), tuple(args), {}, (shapes,)


def architecture(name):
    model, kwargs = seeded(REALISTIC[name][1])
    shapes = {
        key: {0: torch.export.Dim.AUTO} if key == "pixel_values" else pytree.tree_map(dynamic_axes, value)
        for key, value in kwargs.items()
    }
    return model, (), kwargs, shapes


def agree(found, expected):
    """Only the first result counts, since a sort's indices are arbitrary where values tie."""
    found, expected = (pytree.tree_leaves(results)[0] for results in (found, expected))
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(found, expected)
    allowed = TOLERANCE.get(expected.dtype, 1e-3) * expected.abs().max()
    return found.shape == expected.shape and bool(((found - expected).abs() <= allowed).all())


def measure(name):
    model, args, kwargs, shapes = (operation if name in OPERATIONS else architecture)(name)
    builds = [torchkiln.compile(model, args, example_kwargs=kwargs, dynamic_shapes=s) for s in (None, shapes)]
    sides = [functools.partial(side, **kwargs) for side in (model, *builds)]
    expected, *found = (side(*args) for side in sides)
    eager, *ours = median_seconds(sides, args, 0.3 if name in OPERATIONS else 2)
    return Row(name, eager * 1e3, [eager / each for each in ours], all(agree(x, expected) for x in found))


def main():
    asked = parse_names(__doc__, [*GROUPS, *OPERATIONS, *REALISTIC], default=["operations"])
    names = dict.fromkeys(name for each in asked for name in GROUPS.get(each, [each]))
    logging.disable(logging.WARNING)  # about each axis that a model fixes
    progress = track(names, "Timing", auto_refresh=False, transient=True, console=Console(stderr=True))
    rows = sorted(map(measure, progress), key=lambda row: min(row.speedups))
    print("| Work | Eager (ms) | Speed-up, static | Speed-up, dynamic |\n|---|--:|--:|--:|", *rows, sep="\n")
    return int(any(min(row.speedups) < 1 or not row.agrees for row in rows))


if __name__ == "__main__":
    sys.exit(main())

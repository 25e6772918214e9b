"""Seeded graphs of views, broadcasts, reductions and contractions in all ten types, compared with eager."""

import contextlib
import itertools
import math
import random

import torch
from torch.export import Dim

from tests.backend.builds import Function, Lowered
from tests.backend.graph_steps import DTYPES, SIZES, STEPS
from tests.backend.graph_values import Unsuitable, Value, allowed_error, evaluate

LENGTH = 8
LARGEST = 20_000
MOST_AXES = 5
# An example's size and another, for a dynamic axis. Export fixes a size of 0 or 1.
DYNAMIC_SIZES = ((11, 19), (13, 10), (23, 14))


class Graph:
    """Called twice, on different inputs. One graph in eight has dynamic sizes, which differ too."""

    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)
        torch.manual_seed(seed)
        self.weights, self.inputs, self.steps = [], [], []
        self.values = [self._first_input()]
        while len(self.steps) < LENGTH:
            with contextlib.suppress(Unsuitable):
                self._add_step()
        used = {operand for _, step, _ in self.steps for operand in step.operands}
        self.weights, self.inputs = (
            [x for x in leaves if x in used] for leaves in (self.weights, self.inputs)
        )
        self.results = [value for value in self.values[1:] if value not in used or self.rng.random() < 0.1]

    def __call__(self, weights, inputs):
        tensors = dict(zip(self.weights + self.inputs, [*weights, *inputs], strict=True))
        for _, step, value in self.steps:
            tensors[value] = step.function(*(tensors[operand] for operand in step.operands))
        return [tensors[value] for value in self.results]

    def __str__(self):
        names = {value: f"v{n}" for n, value in enumerate(self.weights + self.inputs + self.values[1:])}

        def typed(value):
            return f"{names[value]}: {value.dtype}{value.shape}".replace("torch.", "").replace("None", "?")

        lines = [
            f"{'weight' if x in self.weights else 'input'} {typed(x)}" for x in self.weights + self.inputs
        ]
        for name, step, value in self.steps:
            lines.append(f"{typed(value)} = {name}({', '.join(map(names.get, step.operands))})")
        return "\n".join([*lines, f"return {', '.join(map(names.get, self.results))}"])

    def given(self, make):
        """A new weight or input."""
        is_weight = self.rng.random() < 0.6
        value = Value((make(),) * 2 if is_weight else (make(), make()))
        (self.weights if is_weight else self.inputs).append(value)
        return value

    def leaf(self, shape, dtype, terms=1):
        if math.prod(shape) > LARGEST:
            raise Unsuitable
        is_coarse = self.rng.random() < 0.6
        return self.given(lambda: _random_tensor(shape, dtype, is_coarse, terms))

    def dtype_beside(self, x):
        return self.rng.choice(DTYPES) if self.rng.random() < 0.3 else x.dtype

    def shape_beside(self, x):
        """One that broadcasts with `x`, and may make it larger."""
        sizes = [self.rng.choice(SIZES[:5]) if size == 1 else size or 1 for size in x.shape]
        return [self.rng.choice([size, size, 1]) for size in sizes][self.rng.randrange(x.rank + 1) // 2 :]

    def broadcastable(self, x):
        earlier = [value for value in self.values if value is not x and _broadcasts(value, x)]
        if earlier and self.rng.random() < 0.6:
            return self.rng.choice(earlier)
        return self.leaf(self.shape_beside(x), self.dtype_beside(x))

    def _first_input(self):
        rng, sizes = self.rng, [(LARGEST, 0)]
        while math.prod(map(max, sizes)) >= LARGEST // 2:
            sizes = [(rng.choice(SIZES),) * 2 for _ in range(rng.choice([1, 2, 2, 3, 3, 3, 4, 4]))]
            for pair in rng.sample(DYNAMIC_SIZES, rng.choice([1, 2])) if self.seed % 8 == 3 else ():
                sizes[rng.randrange(len(sizes))] = pair
        dtype, is_coarse = rng.choice([*DTYPES, *[torch.float32] * 5]), rng.random() < 0.6
        shapes = zip(*sizes, strict=True)
        self.inputs.append(Value(tuple(_random_tensor(shape, dtype, is_coarse) for shape in shapes)))
        return self.inputs[0]

    def _add_step(self):
        (draw,) = self.rng.choices(list(STEPS), STEPS.values())
        step = draw(self, self.values[max(0, len(self.values) - self.rng.choice([1, 1, 1, 1, 2, 3, LENGTH]))])
        value = evaluate(step)
        counts = [case.numel() for case in value.cases]
        is_dull = min(counts) < 2 and self.rng.random() < 0.8
        if max(counts) > LARGEST or value.rank > MOST_AXES or is_dull or _needs_a_guard(value):
            raise Unsuitable
        self.steps.append((draw.__name__, step, value))
        self.values.append(value)


def _random_tensor(shape, dtype, is_coarse, terms=1):
    """Coarse floats have few bits, so that sums of their products are exact."""
    if not dtype.is_floating_point:
        limit = 2 if dtype == torch.bool else 6 if is_coarse else 120
        return torch.randint(-limit * dtype.is_signed, limit, shape).to(dtype)
    values = torch.randn(shape, dtype=torch.float64)
    return (((values * 4).round() / 4 if is_coarse else values) / 2 ** (terms.bit_length() // 2)).to(dtype)


def _broadcasts(first, second):
    """Whatever the dynamic sizes are."""

    def sizes(value):
        return list(zip(*(case.shape for case in value.cases), strict=True))[::-1]

    return all(a == b or (1, 1) in (a, b) for a, b in zip(sizes(first), sizes(second), strict=False))


def _needs_a_guard(value):
    """Export takes it that a dynamic size is at least 2."""
    return any(size is None and least < 2 for size, least in zip(value.shape, value.least, strict=True))


def check_graphs(seeds, target=None):
    """They share one export and one build, which are a fixed cost."""
    graphs = list(map(Graph, seeds))
    weights = [value.cases[0] for graph in graphs for value in graph.weights]
    inputs = [value for graph in graphs for value in graph.inputs]

    def forward(*tensors):
        own_weights, own_inputs = iter(tensors), iter(tensors[len(weights) :])
        return [
            graph(
                itertools.islice(own_weights, len(graph.weights)),
                itertools.islice(own_inputs, len(graph.inputs)),
            )
            for graph in graphs
        ]

    dynamic = tuple({axis: Dim.DYNAMIC for axis, size in enumerate(x.shape) if size is None} for x in inputs)
    lowered = Lowered(Function(forward, *weights), [value.cases[0] for value in inputs], (dynamic,))
    executable = lowered.build(target=target)
    for case, threads in enumerate((1, 2)):
        results = lowered.model(executable, threads)(*(x.cases[case] for x in inputs))
        for graph, tensors in zip(graphs, results, strict=True):
            for number, (got, value) in enumerate(zip(tensors, graph.results, strict=True)):
                where = f"seed {graph.seed}, result {number} of\n{graph}"
                _compare(got, value.cases[case], value.is_exact, where)


def _compare(got, expected, is_exact, where):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), where
    agrees = (
        got == expected if is_exact else (got.double() - expected.double()).abs() <= allowed_error(expected)
    )
    assert agrees.all(), f"{got[~agrees][:3].tolist()} for {expected[~agrees][:3].tolist()}: {where}"

"""Simplifying an index must never change its value."""

import math
import random

import pytest

from torchkiln.backend.loop_ir.index import Index, Symbol, Var, flatten, maximum, minimum, unflatten

OPERATIONS = (
    (lambda a, b: a + b, lambda a, b: a + b),
    (lambda a, b: a - b, lambda a, b: a - b),
    (minimum, min),
    (maximum, max),
)


def value_of(index, values):
    return index.replace(lambda atom: Index.of(values[atom]) if atom in values else None).static


def random_index(rng, leaves, sizes, depth):
    """An index, and a function that works its value out with no simplifying."""
    if depth == 0:
        leaf = rng.choice(leaves)
        return leaf.index, lambda values: values[leaf]
    index, plain = random_index(rng, leaves, sizes, depth - 1)
    size = rng.choice(sizes)
    kind = rng.randrange(6)
    if kind == 0:
        return index // size, lambda values: plain(values) // value_of(size, values)
    if kind == 1:
        return index % size, lambda values: plain(values) % value_of(size, values)
    if kind == 2:
        shift = rng.randrange(-9, 10)
        return index + shift, lambda values: plain(values) + shift
    other, other_plain = random_index(rng, leaves, sizes, rng.randrange(depth))
    if kind in (3, 4):
        return (
            index * size + other,
            lambda values: plain(values) * value_of(size, values) + other_plain(values),
        )
    symbolic, numeric = rng.choice(OPERATIONS)
    return symbolic(index, other), lambda values: numeric(plain(values), other_plain(values))


@pytest.mark.parametrize("seed", range(4))
def test_values_and_bounds_survive_simplifying(seed):
    rng = random.Random(seed)
    length = Symbol("length")
    sizes = [*map(Index.of, (2, 3, 4, 6, 8, 12)), length.index, length.index * 4, length.index + 1]
    for _ in range(300):
        loops = [Var(rng.choice(sizes)) for _ in range(3)]
        index, plain = random_index(rng, loops, sizes, 4)
        for _ in range(5):
            values = {length: rng.randrange(1, 7)}
            values |= {var: rng.randrange(value_of(var.extent, values)) for var in loops}
            expected = plain(values)
            assert value_of(index, values) == expected
            low, high = index.bound(upper=False), index.bound(upper=True)
            assert (value_of(low, values) if low else -math.inf) <= expected
            assert (value_of(high, values) if high else math.inf) >= expected
            assert expected >= 0 or not index.is_nonnegative()


def test_a_reshape_and_its_inverse_cancel():
    shape = [Symbol("batch").index, Index.of(12), Symbol("length").index, Index.of(32)]
    indices = [Var(size).index for size in shape]
    assert unflatten(flatten(indices, shape), shape) == indices
    position = Var(shape[0] * shape[2] * 384).index
    assert flatten(unflatten(position, shape), shape) == position

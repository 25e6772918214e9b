"""Checks one build against eager on many inputs."""

import copy

import torch

X = torch.tensor([[1.5, -0.3, -2.2], [0.6, -1.1, -1.4], [0.4, 0.8, -0.7], [-0.4, -0.6, 0.2]])
SIGNS = [X, -X, X.abs(), -4 * X.abs()]
LENGTHS = [*SIGNS, torch.cat([X, -X[:3]]), X[:1]]
ROWS = ([0],)


def assert_follows(compiled, model, calls):
    """The results, and the arguments afterwards, are eager's. A call is a tensor or a tuple of arguments."""
    for call in calls:
        args = call if isinstance(call, tuple) else (call,)
        ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
        with torch.no_grad():
            expected = model(*theirs)
        torch.testing.assert_close((compiled(*ours), ours), (expected, theirs), equal_nan=True)

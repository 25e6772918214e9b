"""Runs a captured program with PyTorch, so that these tests need no compiler."""

import copy

import torch

from torchkiln.frontend.capture.capture import capture
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.program.evaluation import evaluate


class Interpreted:
    def __init__(self, source, args=(), kwargs=None, dynamic_shapes=None, **options):
        self.model = adopt(source)
        self.program = capture(self.model, args, kwargs, dynamic_shapes, **options)
        self.state = [weight.read().clone() for weight in self.program.state]

    def __call__(self, *args, **kwargs):
        tensors = [*self.program.signature.flatten(args, kwargs), *self.state]
        return self.program.signature.rebuild(evaluate(self.program, tensors), tensors)

    @property
    def operations(self):
        return [node for node in self.program.graph.nodes if node.op == "call_function"]

    def check(self, *args, **kwargs):
        """The result, and the arguments afterwards, are eager's."""
        ours, theirs = copy.deepcopy((args, kwargs)), copy.deepcopy((args, kwargs))
        with torch.no_grad():
            expected = self.model.eager(*theirs[0], **theirs[1])
        torch.testing.assert_close(self(*ours[0], **ours[1]), expected, equal_nan=True)
        torch.testing.assert_close(ours, theirs, equal_nan=True)


def saved_script(module, folder):
    torch.jit.save(module, folder / "model.pt")
    return folder / "model.pt"

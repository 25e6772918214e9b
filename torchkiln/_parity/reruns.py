"""Run the captured graph in float64 and with noise, to tell rounding from a fault."""

import functools

import torch

from torchkiln._errors import TorchKilnError
from torchkiln._parity.judge import judge_output
from torchkiln._parity.near_ties import perturbed_results
from torchkiln.frontend.program.evaluation import evaluate, follows_data, leaves, random_operations
from torchkiln.frontend.program.program import Program


class Reruns:
    """Further runs of the graph, each made on first use. An index counts outputs, then inputs and state.

    The graph is our own conversion of the model. A faulty conversion would agree with the compiled code
    and make eager look wrong, so the graph is trusted only where it agrees with eager.
    """

    def __init__(self, program: Program, tensors: list[torch.Tensor], eager: list[torch.Tensor]) -> None:
        self._program, self._tensors, self._eager = program, tensors, eager

    def exact(self, index: int) -> torch.Tensor | None:
        """The result in float64, if that can be computed and trusted."""
        # With random numbers every run is far from every other, so any result would seem as near as eager's.
        if random_operations(self._program) or self._float64 is None:
            return None
        exact = self._float64[index]
        if exact.shape != self._eager[index].shape:  # a boolean mask selected other elements
            return None
        agreement = judge_output(
            "", self._eager[index], self._unchanged[index], exact=lambda: exact, summarise=False
        )
        return exact if agreement.verdict == "pass" else None

    def near_ties(self, index: int) -> torch.Tensor | None:
        """A mask of the elements that change in float64 or with noise."""
        plain = self._unchanged[index]
        if plain.shape != self._eager[index].shape:
            return None
        changed = torch.zeros_like(plain, dtype=torch.bool)
        for run in (self._float64, *self._perturbed):
            if run and run[index].shape == plain.shape:
                changed |= run[index] != plain
        return changed

    def took_other_branch(self, compiled: list[torch.Tensor]) -> bool:
        """Whether `compiled` is what the model gives once a near-tie flips a branch, loop or mask."""

        def matches(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
            pairs = zip(ours, theirs, strict=True)
            return all(
                judge_output("", one, other, summarise=False).verdict != "fail" for one, other in pairs
            )

        if (
            not follows_data(self._program)
            or random_operations(self._program)
            or not matches(self._unchanged, self._eager)
        ):
            return False
        return any(matches(compiled, run) and not matches(run, self._unchanged) for run in self._perturbed)

    @functools.cached_property
    def _unchanged(self) -> list[torch.Tensor]:
        return self._flat(evaluate(self._program, self._tensors), self._tensors)

    @functools.cached_property
    def _float64(self) -> list[torch.Tensor] | None:
        try:
            results = evaluate(self._program, self._tensors, float64=True)
        except TorchKilnError:
            return None
        return self._flat(results, [t.double() if t.is_floating_point() else t for t in self._tensors])

    @functools.cached_property
    def _perturbed(self) -> list[list[torch.Tensor]]:
        return [
            self._flat(results, self._tensors) for results in perturbed_results(self._program, self._tensors)
        ]

    def _flat(self, results: list[torch.Tensor], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors = [tensor.clone() for tensor in tensors]
        return [*leaves(self._program.signature.rebuild(results, tensors)), *tensors]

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

    def __init__(
        self, program: Program, tensors: list[torch.Tensor], eager: list[torch.Tensor] | None = None
    ) -> None:
        """Without `eager`, the graph's own results are the ones to expect."""
        self._program, self.tensors = program, tensors
        self.expected = self.unchanged if eager is None else eager

    def exact(self, index: int) -> torch.Tensor | None:
        """The result in float64, if that can be computed and trusted."""
        # With random numbers every run is far from every other, so any result would seem as near as eager's.
        if random_operations(self._program) or self._float64 is None:
            return None
        exact = self._float64[index]
        if exact.shape != self.expected[index].shape:  # a boolean mask selected other elements
            return None
        agreement = judge_output(
            "", self.expected[index], self.unchanged[index], exact=lambda: exact, summarise=False
        )
        return exact if agreement.verdict == "pass" else None

    def near_ties(self, index: int) -> torch.Tensor | None:
        """A mask of the elements that change in float64 or with noise."""
        plain = self.unchanged[index]
        if plain.shape != self.expected[index].shape:
            return None
        changed = torch.zeros_like(plain, dtype=torch.bool)
        for run in (self._float64, *self._perturbed):
            if run and run[index].shape == plain.shape:
                changed |= run[index] != plain
        return changed

    def took_other_branch(self, compiled: list[torch.Tensor]) -> bool:
        """Whether `compiled` is what the model gives once a near-tie flips a branch, loop or mask."""
        if (
            not follows_data(self._program)
            or random_operations(self._program)
            or not self.agrees_with_eager()
        ):
            return False
        return any(_matches(compiled, run) and not _matches(run, self.unchanged) for run in self._perturbed)

    def agrees_with_eager(self) -> bool:
        return _matches(self.unchanged, self.expected)

    def graph_results(self, compiled: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        """The tensors of `compiled` that are results of the graph, by their position among those."""
        results, mutated = self._results, self._program.signature.mutated
        positions = {id(result): position for position, result in enumerate(results)}
        pairs = zip(self.unchanged, compiled, strict=True)
        known = {positions[id(theirs)]: ours for theirs, ours in pairs if id(theirs) in positions}
        for position, index in enumerate(mutated, len(results) - len(mutated)):
            known[position] = compiled[index - len(self.tensors)]
        return {position: ours for position, ours in known.items() if ours.dtype == results[position].dtype}

    @functools.cached_property
    def _results(self) -> list[torch.Tensor]:
        return evaluate(self._program, self.tensors)

    @functools.cached_property
    def unchanged(self) -> list[torch.Tensor]:
        return self._flat(self._results, self.tensors)

    @functools.cached_property
    def _float64(self) -> list[torch.Tensor] | None:
        try:
            results = evaluate(self._program, self.tensors, float64=True)
        except TorchKilnError:
            return None
        return self._flat(results, [t.double() if t.is_floating_point() else t for t in self.tensors])

    @functools.cached_property
    def _perturbed(self) -> list[list[torch.Tensor]]:
        return [
            self._flat(results, self.tensors) for results in perturbed_results(self._program, self.tensors)
        ]

    def _flat(self, results: list[torch.Tensor], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors = [tensor.clone() for tensor in tensors]
        return [*leaves(self._program.signature.rebuild(results, tensors)), *tensors]


def _matches(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
    pairs = zip(ours, theirs, strict=True)
    return all(judge_output("", one, other, summarise=False).verdict != "fail" for one, other in pairs)

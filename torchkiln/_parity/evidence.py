"""Further runs of the captured graph, made only when the judge asks, to tell rounding from a fault."""

import functools

import torch

from torchkiln._errors import TorchKilnError
from torchkiln._parity.judge import judge_output
from torchkiln._parity.ties import shaken_results
from torchkiln.frontend.program.evaluation import evaluate, follows_data, leaves, random_operations
from torchkiln.frontend.program.program import Program


class Evidence:
    """An index counts the outputs, then the inputs and state as the call leaves them.

    The graph is our own conversion of the model. If that is faulty, the graph agrees with the compiled
    code and makes eager look like the side that errs, so it testifies only where it agrees with eager.
    """

    def __init__(self, program: Program, tensors: list[torch.Tensor], eager: list[torch.Tensor]) -> None:
        self._program, self._tensors, self._eager = program, tensors, eager

    def exact(self, index: int) -> torch.Tensor | None:
        # With random numbers every run is far from every other, so any result would seem as near as eager's.
        if random_operations(self._program) or self._float64 is None:
            return None
        exact = self._float64[index]
        if exact.shape != self._eager[index].shape:  # a mask selected otherwise
            return None
        faithful = judge_output(
            "", self._eager[index], self._plain[index], exact=lambda: exact, summarise=False
        )
        return exact if faithful.verdict == "pass" else None

    def near_ties(self, index: int) -> torch.Tensor | None:
        plain = self._plain[index]
        if plain.shape != self._eager[index].shape:
            return None
        turned = torch.zeros_like(plain, dtype=torch.bool)
        for run in (self._float64, *self._shaken):
            if run and run[index].shape == plain.shape:
                turned |= run[index] != plain
        return turned

    def is_other_path(self, compiled: list[torch.Tensor]) -> bool:
        """Whether `compiled` is what the model gives once a near-tie turns a branch, loop or mask."""

        def matches(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> bool:
            pairs = zip(ours, theirs, strict=True)
            return all(
                judge_output("", one, other, summarise=False).verdict != "fail" for one, other in pairs
            )

        if (
            not follows_data(self._program)
            or random_operations(self._program)
            or not matches(self._plain, self._eager)
        ):
            return False
        return any(matches(compiled, run) and not matches(run, self._plain) for run in self._shaken)

    @functools.cached_property
    def _plain(self) -> list[torch.Tensor]:
        return self._observed(evaluate(self._program, self._tensors), self._tensors)

    @functools.cached_property
    def _float64(self) -> list[torch.Tensor] | None:
        try:
            results = evaluate(self._program, self._tensors, float64=True)
        except TorchKilnError:
            return None
        return self._observed(results, [t.double() if t.is_floating_point() else t for t in self._tensors])

    @functools.cached_property
    def _shaken(self) -> list[list[torch.Tensor]]:
        return [
            self._observed(results, self._tensors) for results in shaken_results(self._program, self._tensors)
        ]

    def _observed(self, results: list[torch.Tensor], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors = [tensor.clone() for tensor in tensors]
        return [*leaves(self._program.signature.rebuild(results, tensors)), *tensors]

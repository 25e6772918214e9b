"""The builds of one model: the first, and one more for each kind of call that those before do not cover."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from torchkiln._bound import BoundModel
from torchkiln._build import Build
from torchkiln._errors import Code, TorchKilnError
from torchkiln._system.memory import release_compiler
from torchkiln._torch.graphs import EXPORT_LOCK
from torchkiln._torch.memory import memory_of
from torchkiln.backend.runtime.executable import Executable
from torchkiln.backend.runtime.locks import fork_safe_lock
from torchkiln.frontend.calling.sizes import REMEMBERED_SHAPES
from torchkiln.frontend.program.program import Program, autocast_dtype
from torchkiln.frontend.program.structure import Call

# Each holds its own packed weights.
MOST_VERSIONS = 8
_CHECKSUM_BLOCK = 4096

fork_safe_lock(EXPORT_LOCK)  # A child may have to build a version too.


class Versions:
    """All share the first one's snapshot of the weights, and the buffers that the model changes."""

    def __init__(
        self,
        build: Build,
        threads: int,
        others: Sequence[Build] = (),
        bind: Callable[[Build, int], BoundModel] = BoundModel,
    ) -> None:
        self._bind = bind
        self.first = bind(build, threads)
        self._recent = [self.first]
        self._state = {
            w.name: tensor for w, tensor in zip(build.program.state, self.first.state, strict=True)
        }
        self._weights = (
            {w.name: (w, _checksum(w.read())) for w in build.program.weights} if build.source else {}
        )
        self._modes = self._training_modes()
        self._refused: set[Any] = set()
        self._building = fork_safe_lock()
        for other in others:
            self._add(other)

    @property
    def all(self) -> list[BoundModel]:
        return [self.first, *(bound for bound in self._recent if bound is not self.first)]

    def refreshed(self) -> "Versions":
        """The same code, with the model's current weights and buffers."""
        others = [bound.build for bound in self.all[1:]]
        return Versions(self.first.build, self.first.threads, others, self._bind)

    def for_saving(self) -> list[BoundModel]:
        """An artifact cannot compile, so the versions for a size of 1 are built now."""
        judge = self.first.build.program.binder.small_sizes
        for call in itertools.islice(judge.other_calls() if judge else (), MOST_VERSIONS // 2):
            with contextlib.suppress(TorchKilnError):  # The artifact will refuse such a call.
                self.bound_for(call.args, call.kwargs)
        # Nor can it run PyTorch's operations, or tell which setting of autocast it is called under.
        return [
            bound
            for bound in self.all
            if isinstance(bound.build.executable, Executable)
            and bound.build.program.autocast == self.first.build.program.autocast
        ]

    def bound_for(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[BoundModel, Sequence[torch.Tensor]]:
        """The version for this call, which is built if need be, and the call's tensors."""
        bound = self._recent[0]
        if bound.build.program.autocast == autocast_dtype():
            try:
                return bound, bound.flatten(args, kwargs)
            except TorchKilnError:
                pass
        with self._building:
            bound = self._find(Call(args, kwargs))
            kept = [each for each in self._recent if each is not bound][: MOST_VERSIONS - 1]
            self._recent = [bound, *kept]
        return bound, bound.flatten(args, kwargs)

    def _find(self, call: Call) -> BoundModel:
        refusal = None
        for bound in self.all:
            try:
                bound.flatten(call.args, call.kwargs)
            except TorchKilnError as error:
                refusal = refusal or error
            else:
                if bound.build.program.autocast == autocast_dtype():
                    return bound
        refusal = refusal or TorchKilnError(
            "The model was compiled under another setting of torch.autocast.",
            code=Code.BAD_INPUT,
            hint="Compile it under the setting that it is called in.",
        )
        source = self.first.build.source
        kind = source and refusal.code != Code.MODEL_RAISED and source.kind_of(self.first.build.program, call)
        if not source or not kind or kind in self._refused:
            raise refusal
        try:
            build = source.build(call)
        except TorchKilnError as error:
            if error.code == Code.INTERNAL_ERROR:
                raise
            if len(self._refused) < REMEMBERED_SHAPES:
                self._refused.add(kind)
            raise refusal from error
        finally:
            release_compiler()
        self._check_snapshot(refusal)
        logging.getLogger("torchkiln").warning("Another version was compiled. %s", refusal.message)
        return self._add(build)

    def _add(self, build: Build) -> BoundModel:
        program = build.program
        self._check_state(program)
        bound = self._bind(build, self.first.threads)
        bound.state = [
            self._state.setdefault(w.name, t) for w, t in zip(program.state, bound.state, strict=True)
        ]
        bound.state_lock = self.first.state_lock
        self._weights |= {
            w.name: (w, _checksum(w.read())) for w in program.weights if w.name not in self._weights
        }
        self._recent = [*self._recent, bound]
        return bound

    def _check_snapshot(self, refusal: TorchKilnError) -> None:
        changed = [
            name for name, (weight, checksum) in self._weights.items() if _checksum(weight.read()) != checksum
        ]
        if changed or self._modes != self._training_modes():
            what = repr(changed[0]) if changed else "the training mode"
            raise TorchKilnError(
                f"This call needs another version of the code, but {what} has changed since the model was "
                f"compiled. {refusal.message}",
                code=Code.WEIGHTS_CHANGED,
                hint="Call refresh() for new weights, or torchkiln.compile for a new mode.",
            )

    def _check_state(self, program: Program) -> None:
        """A buffer that one version changes cannot be packed into another."""
        packed, changed = ({weight.name for weight in group} for group in (program.weights, program.state))
        if clashes := (packed & self._state.keys()) | (changed & self._weights.keys()):
            raise TorchKilnError(
                f"The model changes '{min(clashes)}' at some sizes and only reads it at others.",
                code=Code.UNSUPPORTED_MODEL,
                hint="Write to it on every path, or take it as an argument.",
            )

    def _training_modes(self) -> list[bool]:
        module = self.first.build.source and self.first.build.source.model.source
        parts = module.modules() if isinstance(module, torch.nn.Module) else ()
        return [getattr(part, "training", False) for part in parts]  # Freezing TorchScript removes it.


def _checksum(weight: torch.Tensor) -> int:
    """Sums are as quick as reading the memory. They guard against a change by accident, not by design."""
    bits = memory_of(weight)
    return hash(np.add.reduceat(bits, np.arange(0, bits.size, _CHECKSUM_BLOCK), dtype=bits.dtype).tobytes())

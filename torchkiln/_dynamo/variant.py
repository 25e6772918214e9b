"""One compilation of a graph, and its packed weights for each instance of the module."""

import functools
import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln._bound import BoundModel
from torchkiln._build import build
from torchkiln._dynamo.operands import Operand
from torchkiln._dynamo.replay import ReplayModule, ReplayPlan, passed_tensor
from torchkiln._dynamo.watching import WriteWatcher
from torchkiln._errors import TorchKilnError
from torchkiln._schemas.options import BackendOptions
from torchkiln._system.cache_dir import default_cache_dir
from torchkiln._system.memory import release_compiler
from torchkiln._torch.memory import address_of
from torchkiln.backend.options import CompileOptions
from torchkiln.backend.runtime.locks import fork_safe_lock
from torchkiln.backend.runtime.resources import default_threads
from torchkiln.frontend.calling.sizes import REMEMBERED_SHAPES, check_sizes, small_sizes
from torchkiln.frontend.loading.load import adopt
from torchkiln.frontend.program.structure import Call

Addresses = tuple[int, ...]


@dataclass(frozen=True)
class _Packed:
    """`lifetimes` drop it when one of the weights is freed, and so before that address can be used again."""

    model: BoundModel
    watch: WriteWatcher
    lifetimes: list[weakref.ref[torch.UntypedStorage]]


class Variant:
    def __init__(
        self, replay: ReplayModule, plan: ReplayPlan, arguments: Sequence[Any], given: BackendOptions
    ) -> None:
        self.plan = plan
        threads = given.threads or default_threads()
        self._replay, self._threads = replay, threads
        self._places = [each.index for each in plan.packed]
        self._packed: dict[Addresses, _Packed] = {}
        self._last: Addresses = ()
        self._accepted: set[tuple[torch.Size, ...]] = set()
        self._packing = fork_safe_lock()
        tensors = self.tensors(arguments)
        axes = {
            each.node.name: [axis for axis in _dynamic_axes(each) if tensor.size(axis) > 1]
            for each, tensor in zip(plan.passed, tensors, strict=True)
        }
        options = CompileOptions(cache_dir=default_cache_dir(), threads=threads, fallback=given.fallback)
        # The replay enters the caller's autocast itself, where the frontend can see it.
        with replay.holding(plan.packed, arguments), torch.autocast("cpu", enabled=False):
            self._build = build(adopt(replay), Call(tuple(tensors)), options, axes)
        for note in self._build.notes:
            logging.getLogger("torchkiln").warning(note)
        release_compiler()

    @property
    def written_weights(self) -> list[Operand]:
        names = {weight.name for weight in self._build.program.state}
        return [each for each in self.plan.packed if each.node.name in names]

    def tensors(self, arguments: Sequence[Any]) -> list[torch.Tensor]:
        return [passed_tensor(each, arguments[each.index]) for each in self.plan.passed]

    def accepts(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Capture may have assumed more about the sizes than Dynamo did."""
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes in self._accepted:
            return True
        contract = self._build.program.binder.contract
        try:
            check_sizes(contract, shapes)
        except TorchKilnError:
            return False
        if small_sizes(contract.inputs, shapes):
            return False
        if len(self._accepted) >= REMEMBERED_SHAPES:
            self._accepted.clear()
        self._accepted.add(shapes)
        return True

    def bound(self, arguments: Sequence[Any]) -> tuple[BoundModel, list[Operand]]:
        """The code with this call's weights, and those among them that made it pack again."""
        weights = [arguments[place] for place in self._places]
        addresses = tuple(map(address_of, weights))
        packed, last, self._last = self._packed.get(addresses), self._last, addresses
        if packed is None:
            changed = [place for place, old in enumerate(last) if old != addresses[place]]
        elif not (changed := packed.watch.changed(weights)):
            return packed.model, []
        del packed
        with self._packing, self._replay.holding(self.plan.packed, arguments):
            self._packed.pop(addresses, None)
            forget = functools.partial(_forget, weakref.ref(self), addresses)
            lifetimes = [weakref.ref(weight.untyped_storage(), forget) for weight in weights]
            watch = WriteWatcher(weights)
            model = BoundModel(self._build, self._threads)
            self._packed[addresses] = _Packed(model, watch, lifetimes)
        return model, [self.plan.packed[place] for place in changed]


def _forget(variant: weakref.ref[Variant], addresses: Addresses, storage: object) -> None:
    if alive := variant():
        alive._packed.pop(addresses, None)


def _dynamic_axes(operand: Operand) -> Sequence[int]:
    return (0,) if operand.kind == "int" else operand.dynamic_axes

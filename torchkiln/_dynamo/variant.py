"""One compilation of a graph, and its packed weights for each instance of the module."""

import functools
import logging
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torchkiln._bound_code import BoundCode
from torchkiln._dynamo.lookup import find_code
from torchkiln._dynamo.operands import Operand
from torchkiln._dynamo.replay import Replay, ReplayModule
from torchkiln._dynamo.watching import WriteWatcher
from torchkiln._schemas.options import BackendOptions
from torchkiln._torch.memory import address_of
from torchkiln.backend.runtime.locks import fork_safe_lock
from torchkiln.backend.runtime.resources import default_threads
from torchkiln.frontend.calling.sizes import REMEMBERED_SHAPES

Addresses = tuple[int, ...]


@dataclass(frozen=True)
class _Packed:
    """`lifetimes` drop it when one of the weights is freed, and so before that address can be used again."""

    model: BoundCode
    watch: WriteWatcher
    lifetimes: list[weakref.ref[torch.UntypedStorage]]


class Variant:
    def __init__(self, replay: Replay, arguments: Sequence[Any], given: BackendOptions) -> None:
        self.plan = plan = replay.plan
        self._replay, self._threads = ReplayModule(replay), given.threads or default_threads()
        self._places = [each.index for each in plan.packed]
        self._packed: dict[Addresses, _Packed] = {}
        self._last: Addresses = ()
        self._accepted: set[tuple[torch.Size, ...]] = set()
        self._packing = fork_safe_lock()
        options = given.model_copy(update={"threads": self._threads})
        with self._replay.holding(plan.packed, arguments):
            self._code = find_code(replay, self._replay, arguments, options)
        for note in self._code.notes:
            logging.getLogger("torchkiln").warning(note)

    @property
    def written_weights(self) -> list[Operand]:
        names = {weight.name for weight in self._code.state}
        return [each for each in self.plan.packed if each.node.name in names]

    def accepts(self, tensors: Sequence[torch.Tensor]) -> bool:
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes in self._accepted:
            return True
        if not self._code.accepts(shapes):
            return False
        if len(self._accepted) >= REMEMBERED_SHAPES:
            self._accepted.clear()
        self._accepted.add(shapes)
        return True

    def bound(self, arguments: Sequence[Any]) -> tuple[BoundCode, list[Operand]]:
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
            model = self._code.bind(self._threads)
            self._packed[addresses] = _Packed(model, watch, lifetimes)
        return model, [self.plan.packed[place] for place in changed]


def _forget(variant: weakref.ref[Variant], addresses: Addresses, storage: object) -> None:
    if alive := variant():
        alive._packed.pop(addresses, None)

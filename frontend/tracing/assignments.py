"""Turns what `forward` assigns to a buffer into a write.

Export keeps `self.total = self.total + x` for the root module's buffers only.
"""

from collections.abc import Callable
from typing import Any

import torch

from torchkiln._errors import Code, TorchKilnError, in_words
from torchkiln._torch import pytree
from torchkiln._torch.modules import buffers_of


class BufferAssignments:
    """A snapshot of the buffers. Take it before `forward`, and call `settle` after, inside the trace."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._before = [
            (f"{path}.{name}".lstrip("."), buffers_of(module), name, buffer)
            for path, module in root.named_modules()
            for name, buffer in buffers_of(module).items()
            if buffer is not None
        ]

    def settle(self, results: Any, current: Callable[[Any], Any]) -> Any:
        """Gives the results. `current` gives the value that a tensor stands for."""
        writes = []
        for path, table, name, old in self._before:
            if table.get(name) is not old:
                new, table[name] = current(table.get(name)), old
                _check_alike(path, old, new)
                writes.append((old, new.clone()))
        if writes:  # Assignment rebinds a name, so whatever was read before must keep its value.
            results = pytree.tree_map_only(torch.Tensor, torch.clone, results)
        for old, new in writes:
            old.copy_(new)
        return results


def _check_alike(name: str, old: torch.Tensor, new: Any) -> None:
    if not torch.is_tensor(new) or (new.dtype, new.shape) != (old.dtype, old.shape):
        raise TorchKilnError(
            f"The model replaces its buffer '{name}', {in_words(old)}, by {in_words(new)}.",
            code=Code.UNSUPPORTED_MODEL,
            hint="State must keep its shape and dtype. Pass state that grows as an argument, and return it.",
        )

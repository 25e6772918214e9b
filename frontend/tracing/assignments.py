"""Follows what `forward` assigns to its modules' attributes, which export drops in silence.

Export keeps `self.total = self.total + x` for the root module's buffers only.
"""

from collections.abc import Iterator
from typing import Any

import torch

from torchkiln._errors import Code, TorchKilnError, in_words
from torchkiln._torch import pytree
from torchkiln._torch.modules import buffers_of

_MISSING = object()


def _tables(root: torch.nn.Module) -> Iterator[tuple[str, dict[str, Any], bool]]:
    for path, module in root.named_modules():
        prefix = f"{path}." if path else ""
        yield prefix, buffers_of(module), True
        yield prefix, vars(module), False


class Assignments:
    """A snapshot of the attributes. Take it before `forward`, and call `settle` after, inside the trace."""

    def __init__(self, root: torch.nn.Module) -> None:
        self._before = [(prefix, table, dict(table), is_buffer) for prefix, table, is_buffer in _tables(root)]
        self.attributes: list[str] = []

    def settle(self, results: Any) -> Any:
        """Turns each assignment to a buffer into a write, and lists the other attributes that changed."""
        writes = []
        for prefix, table, before, is_buffer in self._before:
            for name, new in table.items():
                old = before.get(name, _MISSING)
                if new is old:
                    continue
                if is_buffer and isinstance(old, torch.Tensor):
                    _check_alike(prefix + name, old, new)
                    writes.append((old, new.clone()))
                    table[name] = old
                elif torch.is_tensor(new) or (isinstance(new, int | float) and _differs(new, old)):
                    self.attributes.append(prefix + name)
        if writes:  # Assignment rebinds a name, so whatever was read before must keep its value.
            results = pytree.tree_map_only(torch.Tensor, torch.clone, results)
        for old, new in writes:
            old.copy_(new)
        return results


def _differs(number: float, old: Any) -> bool:
    return not isinstance(old, int | float) or number != old


def _check_alike(name: str, old: torch.Tensor, new: Any) -> None:
    if not torch.is_tensor(new) or (new.dtype, new.shape) != (old.dtype, old.shape):
        raise TorchKilnError(
            f"The model replaces its buffer '{name}', {in_words(old)}, by {in_words(new)}.",
            code=Code.UNSUPPORTED_MODEL,
            hint="State must keep its shape and dtype. Pass state that grows as an argument, and return it.",
        )

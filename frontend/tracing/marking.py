"""Records branches and loops while `torch.export` traces, which by itself follows one path only.

Every path is traced, one after another, into the same graph. Marks between the operations say which region
each belongs to, and `outlining` later moves each region into a body. A region that no branch or loop names
is dropped, so a trial run leaves nothing behind.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import fx

from torchkiln._torch.graphs import proxy_tensor
from torchkiln._torch.shapes import ShapeEnv, detect_fake_mode, mark_as_size

_library = torch.library.Library("torchkiln", "FRAGMENT")
_library.define("mark(str kind, Any[] arguments) -> Any")
MARK = fx.node.has_side_effect(torch.ops.torchkiln.mark.default)

TOP = 0


class Marker:
    """Made and used while export traces."""

    def __init__(self) -> None:
        self._tracer: Any = proxy_tensor.get_proxy_mode().tracer  # type: ignore[union-attr]
        mode = detect_fake_mode()
        assert mode and mode.shape_env
        self._mode = mode
        self.sizes: ShapeEnv = mode.shape_env
        self.region = TOP
        self._regions = itertools.count(TOP + 1)

    def mark(self, kind: str, *arguments: Any, gives: Any = None) -> Any:
        """Adds a node whose result is `gives`: new fake tensors and symbolic numbers."""
        proxies = fx.node.map_aggregate(arguments, self._tracer.unwrap_proxy)
        proxy = self._tracer.create_proxy("call_function", MARK, (kind, list(proxies)), {})
        proxy.node.meta["val"] = None
        if gives is not None:
            proxy_tensor.track_tensor_tree(gives, proxy, constant=None, tracer=self._tracer)
        return gives

    def new_region(self) -> int:
        return next(self._regions)

    @contextmanager
    def inside(self, region: int) -> Iterator[None]:
        """A region may be entered again, to add to its end."""
        parent = self.region
        self._switch(region, parent)
        try:
            yield
        finally:
            self.sizes.pending_fresh_unbacked_symbols.clear()  # those of an operation that raised
            self._switch(parent, None)

    def _switch(self, region: int, parent: int | None) -> None:
        self.region = region
        self._mode.epoch += (
            1  # Or `item` and `nonzero` would give the symbols that they gave in another region.
        )
        self.mark("enter", region, parent)

    def fake(self, sizes: Sequence[Any], dtype: torch.dtype) -> torch.Tensor:
        """For `gives`. A size is an int, an expression, or None for a new symbol."""
        with proxy_tensor.disable_proxy_modes_tracing():
            shape = [self.new_size() if size is None else self._symbolic(size) for size in sizes]
            return torch.empty(shape, dtype=dtype)

    def new_size(self) -> torch.SymInt:
        size = self.sizes.create_unbacked_symint()
        mark_as_size(self.sizes, size.node.expr)
        return size

    def new_number(self, kind: type) -> Any:
        create: dict[type, Any] = {
            bool: self.sizes.create_unbacked_symbool,
            int: self.sizes.create_unbacked_symint,
            float: self.sizes.create_unbacked_symfloat,
        }
        return create[kind]()

    def number(self, expression: Any, *sources: Any) -> Any:
        """A number that operations can take. Export would drop the `sources` of its symbols as unused."""
        number = self._symbolic(expression)
        return number if isinstance(number, int | float) else self.mark("formula", *sources, gives=number)

    def _symbolic(self, expression: Any) -> Any:
        expression = sympy.sympify(expression)
        if expression.is_Boolean or expression.is_Relational:
            return self.sizes.create_symboolnode(expression) if expression.free_symbols else bool(expression)
        if expression.is_integer:
            return self.sizes.create_symintnode(expression, hint=None)
        return self.sizes.create_symfloatnode(expression, hint=None)

"""Rewrites writes through the views that have no inverse, such as `unfold` and `expand`.

PyTorch's functionalisation takes their gradients for inverses, which zeroes or sums elements. Here the same
views are taken of the elements' positions, and the new values are scattered to those.
"""

import operator
from typing import Any

import torch
from torch import fx

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.shapes import optimization_hint
from torchkiln.frontend.calling.memory import may_overlap_itself
from torchkiln.frontend.program import views
from torchkiln.frontend.program.origins import recorded_origin
from torchkiln.frontend.program.program import Origin
from torchkiln.frontend.program.views import name_of

aten = torch.ops.aten

_WITHOUT_INVERSE = {"broadcast_to", "expand", "expand_as", "unfold"}
# These do more than pick elements of their base, so a view of the positions does not show what they show.
_NOT_BY_POSITION = {
    *("as_strided", "conj", "_conj", "matrix_H", "mH", "adjoint"),
    *("real", "imag", "view_as_real", "view_as_complex"),
}
# What these write does not depend on how often an element is written.
_IDEMPOTENT = {"fill_", "zero_"}


def scatter_writes(graph: fx.Graph) -> None:
    if not any(name_of(node) in _WITHOUT_INVERSE for node in graph.nodes):
        return
    for node in list(graph.nodes):
        for target in views.written_operands(node):
            chain = _views_above(target)
            last = max((n for n, view in enumerate(chain) if name_of(view) in _WITHOUT_INVERSE), default=None)
            if last is not None:
                _rewrite(node, chain[: last + 1])


def _views_above(node: fx.Node) -> list[fx.Node]:
    """`node`, the view that it is a view of, and so on, without the root."""
    chain = []
    while base := next(iter(views.written_operands(node)), None) or views.base_of(node):
        chain += [] if views.mutates(node) else [node]
        node = base
    return chain


def _rewrite(write: fx.Node, chain: list[fx.Node]) -> None:
    graph, base = write.graph, chain[-1].all_input_nodes[0]
    target = next(n for n in views.written_operands(write) if _views_above(n)[:1] == chain[:1])
    is_strided = any(name_of(view) in _NOT_BY_POSITION or view.target is aten.view.dtype for view in chain)
    if is_strided or (_may_overlap(target.meta["val"]) and name_of(write) not in _IDEMPOTENT):
        origin: Origin = write.meta.get("origin") or recorded_origin(write)
        raise TorchKilnError(
            f"{origin} writes through a view whose elements may overlap, so its result is undefined.",
            code=Code.UNSUPPORTED_OPERATION,
            hint="Write to a clone of the view, or use index_put_.",
        )

    def add(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        node = views.add_like(graph, write, op, *args, **kwargs)
        node.meta["val"] = views.fake_result(node)
        return node

    with graph.inserting_before(write):
        copy = add(aten.clone.default, target, memory_format=torch.contiguous_format)
    following, users = write.next, list(write.users)
    write.replace_input_with(target, copy)
    with graph.inserting_before(following):
        positions = add(
            aten.reshape_as.default, add(aten.arange.default, add(aten.sym_numel.default, base)), base
        )
        for view in reversed(chain):
            op = aten.reshape.default if view.target is aten.view.default else view.target
            positions = (
                positions
                if name_of(view) in views.IDENTITIES
                else add(op, positions, *view.args[1:], **view.kwargs)
            )
        elements = add(aten.index_put.default, add(aten.flatten.using_ints, base), [positions], copy)
        add(aten.copy_.default, base, add(aten.reshape_as.default, elements, base))
    for user in users:  # A write returns its target.
        if user.target is not operator.getitem:
            user.replace_input_with(write, target)


def _may_overlap(value: torch.Tensor) -> bool:
    return may_overlap_itself(*([*map(optimization_hint, part)] for part in (value.shape, value.stride())))

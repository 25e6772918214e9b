"""Rewrites each product with a sparse matrix to read dense tensors of its positions and values.

A sparse weight becomes three weights, in CSR form whatever its own. Any other use of one is refused.
Any other use of a sparse tensor that the model makes is left for the lowering to refuse, or to fall back.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch.ops import OpOverload, op_name, schema_of
from torchkiln.frontend.program import views
from torchkiln.frontend.program.program import Weight, origin_of
from torchkiln.frontend.program.sparse_product import SPARSE_MATMUL, SPARSE_PRODUCT
from torchkiln.frontend.program.symbols import number_node

aten = torch.ops.aten

_LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)
_SAME_MATRIX = (
    *("alias", "clone", "coalesce", "detach", "to", "_to_copy", "type_as", "lift_fresh_copy"),
    *("to_sparse", "to_sparse_csr", "to_sparse_csc", "_to_sparse", "_to_sparse_csr", "_to_sparse_csc"),
)
_CONSTRUCTORS = ("sparse_coo_tensor", "_sparse_coo_tensor_unsafe", "_sparse_coo_tensor_with_dims_and_tensors")
_TRANSPOSES = ("t", "numpy_T", "mT")
# Each product's arguments: what is added to it, its left factor and its right one.
_PRODUCTS = {
    **dict.fromkeys((aten.mm.default, aten.matmul.default, aten._sparse_mm.default), (None, 0, 1)),
    **dict.fromkeys((aten.addmm.default, aten._sparse_addmm.default, aten.addmv.default), (0, 1, 2)),
    **dict.fromkeys((aten.mv.default, SPARSE_MATMUL), (None, 0, 1)),
    aten.linear.default: (2, 0, 1),
}
_PARTS = ("rows", "columns", "values")


def _is_sparse(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return isinstance(value, torch.Tensor) and value.layout != torch.strided and not value.is_nested


@dataclass(frozen=True)
class _Matrix:
    """The weight or the constructor that `source` is, perhaps transposed."""

    source: fx.Node
    is_transposed: bool = False

    @property
    def transposed(self) -> "_Matrix":
        return replace(self, is_transposed=not self.is_transposed)


def resolve_sparse(graph: fx.Graph, weights: Mapping[fx.Node, Weight]) -> dict[fx.Node, Weight]:
    """Gives the weights of the rewritten graph."""
    sparse = [node for node in graph.nodes if _is_sparse(node)]
    rewriter = _Rewriter(graph, weights)
    for node in sparse:
        for user in [user for user in node.users if not _is_sparse(user)]:
            try:
                rewriter.rewrite(user)
            except TorchKilnError:
                if any(each.op == "placeholder" for each in sparse):
                    raise
    for node in reversed(sparse):
        if not node.users and (node.op != "placeholder" or node in weights):
            graph.erase_node(node)
    return {node: weight for node, weight in weights.items() if node not in sparse} | rewriter.added


class _Rewriter:
    def __init__(self, graph: fx.Graph, weights: Mapping[fx.Node, Weight]) -> None:
        self._graph, self._weights = graph, weights
        self._stored: dict[_Matrix, list[fx.Node]] = {}
        self.added: dict[fx.Node, Weight] = {}

    def rewrite(self, node: fx.Node) -> None:
        if node.target not in _PRODUCTS or sum(map(_is_sparse, node.args)) != 1:
            raise _refusal(next(filter(_is_sparse, node.all_input_nodes)) if node.op == "output" else node)
        assert isinstance(node.target, OpOverload)
        arguments = views.arguments_by_name(node)
        given = [arguments[each.name] for each in schema_of(node.target).arguments]
        added, first, second = _PRODUCTS[node.target]
        addend, left, right = None if added is None else given[added], given[first], given[second]
        if _is_sparse(addend):
            raise _refusal(node)
        if _is_sparse(left):
            matrix, dense = self._matrix(left), right
            axis = max(dense.meta["val"].dim() - 2, 0)
        else:
            matrix, dense, axis = self._matrix(right), left, -1
            matrix = matrix if node.target is aten.linear.default else matrix.transposed
        if node.target is aten.linear.default and _is_sparse(left):
            with self._graph.inserting_before(node):
                dense = _added(node, aten.t.default, dense)
        with self._graph.inserting_before(node):
            size = [number_node(self._graph, size) for size in matrix.source.meta["val"].shape]
            rows, columns, values, compressed = self._parts(matrix, node)
        scales = arguments.get("beta", 1), arguments.get("alpha", 1)
        size = size[::-1] if matrix.is_transposed else size
        node.target, node.kwargs = SPARSE_PRODUCT, {}
        node.args = (rows, columns, values, size, compressed, dense, axis, addend, *scales)

    def _matrix(self, node: fx.Node) -> _Matrix:
        value, name = node.meta["val"], op_name(node.target) if isinstance(node.target, OpOverload) else ""
        if value.layout not in _LAYOUTS or value.dim() != 2:
            raise _refusal(node if name else next(iter(node.users)))
        if node in self._weights or name in _CONSTRUCTORS:
            return _Matrix(node)
        source: Any = node.args[0] if name else None
        if _is_sparse(source) and source.meta["val"].dtype == value.dtype:
            swaps = name == "transpose" and node.args[1] % 2 != node.args[2] % 2  # type: ignore[operator]
            if swaps or name in _TRANSPOSES:
                return self._matrix(source).transposed
            if name in _SAME_MATRIX:
                return self._matrix(source)
        raise _refusal(node if name else next(iter(node.users)))

    def _parts(self, matrix: _Matrix, user: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node, bool]:
        """Its rows, columns and values, and whether the rows are compressed."""
        source = matrix.source
        if source not in self._weights:
            return _built(matrix, user)
        if self._weights[source].read().dense_dim():
            raise _refusal(user)
        if matrix not in self._stored:
            self._stored[matrix] = [self._weight(matrix, part) for part in _PARTS]
        rows, columns, values = self._stored[matrix]
        return rows, columns, values, source.meta["val"].is_floating_point()

    def _weight(self, matrix: _Matrix, part: str) -> fx.Node:
        whole = self._weights[matrix.source]
        name = f"{whole.name}{'.T' if matrix.is_transposed else ''}.{part}"
        weight = Weight(name, functools.partial(_read, whole, matrix.is_transposed, part))
        tensor = weight.read()
        with self._graph.inserting_before(matrix.source):
            node = self._graph.placeholder(f"{matrix.source.name}_{part}")
        with matrix.source.meta["val"].fake_mode:
            node.meta = {**matrix.source.meta, "val": torch.empty(tensor.shape, dtype=tensor.dtype)}
        node.target, self.added[node] = node.name, weight
        return node


def _read(weight: Weight, is_transposed: bool, part: str) -> torch.Tensor:
    """Rows are compressed for floats alone, the only values that PyTorch sums by segments."""
    matrix = weight.read().detach().to_sparse()
    matrix = (matrix.t() if is_transposed else matrix).coalesce()
    if part != "rows":
        return matrix.values() if part == "values" else matrix.indices()[1]
    rows = matrix.indices()[0]
    return torch.searchsorted(rows, torch.arange(matrix.shape[0] + 1)) if matrix.is_floating_point() else rows


def _built(matrix: _Matrix, user: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node, bool]:
    """The parts of a COO matrix that the model makes from dense tensors."""
    given = views.arguments_by_name(matrix.source)
    if given["values"].meta["val"].dim() != 1:
        raise _refusal(matrix.source)
    values = _added(user, aten._to_copy.default, given["values"], dtype=matrix.source.meta["val"].dtype)
    axes = (1, 0) if matrix.is_transposed else (0, 1)
    rows, columns = (_added(user, aten.select.int, given["indices"], 0, axis) for axis in axes)
    return rows, columns, values, False


def _added(user: fx.Node, op: OpOverload, *args: Any, **kwargs: Any) -> fx.Node:
    node = views.add_like(user.graph, user, op, *args, **kwargs)
    node.meta["val"] = views.fake_result(node)
    return node


def _refusal(node: fx.Node) -> TorchKilnError:
    return TorchKilnError(
        f"{origin_of(node)} takes or gives a sparse tensor in a way that cannot be compiled.",
        code=Code.UNSUPPORTED_OPERATION,
        hint="What compiles is a COO, CSR or CSC matrix, perhaps transposed, times a dense tensor. "
        "Do anything else to the matrix before you compile, and keep it as a buffer.",
    )

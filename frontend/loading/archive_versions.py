"""Brings an archive's description up from an earlier PyTorch's schema, and names the release that fails."""

import ast
import operator
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.torch_version import TorchVersion

from torchkiln._errors import Code, TorchKilnError
from torchkiln._torch import pytree
from torchkiln._torch.ops import schema_of
from torchkiln._torch.serde import schema
from torchkiln.frontend.program.evaluation import reason
from torchkiln.frontend.program.structure import CallStructure

# PyTorch 2.4 wrote schema 5, 2.5 wrote 7, and 2.6 began 8.
_OLDEST_SCHEMA = 5
_FIRST_WITH_TYPED_SYMBOLS = 8
_SYMBOL = re.compile(r"[su]\d+")


class _Unreadable(Exception):
    """The archive holds something that the installed PyTorch does not know."""


@contextmanager
def naming_release(description: dict[str, Any]) -> Iterator[None]:
    """Turns a failure to read another release's archive into an error that names it, and the way out."""
    recorded = re.match(r"\d+\.\d+\.\d+", description.get("torch_version", ""))  # 2.5 was the first.
    release, installed = recorded[0] if recorded else "2.4 or earlier", torch.__version__.partition("+")[0]
    try:
        yield
    except TorchKilnError:
        raise
    except Exception as error:
        if release == installed:
            raise
        is_later = recorded and TorchVersion(release) > installed
        otherwise = (
            f"install PyTorch {release} and a TorchKiln that supports it"
            if is_later
            else "have the PyTorch that saved it save a TorchScript file"
        )
        raise TorchKilnError(
            f"The archive was saved by PyTorch {release}, and PyTorch {installed} cannot read it: "
            f"{error if isinstance(error, _Unreadable) else reason(error)}",
            code=Code.BAD_MODEL,
            hint=f"Export the model again with PyTorch {installed}, or {otherwise}.",
        ) from error


def upgraded(description: dict[str, Any]) -> dict[str, Any]:
    """The description as the installed PyTorch would have written it. Its parts are changed in place."""
    version, (major, minor) = description["schema_version"], schema.SCHEMA_VERSION
    saved = version if isinstance(version, int) else version["major"]
    if not _OLDEST_SCHEMA <= saved <= major:
        raise _Unreadable(f"its schema has version {saved}, and only {_OLDEST_SCHEMA} to {major} are known.")
    module = description["graph_module"]
    for node in _nodes(module["graph"]):
        if node["target"].startswith("torch.ops.aten."):
            _check_operator(node)
        elif node["target"].startswith("torch.ops.higher_order."):
            # Before 2.7 a lone result in a tuple was saved as a list. PyTorch now fails without this mark.
            node.setdefault("is_hop_single_tensor_return", True)
    if saved < _FIRST_WITH_TYPED_SYMBOLS:
        _upgrade_values(module)
        _name_arguments(module)
        for bounds in description["range_constraints"].values():
            bounds.update({side: None for side, bound in bounds.items() if abs(bound) >= sys.maxsize - 1})
    return description | {"schema_version": {"major": major, "minor": minor}}


def _nodes(graph: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for node in graph["nodes"]:
        yield node
        for argument in node["inputs"]:
            if subgraph := argument["arg"].get("as_graph"):
                yield from _nodes(subgraph["graph"])


def _check_operator(node: dict[str, Any]) -> None:
    """PyTorch drops an argument that it does not know, and would compute something else."""
    name = node["target"].removeprefix("torch.ops.")
    try:
        known = {argument.name for argument in schema_of(operator.attrgetter(name)(torch.ops)).arguments}
    except AttributeError:
        raise _Unreadable(f"it has no operator {name}.") from None
    for argument in node["inputs"]:
        if argument["name"] not in known:
            raise _Unreadable(f"its {name} has no argument '{argument['name']}'.")


def _upgrade_values(entry: Any) -> None:
    if isinstance(entry, dict):
        if "as_none" in entry and entry["as_none"] == []:
            entry["as_none"] = True
        if isinstance(entry.get("expr_str"), str):
            entry["expr_str"] = ast.unparse(_TypedSymbols().visit(ast.parse(entry["expr_str"], mode="eval")))
        entry = list(entry.values())
    if isinstance(entry, list):
        for child in entry:
            _upgrade_values(child)


class _TypedSymbols(ast.NodeTransformer):
    """Rewrites a printed size, such as `(s0//2)`, which SymPy would read as arithmetic on complex numbers."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if not _SYMBOL.fullmatch(node.id):
            return node
        # A size that comes from data, `u0`, may be any integer.
        sign = "positive=True, " if node.id.startswith("s") else ""
        return ast.parse(f"Symbol({node.id!r}, {sign}integer=True)", mode="eval").body

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        is_floor_division = isinstance(node.op, ast.FloorDiv)
        return ast.Call(ast.Name("FloorDiv"), [node.left, node.right], []) if is_floor_division else node


def _name_arguments(module: dict[str, Any]) -> None:
    """The names of `forward`'s parameters were not saved, but a placeholder is named after its own."""
    signature = module["module_call_graph"][0]["signature"]
    placeholders = [
        spec["constant_input"]["name"] if "constant_input" in spec else _placeholder(spec["user_input"])
        for spec in module["signature"]["input_specs"]
        if spec.keys() & {"constant_input", "user_input"}
    ]
    positional, keyword = pytree.treespec_loads(signature["in_spec"]).children()
    names: list[str] = []
    first = 0
    for index, argument in enumerate(positional.children()):
        name = ""
        if argument.num_leaves:
            # Inside a container, it ends with its path there: `batch_left`.
            path = CallStructure({"": argument}, (), 0).leaf_names[0]
            name = placeholders[first].removesuffix(path.lower())
        names.append(name if name and name not in (*names, *keyword.context) else f"args_{index}")
        first += argument.num_leaves
    signature["forward_arg_names"] = [*names, *keyword.context]


def _placeholder(user_input: dict[str, Any]) -> str:
    return str(user_input["arg"].get("as_tensor", {}).get("name", ""))

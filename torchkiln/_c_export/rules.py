"""Turns a contract's rules, which are Python, into the formulas that runtime/sizes.c evaluates."""

import ast
import itertools
import math
import re
from collections.abc import Iterator

from torchkiln._c_export.syntax import listed, string, struct
from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.runtime.manifest import EntrySignature
from torchkiln.frontend.calling.contract import Contract
from torchkiln.frontend.calling.sizes import size_name

_SIZE = re.compile(r"size_(\d+)_(\d+)")
_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "TK_ADD",
    ast.Sub: "TK_SUBTRACT",
    ast.Mult: "TK_MULTIPLY",
    ast.Div: "TK_DIVIDE",
    ast.FloorDiv: "TK_FLOOR_DIVIDE",
    ast.Mod: "TK_MODULO",
    ast.Pow: "TK_POWER",
    ast.And: "TK_AND",
    ast.Or: "TK_OR",
    ast.Eq: "TK_EQUAL",
    ast.NotEq: "TK_UNEQUAL",
    ast.Lt: "TK_LESS",
    ast.LtE: "TK_AT_MOST",
}
_MIRRORED: dict[type[ast.AST], str] = {ast.Gt: "TK_LESS", ast.GtE: "TK_AT_MOST"}
# The functions that PyTorch's guards call, without their prefixes.
_OF_SEVERAL = {"min": "TK_MIN", "max": "TK_MAX", "pow": "TK_POWER"}
_IN_LIBM = {"abs": "fabs", "int": "trunc", "round": "nearbyint"} | {
    name: name
    for name in "ceil floor trunc sqrt log2 sin cos tan sinh cosh tanh asin acos atan".split()  # noqa: SIM905
}
_PREFIX = re.compile(r"^(math\.|torch\._?sym_)")


def rule_table(contract: Contract, signature: EntrySignature) -> str:
    rules = {rule: _in_words(rule, contract) for rule in (*contract.rules, *_equal_sizes(signature))}
    if contract.small_sizes is not None:
        text = "the code was shown to agree with the model, which is not so of every 0 or 1"
        rules[_small_size_rule(contract)] = text
    return listed(
        "tk_rule",
        (
            struct(text=string(text), formula=_formula(ast.parse(rule, mode="eval").body))
            for rule, text in rules.items()
        ),
    )


def _in_words(rule: str, contract: Contract) -> str:
    return _SIZE.sub(lambda size: f"{contract.inputs[int(size[1])].name}.size({size[2]})", rule)


def _equal_sizes(signature: EntrySignature) -> Iterator[str]:
    """The code reads just one of the sizes that have the same name."""
    firsts: dict[str, str] = {}
    for index, spec in enumerate(signature.inputs):
        for axis, name in enumerate(spec.names):
            size = size_name(index, axis)
            if name and firsts.setdefault(name, size) != size:
                yield f"{size} == {firsts[name]}"


def _small_size_rule(contract: Contract) -> str:
    axes = [(i, a) for i, spec in enumerate(contract.inputs) for a, n in enumerate(spec.shape) if n is None]
    cases = []
    for pattern in ((), *(contract.small_sizes or ())):
        small = {(index, axis): f"== {size}" for index, axis, size in pattern}
        cases.append(" and ".join(f"{size_name(*axis)} {small.get(axis, '>= 2')}" for axis in axes) or "True")
    return " or ".join(cases)


def _formula(node: ast.expr) -> str:
    match node:
        case ast.Constant(value=int() | float() as value):
            return _number(value)
        case ast.Name(id="inf") | ast.Attribute(attr="inf"):
            return _number(math.inf)
        case ast.Name(id=name) if size := _SIZE.fullmatch(name):
            return struct(kind="TK_SIZE", input=int(size[1]), axis=int(size[2]))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return _applied("TK_SUBTRACT", _number(0), _formula(operand))
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return _applied("TK_EQUAL", _formula(operand), _number(0))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _applied(_OPERATORS[type(op)], _formula(left), _formula(right))
        case ast.BoolOp(op=logic, values=values):
            return _applied(_OPERATORS[type(logic)], *map(_formula, values))
        case ast.IfExp(test=test, body=body, orelse=otherwise):
            return _applied("TK_CHOOSE", *map(_formula, (test, body, otherwise)))
        case ast.Compare(ops=ops) if all(type(op) in _OPERATORS | _MIRRORED for op in ops):
            pairs = itertools.pairwise(map(_formula, (node.left, *node.comparators)))
            return _applied("TK_AND", *map(_comparison, ops, pairs))
        case ast.Call(func=function, args=args, keywords=[]):
            if called := _call(_PREFIX.sub("", ast.unparse(function)), list(map(_formula, args))):
                return called
    raise TorchKilnError(
        f"The model's sizes must meet a rule that the C runtime cannot check: {ast.unparse(node)}.",
        code=Code.UNSUPPORTED_FORMAT,
        hint="Build it for fixed sizes.",
    )


def _comparison(op: ast.cmpop, pair: tuple[str, str]) -> str:
    if type(op) in _MIRRORED:
        return _applied(_MIRRORED[type(op)], *reversed(pair))
    return _applied(_OPERATORS[type(op)], *pair)


def _call(name: str, operands: list[str]) -> str | None:
    if name in _OF_SEVERAL:
        return _applied(_OF_SEVERAL[name], *operands)
    if len(operands) != 1:
        return None
    if name in _IN_LIBM:
        return struct(kind="TK_FUNCTION", function=_IN_LIBM[name], operands=listed("tk_formula", operands))
    if name == "bool":
        return _applied("TK_UNEQUAL", operands[0], _number(0))
    return operands[0] if name in ("float", "cast_symbool_to_symint_guardless") else None


def _applied(kind: str, *operands: str) -> str:
    return operands[0] if len(operands) == 1 else struct(kind=kind, operands=listed("tk_formula", operands))


def _number(value: float) -> str:
    return struct(kind="TK_NUMBER", number="INFINITY" if value == math.inf else repr(float(value)))

"""Upgrades text that no longer parses. Every rewrite keeps the lines where they were."""

import html
import json
import math
import re
from collections.abc import Callable

from torchkiln.backend.workbench.source.pasted import without_comments

_ELEMENT = r"(?:complex<\w+>|\w+)"
_MEMREF = rf"memref<(?P<body>(?:[\d?]+x)*{_ELEMENT})(?:,(?:[^<>]|->|<(?:[^<>]|->)*>)*)?>"
_SIZE_LISTS = (
    "dimensions|broadcast_dimensions|broadcast_sizes|permutation|start_indices|limit_indices|strides|"
    "slice_sizes|window_dimensions|window_strides|base_dilations|window_dilations|lhs_dilation|rhs_dilation|"
    "edge_padding_low|edge_padding_high|interior_padding|known_expanding_dimensions|"
    "known_nonexpanding_dimensions"
)
_ARITH = "constant|addf|addi|subf|subi|mulf|muli|divf|negf|cmpf|cmpi|select|index_cast|sitofp|fptosi"
_STRAIGHT_QUOTES = str.maketrans("\u201c\u201d", '""')
_EXPAND_SHAPE = (
    r"(?P<result>%[\w.$-]+)\s*=\s*(?P<dialect>tensor|memref)\.expand_shape\s+(?P<source>%[\w.#$-]+)\s*"
    r"(?P<groups>\[\s*(?:\[\s*\d+(?:\s*,\s*\d+)*\s*\](?:\s*,\s*(?=\[))?)*\s*\])"
    r"(?=\s*(?:\{[^{}]*\}\s*)?:\s*(?P<type>[^\n]*?)\s+into\s+\w+<(?P<shape>(?:[\d?]+x)*))"
)


def _size_list(found: re.Match[str]) -> str:
    sizes, count = re.findall(r"-?\d+", found["sizes"]), int(found["count"] or 1)
    listed = ", ".join(sizes * count if len(sizes) == 1 else sizes)
    return f"{found['name']} = array<i64{': ' if listed else ''}{listed}>"


def _empty(found: re.Match[str]) -> str:
    return f"tensor.empty({', '.join(re.findall(r'%[^ ,]+', found[1]))})"


def _to_tensor(found: re.Match[str]) -> str:
    return f"{found[0]} to tensor<{found['body']}>"


def _to_buffer(found: re.Match[str]) -> str:
    return f"to_buffer{found['operand']}: tensor<{found['body']}> to {found['buffer']}"


def _expand_shape(found: re.Match[str]) -> str:
    """Adds `output_shape`. A group had at most one dynamic size, which is what its other sizes leave."""
    sizes, prelude = found["shape"].split("x")[:-1], ""
    for axis, group in enumerate(json.loads(found["groups"])):
        known = [int(sizes[each]) for each in group if each < len(sizes) and sizes[each].isdecimal()]
        dynamic = [each for each in group if each < len(sizes) and sizes[each] == "?"]
        if len(dynamic) == 1:
            size = sizes[dynamic[0]] = f"%size_{found.start()}_{axis}"
            prelude += (
                f"{size}_axis = arith.constant {axis} : index "
                f"{size}_whole = {found['dialect']}.dim {found['source']}, {size}_axis : {found['type']} "
                f"{size}_known = arith.constant {math.prod(known)} : index "
                f"{size} = arith.divui {size}_whole, {size}_known : index "
            )
    return f"{prelude}{found[0]} output_shape [{', '.join(sizes)}]"


# Each is a note, a pattern and its replacement.
_UPGRADES: tuple[tuple[str, str, str | Callable[[re.Match[str]], str]], ...] = (
    (
        "A bare `func` is now `func.func`.",
        r"(?<![\w.%@#!\"])(?:builtin\.)?func(?= +(?:private +|public +)?@)",
        "func.func",
    ),
    (
        "`mhlo` operations were read as their StableHLO equals.",
        r"(?<![\w%@])mhlo(?=[.<])(?![\w.]+ *=)",
        "stablehlo",
    ),
    (
        "Lists of dimensions are now written `array<i64: ...>`, not `dense<...>`.",
        rf"\b(?P<name>{_SIZE_LISTS}) *= *dense<(?P<sizes>[^<>]*)> *: *tensor<(?:(?P<count>\d{{1,3}})x)?i64>",
        _size_list,
    ),
    (
        "StableHLO's comparisons now take an attribute, not a string.",
        r'\b(comparison_direction|compare_type) *= *"(\w+)"',
        lambda found: f"{found[1]} = #stablehlo<{found[1].replace('compare_', 'comparison_')} {found[2]}>",
    ),
    ("`linalg.init_tensor` is now `tensor.empty`.", r"\blinalg\.init_tensor *\[([^\]\n]*)\]", _empty),
    (
        "`linalg.fill` now takes `ins` and `outs`.",
        r"\blinalg\.fill *\((%[\w.#]+), *(%[\w.#]+)\) *: *(\w+), *(tensor<[^<>]*>|memref<[^<>]*>)",
        r"linalg.fill ins(\1 : \3) outs(\2 : \4)",
    ),
    (
        "`bufferization.to_tensor` now names its result's type.",
        rf"\bbufferization\.to_tensor [^:\n]*: *{_MEMREF}(?! *(?:to\b|->))",
        _to_tensor,
    ),
    (
        "`bufferization.to_memref` is now `to_buffer`, and names both types.",
        rf"(?<=bufferization\.)to_memref(?P<operand> [^:\n]*): *(?P<buffer>{_MEMREF})",
        _to_buffer,
    ),
    ("`bufferization.to_memref` is now `to_buffer`.", r"(?<=bufferization\.)to_memref\b", "to_buffer"),
    (
        "Operations of the former standard dialect are now in `arith`.",
        rf"(%[\w.]+ *= *)(?:std\.)?({_ARITH})(?= )",
        r"\1arith.\2",
    ),
    (
        "`linalg.tensor_expand_shape` and `tensor_collapse_shape` are now in `tensor`.",
        r"\blinalg\.tensor_((?:expand|collapse)_shape)\b",
        r"tensor.\1",
    ),
    ("`expand_shape` now lists its `output_shape`.", _EXPAND_SHAPE, _expand_shape),
    (
        "`expand_shape` now lists its `output_shape`.",
        r'(\.expand_shape"\(%[\w.#$-]+\) *<?\{reassociation *=[\[\]\d, ]*)(?=\}.*-> *\w+<((?:\d+x)+)[a-z])',
        lambda found: f"{found[1]}, static_output_shape = array<i64: {found[2][:-1].replace('x', ', ')}>",
    ),
    ("`arith.maxf` and `minf` are now `maximumf` and `minimumf`.", r"\b(arith\.m(?:ax|in))f\b", r"\1imumf"),
)


def upgrade(text: str, notes: list[str]) -> str:
    plain = html.unescape(text).translate(_STRAIGHT_QUOTES)
    if plain != text:
        notes.append(
            "Curly quotes and HTML entities, as web pages write them, were read as plain characters."
        )
    text = without_comments(plain)  # a comment must not earn a note
    if not re.search(r"(?m)^\s*#loc\d* *=", text):
        text, count = re.subn(r" *\bloc\(#loc\d*\)", "", text)
        notes += ["Locations whose `#loc` definitions are missing were dropped."] * bool(count)
    for note, pattern, replacement in _UPGRADES:
        if replacement is _size_list and "stablehlo." not in text:
            continue  # Linalg's strides are still dense
        text, count = re.subn(pattern, replacement, text)
        if count:
            notes.append(f"Old syntax was upgraded. {note}")
    return text

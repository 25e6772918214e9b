"""Finds the MLIR in text from a forum or a log, and names what was left out of it.

What is dropped is replaced by blank lines, so errors keep the line numbers of the text as it was pasted.
"""

import re

_FENCE = re.compile(r"^[ \t]*(?:`{3,}|~{3,})(?:[\w+-]*[ \t]*$)?|`{3,}[ \t]*$", re.MULTILINE)
_BANNER = re.compile(r"^[/* \t-]*IR Dump (?:Before|After)(?:.*?//-+ //|.*$)", re.MULTILINE)
_FUNCTION = re.compile(r'(?:^|\{)[ \t]*(?:(?:\w+\.)?func(?: +\w+)* +@|"\w+\.func"\()', re.MULTILINE)
_DEFINITION = r"([#!][A-Za-z_][\w$]*)[ \t]*="
_FIRST_LINE = re.compile(
    rf"^[ \t]*(?:{_DEFINITION}|(?:builtin\.)?module *(?:[@{{]|attributes|$)|"
    r'"\w+\.\w+"\(|(?:func|\w+\.\w+) [^:\n]*@)',
    re.MULTILINE,
)
_LAST_LINE = re.compile(
    rf"^(?:[ \t]*{_DEFINITION}.*|.*\}}(?:\).*| loc\(.*\))?[ \t]*(?://.*)?$)", re.MULTILINE
)
_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\\n]|\\.)*")|//.*')
_ELLIPSIS = r"\.{3,}|…"
_MOST_NAMES = 8


def extract_code(text: str, notes: list[str]) -> str:
    """The first fenced block that holds a function, and the last such IR dump in it."""
    blocks = _with_functions(text, _FENCE)
    if blocks:
        text = blocks[0]
        several = f" Of {len(blocks)} blocks of code, the first was used." * (len(blocks) > 1)
        notes.append(f"Markdown fences, and any text outside them, were left out.{several}")
    if dumps := _with_functions(text, _BANNER):
        several = f" The source holds {len(dumps)} IR dumps. The last one was used." * (len(dumps) > 1)
        notes.append(f"`IR Dump` banners were left out.{several}")
        text = _with_definitions(dumps[-1], text)
    return text


def _with_functions(text: str, separator: re.Pattern[str]) -> list[str]:
    """The parts between separators that define a function, each on its own lines. Empty with no separator."""
    edges = [0, *(edge for found in separator.finditer(text) for edge in found.span()), len(text)]
    spans = zip(edges[::2], edges[1::2], strict=True) if len(edges) > 2 else ()
    return [
        _blank(text[:start]) + text[start:end] for start, end in spans if _FUNCTION.search(text[start:end])
    ]


def _with_definitions(dump: str, text: str) -> str:
    """Adds the aliases that stand above the first banner, unless the dump has its own."""
    lines, own = dump.split("\n"), re.findall(_DEFINITION, dump)
    for number, line in enumerate(_BANNER.split(text)[0].split("\n")):
        if (found := re.match(_DEFINITION, line)) and found[1] not in own:
            lines[number] = line
    return "\n".join(lines)


def without_surroundings(text: str, notes: list[str]) -> str:
    """Drops the prose, prompts and log lines before and after the code."""
    first, lasts = _FIRST_LINE.search(text), list(_LAST_LINE.finditer(text))
    if first is None or not lasts or lasts[-1].end() < first.start():
        return text
    before, code, after = (
        text[: first.start()],
        text[first.start() : lasts[-1].end()],
        text[lasts[-1].end() :],
    )
    if code.count("{") > code.count("}") or _FUNCTION.search(after):  # it is cut short, not followed by prose
        code, after = code + after, ""
    if without_comments(before + "\n" + after).strip():
        notes.append("Text before or after the code was left out.")
    return _blank(before) + code


def without_comments(text: str) -> str:
    return _STRING_OR_COMMENT.sub(lambda found: found[1] or "", text)


def _blank(text: str) -> str:
    return "\n" * text.count("\n")


def find_omission(text: str, parser_message: str) -> tuple[str, str] | None:
    """A message and a hint, if text that does not parse lacks a part of its program, or misplaces one."""
    code = _STRING_OR_COMMENT.sub('""', re.sub(rf'dense<"[^"\n]*(?:{_ELLIPSIS})[^"\n]*"', "...", text))
    code = re.sub(r"(?m)^(.*\bllvm\.(?:func|call).*)$", lambda found: found[1].replace("...)", ")"), code)
    gap = re.search(_ELLIPSIS, code)
    if gap is None and "undeclared SSA value" in parser_message:
        gap = re.search(rf"(?m)^[ \t]*//[ \t]*(?:{_ELLIPSIS})", text)
    if gap:
        return (
            f"Code was left out at line {_line_of(gap)}, where the source has `...`.",
            "Paste the whole function: what was left out cannot be guessed.",
        )
    for found in re.finditer(rf"(?m)^[ \t]*{_DEFINITION}", code):
        if code.count("{", 0, found.start()) > code.count("}", 0, found.start()):
            return (
                f"{found[1]} is defined inside the module, at line {_line_of(found)}.",
                "Move that line to the top.",
            )
    defined = set(re.findall(_DEFINITION, code))
    uses = re.finditer(r"(?<![\w%])[#!][A-Za-z_][\w$]*+(?![.<])", code)
    missing = [use for use in uses if use[0] not in defined and not use[0].startswith("#loc")]
    if not missing:
        return None
    name, *others = dict.fromkeys(use[0] for use in missing)
    more = f" Nor {'are' if len(others) > 1 else 'is'} {', '.join(others[:_MOST_NAMES])}." * bool(others)
    return (
        f"{name} is used at line {_line_of(missing[0])}, but is not defined.{more}",
        f"MLIR prints definitions such as `{name} = …` above the module. Paste those lines too.",
    )


def _line_of(found: re.Match[str]) -> int:
    return found.string.count("\n", 0, found.start()) + 1

"""Reads a pipeline, written as `builtin.module(...)` or as a command line, into a flat list of passes."""

import itertools
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torchkiln._errors import Code, TorchKilnError
from torchkiln.backend.workbench.catalogue import MODULE

_TOOL_FLAGS = re.compile(
    r"mlir-.*|print-ir-.*|debug.*|verify-(each|diagnostics|roundtrip)|allow-unregistered-dialect|o|"
    r"split-input-file|emit-bytecode.*|dump-pass-pipeline|no-implicit-module|pass-(timing|statistics)"
)
_MAX_DEPTH = 8


@dataclass(frozen=True)
class Pass:
    """A pass and its options. `nesting` names the operations it runs inside; None is not yet decided."""

    name: str
    options: str = ""
    nesting: tuple[str, ...] | None = None

    def __str__(self) -> str:
        return f"{self.name}{{{self.options}}}" if self.options else self.name


def pipeline_text(passes: Sequence[Pass]) -> str:
    groups = (
        "".join(f"{anchor}(" for anchor in nesting) + ", ".join(map(str, group)) + ")" * len(nesting)
        for nesting, group in itertools.groupby(passes, lambda each: each.nesting or ())
    )
    return f"{MODULE}({', '.join(groups)})"


def read_passes(text: str, notes: list[str]) -> list[Pass]:
    text = re.sub(r"(?m)^\s*(?:#|```).*$|(?://\s*RUN:)", "", text.removeprefix("\ufeff").replace("\r", ""))
    text = re.sub(r"[\\^`][ \t]*(?:\n|$)", " ", text).strip().removeprefix("$ ")
    if re.match(r"-|\S*(?:-opt|^opt)(?:-\d+|\.exe)?(?:\s|$)", text):
        return list(_command_line(text, notes))
    return list(_nested(text.strip("'\""), None))


def _nested(text: str, nesting: tuple[str, ...] | None) -> Iterator[Pass]:
    if len(nesting or ()) > _MAX_DEPTH:
        raise _unreadable("it is nested too deeply")
    for item in _split(text):
        found = re.fullmatch(r"([\w.-]+)\s*(?:\((.*)\)|\{(.*)\})?", item, re.DOTALL)
        if found is None:
            raise _unreadable(f"{item[:80]!r} is no pass")
        name, inner, options = found.groups()
        if inner is None:
            yield Pass(name, " ".join((options or "").split()), nesting)
        elif nesting is None and name in (MODULE, "module", "any"):
            yield from _nested(inner, ())
        else:
            yield from _nested(inner, (*(nesting or ()), name))


def _split(text: str) -> list[str]:
    """Splits at commas and line ends outside brackets."""
    items, depth = [""], 0
    for character in text:
        depth += (character in "({") - (character in ")}")
        if depth < 0:
            break
        if character in ",\n" and not depth:
            items.append("")
        else:
            items[-1] += character
    if depth:
        raise _unreadable("its brackets do not match")
    return [item.strip() for item in items if item.strip()]


def _command_line(text: str, notes: list[str]) -> Iterator[Pass]:
    lexer = shlex.shlex(text, posix=True, punctuation_chars="|")
    lexer.whitespace_split = True
    try:
        commands = [list(words) for piped, words in itertools.groupby(lexer, "|".__eq__) if not piped]
    except ValueError:
        raise _unreadable("a quotation is not closed") from None
    ignored = []
    for command in commands:
        if not re.match(r"-|.*opt(?:-\d+|\.exe)?$", command[0]):
            ignored.append(command[0])
            continue
        words = iter(command)
        for word in filter(lambda word: word.startswith("-") and word.strip("-"), words):
            name, _, options = word.lstrip("-").partition("=")
            if name in ("pass-pipeline", "p"):
                yield from _nested(options or next(words, ""), None)
            elif _TOOL_FLAGS.fullmatch(name):
                ignored.append(word)
            else:
                yield Pass(
                    name, options.removeprefix("{").removesuffix("}") if options[:1] == "{" else options
                )
    if ignored:
        notes.append(
            f"These are not passes, and were left out: {', '.join(ignored)}. Every step is recorded."
        )


def _unreadable(reason: str) -> TorchKilnError:
    return TorchKilnError(
        f"The pipeline cannot be read: {reason}.",
        code=Code.INVALID_PIPELINE,
        hint="Give tuned, reference, text such as builtin.module(canonicalize), or an mlir-opt command line.",
    )

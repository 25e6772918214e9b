"""Progress and tables in a terminal. Text from a model or a server is never read as markup or escapes."""

import contextlib
import re
import sys
import time
from collections.abc import Callable, Iterator

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_PIPED_WIDTH = 160


def printable(text: str) -> str:
    return _CONTROL.sub("?", text)


def console(stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPED_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def say(text: str = "", style: str = "") -> None:
    console().print(Text(printable(text), style=style), soft_wrap=True)


def show_table(headers: list[str], rows: list[list[str]]) -> None:
    """A header that starts with `>` is aligned right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(
            header.lstrip(">"), justify="right" if header[:1] == ">" else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    say()
    console().print(table)


@contextlib.contextmanager
def stages() -> Iterator[Callable[[str], None]]:
    """Call the result as each stage begins. Standard error gets a line for each, with its time."""
    errors = console(stderr=True)
    current, started = "", 0.0
    with errors.status("") as spinner:

        def begin(stage: str) -> None:
            nonlocal current, started
            if stage == current:
                return
            if current:
                errors.print(f"{printable(current):<24} {time.perf_counter() - started:6.2f} s", style="dim")
            current, started = stage, time.perf_counter()
            spinner.update(Text(printable(stage)))

        yield begin
        begin("")


def milliseconds(value: float) -> str:
    if value < 0.01:
        return f"{value:.4f}"
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.3g}".rstrip(".")

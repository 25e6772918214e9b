"""Progress and tables in a terminal. Text from a model or a server is never read as markup or escapes."""

import contextlib
import sys
import time
from collections.abc import Iterator

from rich import box
from rich.columns import Columns
from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.status import Status
from rich.table import Table
from rich.text import Text

from torchkiln._cli.escapes import printable

_PIPED_WIDTH = 160


def console(stderr: bool = False) -> Console:
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else _PIPED_WIDTH
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def say(text: str = "", style: str = "") -> None:
    console().print(Text(printable(text), style=style), soft_wrap=True)


def show_table(headers: list[str], rows: list[list[str]]) -> None:
    """Print a table. A header that starts with `>` is aligned right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(
            header.lstrip(">"), justify="right" if header[:1] == ">" else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    say()
    console().print(table)


class StageProgress:
    """Prints each stage's time on standard error. Call it as each stage begins."""

    def __init__(self, spinner: Status) -> None:
        self._spinner = spinner
        self._current, self._started = "", 0.0

    def __call__(self, stage: str) -> None:
        if stage == self._current:
            return
        if self._current:
            seconds = time.perf_counter() - self._started
            self._spinner.console.print(f"{printable(self._current):<24} {seconds:6.2f} s", style="dim")
        self._current, self._started = stage, time.perf_counter()
        self._spinner.update(Text(printable(stage)))

    def samples(self, done: int, total: int | None) -> None:
        count = Text(f"dataset {done:,}" + (f" of {total:,}" if total else ""))
        self._spinner.update(Columns([count, ProgressBar(total, done, width=30)]))

    def upload(self, sent: int, total: int) -> None:
        self("upload")
        self._spinner.update(Text(f"upload {sent / 2**20:,.1f} of {total / 2**20:,.1f} MB"))


@contextlib.contextmanager
def stages() -> Iterator[StageProgress]:
    """Show progress. Whatever a model prints meanwhile goes to standard error, away from the result."""
    with console(stderr=True).status("") as spinner, contextlib.redirect_stdout(sys.stderr):
        begin = StageProgress(spinner)
        yield begin
        begin("")


def milliseconds(value: float) -> str:
    if value < 0.01:
        return f"{value:.4f}"
    return f"{value:,.0f}" if value >= 1000 else f"{value:#.3g}".rstrip(".")

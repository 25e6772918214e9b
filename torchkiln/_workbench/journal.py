"""Writes and reads a lowering's files. They are written step by step, so a crash loses only one.

`trace` is a row of records: the lengths of a name and a body, the name, and a compressed JSON document.
Imports no torch and no MLIR: the server reads these files, and trusts nothing in them.
"""

import difflib
import struct
import zlib
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from torchkiln._errors import Code, TorchKilnError
from torchkiln._workbench.report import Extra, LoweringReport, StepInfo
from torchkiln.backend.workbench.views.documents import Document

RESULT, TRACE, OUTPUTS, DOING = "result", "trace", "outputs", "doing"
_HEADER = struct.Struct("<BI")
_DOCUMENT = TypeAdapter(Document)
_DOCUMENT_BYTES = 256 * 2**20
_MOST_RECORDS = 10_000
_MOST_DIFF_LINES = 5_000  # difflib's time grows with the square of what differs


class JournalWriter:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.notes: list[str] = []
        self.report = LoweringReport()

    def update(self, **fields: Any) -> None:
        self.report = self.report.model_copy(update=fields | {"notes": list(dict.fromkeys(self.notes))})
        draft = self.folder / f"{RESULT}.draft"
        draft.write_text(self.report.model_dump_json())
        draft.replace(self.folder / RESULT)

    def begin(self, activity: str) -> None:
        """Records what is about to run, for the message after a crash."""
        (self.folder / DOING).write_text(activity)
        if self.report.source_ops:
            self.update()

    def source(self, document: Document, ops: dict[str, int]) -> None:
        self._append("0", document)
        self.update(source_ops=ops)

    def step(self, name: str, seconds: float, document: Document | None, ops: dict[str, int] | None) -> None:
        """Records a step. `document` is None if it changed nothing."""
        steps = self.report.steps
        if document:
            self._append(str(len(steps) + 1), document)
        ops = ops or (steps[-1].ops if steps else self.report.source_ops)
        info = StepInfo(index=len(steps) + 1, name=name, changed=bool(document), seconds=seconds, ops=ops)
        self.update(steps=[*steps, info])

    def extra(self, name: Extra, document: Document) -> None:
        self._append(name, document)
        self.update(extras=[*self.report.extras, name])

    def _append(self, name: str, document: Document) -> None:
        body = zlib.compress(_DOCUMENT.dump_json(document), 3)
        with (self.folder / TRACE).open("ab") as trace:
            trace.write(_HEADER.pack(len(name), len(body)) + name.encode() + body)


def after_crash(report: LoweringReport, doing: bytes, cause: str) -> LoweringReport:
    """A crashed process's last report, with the cause added. `doing` is the content of DOING."""
    failure = f"The lowering ended early, while {doing[:200].decode(errors='replace') or 'starting'}. {cause}"
    notes = [*report.notes, f"{failure} The steps before that are kept."]
    return report.model_copy(update={"failure": failure, "notes": notes})


class JournalReader:
    """Reads the texts of a finished lowering, one at a time."""

    def __init__(self, path: Path, report: LoweringReport) -> None:
        self._path = path
        self._report = report

    def text(self, key: int | Extra, kernel: str | None = None, line: str | None = None) -> str:
        document = self._document(self._record(key))
        kernels = self._report.kernels
        if kernel is not None:
            return document.of_kernel(self._kernel_number(kernel), kernels)
        return document.text if line is None else document.of_nodes(self._nodes_of(line), kernels)

    def diff(self, step: int, kernel: str | None = None, line: str | None = None) -> str:
        after = self.text(step, kernel, line).splitlines()
        before = self.text(step - 1, kernel, line).splitlines() if step else []
        if before == after:
            return ""
        names = f"step {max(step - 1, 0)}", f"step {step}"
        if min(len(before), len(after)) > _MOST_DIFF_LINES:
            return _coarse_diff(before, after, *names)
        return "\n".join(difflib.unified_diff(before, after, *names, lineterm="")) + "\n"

    def _record(self, key: int | Extra) -> str:
        steps = self._report.steps
        if isinstance(key, str) and key in self._report.extras:
            return key
        if isinstance(key, str):
            hint = "Set the option `to`." if key == "resumable" else "Its pipeline must reach LLVM."
            raise _not_found(f"This lowering has no {key} text.", hint)
        if not 0 <= key <= len(steps):
            raise _not_found(f"There is no step {key}.", f"The steps are 0 (the source) to {len(steps)}.")
        return str(max((step.index for step in steps[:key] if step.changed), default=0))

    def _kernel_number(self, kernel: str) -> int:
        for number, each in enumerate(self._report.kernels):
            if kernel in (str(number), each.name):
                return number
        raise _not_found(f"There is no kernel {kernel[:80]!r}.", "Give a name or position in `kernels`.")

    def _nodes_of(self, line: str) -> set[str]:
        lines = self._report.lines
        found = [each for each in lines if line in (each.location, each.location.rpartition(":")[2])]
        if not found:
            raise _not_found(f"No operation comes from line {line[:80]!r}.", "Give a location in `lines`.")
        return {node for each in found for node in each.nodes}

    def _document(self, wanted: str) -> Document:
        with self._path.open("rb") as trace:
            for _ in range(_MOST_RECORDS):
                if len(header := trace.read(_HEADER.size)) < _HEADER.size:
                    break
                name_bytes, body_bytes = _HEADER.unpack(header)
                if trace.read(name_bytes) != wanted.encode():
                    trace.seek(body_bytes, 1)
                    continue
                try:
                    body = trace.read(min(body_bytes, _DOCUMENT_BYTES))
                    return _DOCUMENT.validate_json(zlib.decompressobj().decompress(body, _DOCUMENT_BYTES))
                except (zlib.error, ValidationError):
                    break
        raise _not_found("That text is damaged, or too large to show.", "Lower a smaller program.")


def _coarse_diff(before: list[str], after: list[str], *names: str) -> str:
    """A diff of one hunk, from the first line that differs to the last."""

    def shared(first: list[str], second: list[str]) -> int:
        differing = (n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
        return next(differing, min(len(first), len(second)))

    head = shared(before, after)
    tail = shared(before[head:][::-1], after[head:][::-1])
    old, new = before[head : len(before) - tail], after[head : len(after) - tail]
    lines = [f"--- {names[0]}", f"+++ {names[1]}", f"@@ -{head + 1},{len(old)} +{head + 1},{len(new)} @@"]
    return "\n".join([*lines, *(f"-{each}" for each in old), *(f"+{each}" for each in new)]) + "\n"


def _not_found(message: str, hint: str) -> TorchKilnError:
    return TorchKilnError(message, code=Code.NOT_FOUND, hint=hint)

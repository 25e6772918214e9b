"""The sweep's verdicts: kept on disk by entry, summed up, and written as the table in the docs."""

import collections
import dataclasses
import json
from pathlib import Path

from benchmarks.opinfo.judging import FAULTS, Plan, Verdict

Verdicts = dict[str, dict[str, Verdict]]  # by dtype, then by entry

_HEAD = """# Operator table

`make ops` writes this page from PyTorch's own OpInfo samples.
[Operators](operators.md#the-sweep) gives the method.
"""


class Journal:
    """One line of JSON for each verdict. A later line replaces an earlier one."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"{'-'.join(map(str, dataclasses.astuple(plan)))}.jsonl"
        self._path.touch()

    def add(self, dtype: str, name: str, verdict: Verdict) -> None:
        with self._path.open("a") as file:
            print(json.dumps([dtype, name, dataclasses.asdict(verdict)]), file=file)

    def read(self) -> Verdicts:
        verdicts: Verdicts = collections.defaultdict(dict)
        for dtype, name, fields in map(json.loads, self._path.read_text().splitlines()):
            verdicts[dtype][name] = Verdict(**fields)
        return verdicts


@dataclasses.dataclass(frozen=True)
class Tally:
    passed: int
    refused: int
    faults: int
    left_out: int

    @classmethod
    def of(cls, verdicts: dict[str, Verdict]) -> "Tally":
        counts = collections.Counter(verdict.outcome for verdict in verdicts.values())
        return cls(counts["passed"], counts["refused"], sum(counts[f] for f in FAULTS), counts["left out"])

    @property
    def share(self) -> float:
        """Of the entries that are not left out."""
        return self.passed / max(self.passed + self.refused + self.faults, 1)


def summary(verdicts: Verdicts) -> str:
    lines = [
        "| Type | Pass on every sample | Refused | Wrong, failed or crashed | Left out |",
        "|---|---|---|---|---|",
    ]
    for dtype, entries in verdicts.items():
        tally = Tally.of(entries)
        passed = f"{tally.passed} ({tally.share:.1%})"
        lines.append(f"| {dtype} | {passed} | {tally.refused} | {tally.faults} | {tally.left_out} |")
    return "\n".join(lines)


def page(verdicts: Verdicts) -> str:
    names = sorted({name for entries in verdicts.values() for name in entries}, key=str.lower)
    rows = [
        f"| `{name}` | {' | '.join(_cell(entries.get(name)) for entries in verdicts.values())} |"
        for name in names
    ]
    head = [f"| Entry | {' | '.join(verdicts)} |", "|---" * (len(verdicts) + 1) + "|"]
    legend = "An empty cell means that eager lacks the type. Counts are of samples."
    return "\n".join([_HEAD, summary(verdicts), "", legend, "", *head, *rows, ""])


def _cell(verdict: Verdict | None) -> str:
    if verdict is None:
        return ""
    if verdict.outcome == "passed":
        return f"passes {verdict.passed}"
    text = f"left out: {verdict.detail}" if verdict.outcome == "left out" else f"**{verdict.outcome}**"
    return text + (f" ({verdict.passed} of {verdict.samples} pass)" if verdict.passed else "")

"""`torchkiln bench`."""

import argparse
import contextlib
from collections.abc import Callable, Collection
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from torchkiln._bench.catalogue import (
    EAGER,
    MODELS,
    OURS,
    PEER_PACKAGES,
    PRECISIONS,
    STANDARD_MODELS,
    installed_peers,
)
from torchkiln._bench.results import ModelResult, Results, SideResult, geometric_mean
from torchkiln._cli.report_view import show_profile
from torchkiln._cli.terminal import milliseconds, say, show_table, stages
from torchkiln._errors import TorchKilnError
from torchkiln._system.files import writing

_PACKAGES = ("torchkiln", "torch", "torch-mlir", "transformers", "onnxruntime", "openvino", "nncf")


def main(arguments: argparse.Namespace) -> int:
    if arguments.list:
        rows = [
            [name, "standard" if name in STANDARD_MODELS else "extra", text] for name, text in MODELS.items()
        ]
        show_table(["Model", "Set", "What it is"], rows)
        return 0
    models = _known("model", arguments.models, MODELS) or list(STANDARD_MODELS)
    sides = [OURS, EAGER, *_peers(arguments.peers, arguments.precision)]
    counts = _thread_counts(arguments.threads)
    if not 0 < arguments.seconds <= 3600:
        raise TorchKilnError(f"--seconds must be above 0 and at most 3600, but is {arguments.seconds}.")
    with writing(arguments.out):
        arguments.out.mkdir(parents=True, exist_ok=True)

    results = _measure(
        models, sides, counts, arguments.seconds, arguments.precision, arguments.out / "bench.json"
    )
    for threads, measured in results.by_threads().items():
        say(f"\n{results.cpu}, {threads} thread{'s' * (threads != 1)}, precision {results.precision}", "bold")
        _show_tables(measured, sides)
        if results.precision != "exact":
            _show_errors(measured, sides)
        for result in measured:
            _show_problems(result)
            if arguments.profile and result.profile:
                say(f"\nKernels of {result.model}", "bold")
                show_profile(result.profile)
    say(f"\nWrote {arguments.out / 'bench.json'}")
    if find_spec("matplotlib"):
        from torchkiln._bench.plot import save_plot

        save_plot(results, arguments.out / "bench.png")
        say(f"Wrote {arguments.out / 'bench.png'}")
    else:
        say("The plot needs matplotlib: pip install '.[bench]' in a clone")
    if any(OURS in result.errors for result in results.models):
        return 2
    return int(any(_differs(result.sides[OURS]) for result in results.models))


def _measure(
    models: list[str], sides: list[str], counts: list[int], seconds: float, precision: str, path: Path
) -> Results:
    """Benchmark each model. The JSON is written after each, so an interrupted run keeps what it had."""
    from torchkiln._bench.measure import measure_model
    from torchkiln._measure.timing import cpu_name
    from torchkiln.backend.runtime.resources import default_threads

    results = Results(cpu=cpu_name(), versions=_versions(), precision=precision, sides=sides, models=[])
    with stages() as begin:
        for threads in counts or [default_threads()]:
            for model in models:
                results.models.append(measure_model(model, sides, threads, seconds, begin, precision))
                path.write_text(results.model_dump_json(indent=1))
    return results


def _known(kind: str, names: list[str], known: Collection[str]) -> list[str]:
    if unknown := [name for name in names if name not in known]:
        raise TorchKilnError(f"Unknown {kind} {unknown[0]!r}: expected one of {', '.join(known)}.")
    return list(dict.fromkeys(names))


def _peers(given: str | None, precision: str) -> list[str]:
    if given is None:
        return installed_peers(precision)
    peers = _known("peer", [name for name in given.split(",") if name not in ("none", EAGER)], PEER_PACKAGES)
    if lacking := [peer for peer in peers if peer not in PRECISIONS[precision]]:
        raise TorchKilnError(f"{lacking[0]} is not benchmarked at {precision}: leave it out of --peers.")
    if absent := [peer for peer in peers if peer not in installed_peers(precision)]:
        raise TorchKilnError(f"{absent[0]} is not installed.", hint="pip install '.[bench]' in a clone")
    return peers


def _thread_counts(given: str | None) -> list[int]:
    words = [word.strip() for word in given.split(",")] if given else []
    if not all(word.isdecimal() and 0 < int(word) <= 1024 for word in words):
        raise TorchKilnError(f"--threads takes counts from 1 to 1024, such as 1,8, but got {given!r}.")
    return list(dict.fromkeys(map(int, words)))


def _versions() -> dict[str, str]:
    versions = {}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _show_tables(results: list[ModelResult], sides: list[str]) -> None:
    def each_side(title: str, cell: Callable[[SideResult], str]) -> None:
        rows = [
            [r.model, *(cell(r.sides[side]) if side in r.sides else "-" for side in sides)] for r in results
        ]
        show_table([title, *(f">{side}" for side in sides)], rows)

    others = sides[1:]
    ratios = {result.model: [*map(result.speedups.get, others), result.against_fastest] for result in results}
    if len(results) > 1:
        ratios["geometric mean"] = [
            geometric_mean(list(column)) for column in zip(*ratios.values(), strict=True)
        ]
    rows = [[name, *(f"{ratio:.2f}" if ratio else "-" for ratio in row)] for name, row in ratios.items()]
    show_table(["TorchKiln's speed-up over", *(f">{side}" for side in others), ">the fastest"], rows)
    each_side("Median call (ms)", lambda side: milliseconds(side.latency_ms.median))
    each_side("Cold compile (s)", lambda side: f"{side.compile_s:.1f}")
    each_side(
        "Peak MB beyond the model, running / compiling",
        lambda side: f"{side.memory.running_mb:.0f} / {side.memory.compiling_mb:.0f}",
    )


def _show_errors(results: list[ModelResult], sides: list[str]) -> None:
    lowered = [side for side in sides if side != EAGER]
    rows = [
        [
            result.model,
            *(
                f"{result.sides[side].relative_error:.4f}" if side in result.sides else "-"
                for side in lowered
            ),
            f"{result.error_against_fastest:.2f}" if result.error_against_fastest else "-",
        ]
        for result in results
    ]
    show_table(["Relative error", *(f">{side}" for side in lowered), ">ours over the fastest peer's"], rows)


def _differs(side: SideResult) -> bool:
    return side.parity is not None and side.parity.verdict != "pass"


def _show_problems(result: ModelResult) -> None:
    for side, error in result.errors.items():
        say(f"{side} cannot run {result.model}. {error}", "red")
    for side, measured in result.sides.items():
        if measured.parity and _differs(measured):
            say(f"{side} differs from eager on {result.model}. {measured.parity.reason}", "red")

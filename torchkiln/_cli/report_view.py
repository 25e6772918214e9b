"""Print a run's report in a terminal."""

from torchkiln._cli.precision_view import show_precision
from torchkiln._cli.terminal import milliseconds, say, show_table
from torchkiln._schemas.report import (
    DatasetParity,
    FallbackOperation,
    KernelTime,
    Output,
    Parity,
    Profile,
    Report,
    Timing,
)

SHOWN_VALUES = 4
_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}


def show_report(report: Report, with_profile: bool) -> None:
    counts = report.lowering
    say(f"\n{report.model.name} ({report.model.format}), precision {report.precision}", "bold")
    say(
        f"{counts.tosa} operations through TOSA and {counts.direct} directly to Linalg; "
        f"{counts.kernels} kernels, {counts.plain_loops} of them plain loops"
    )
    _show_fallback(report.fallback)
    show_precision(report, with_profile)
    _show_outputs(report)
    _show_worst(report.parity)
    if report.parity.trials:
        rows = [
            [t.name, t.verdict, f"{t.max_abs_error:.2g}", f"{t.mismatched:,}"] for t in report.parity.trials
        ]
        show_table(["Trial", "Parity", ">Max error", ">Mismatched"], rows)
        say(f"The worst trial is {report.parity.worst_trial!r}.")
    if report.dataset:
        _show_dataset(report.dataset)
    if len(report.parity.targets) > 1:
        show_table(["Target", "Parity"], [[each.target, each.verdict] for each in report.parity.targets])
    _show_timing(report.timing)
    if with_profile and report.profile:
        show_profile(report.profile)
    for note in report.notes:
        say(f"Note: {note}")
    say(f"\nParity: {report.parity.verdict}. {report.parity.reason}", _STYLES[report.parity.verdict])
    if (worst := report.parity.worst) and worst.verdict != "pass" and report.relative_error is None:
        where = f"{worst.name} on {worst.trial}" if worst.trial else worst.name
        say(f"Worst: {where}, with {worst.mismatched:,} mismatched, by up to {worst.max_abs_error:.3g}")


def _show_fallback(operations: list[FallbackOperation]) -> None:
    rows = [
        [each.op, "" if each.share_of_time is None else f"{each.share_of_time:.1%}", each.source]
        for each in operations
    ]
    if rows:
        show_table(["Runs in PyTorch", ">Time", "Source"], rows)


def _show_outputs(report: Report) -> None:
    outputs = {output.name: output for output in report.outputs}
    rows = []
    for one in (*report.parity.outputs, *report.parity.state):
        output = outputs.get(one.name)
        described = (
            [f"{output.dtype}{output.shape}", _first_values(output)] if output else ["changed in place", ""]
        )
        name = f"{one.name} ({output.key})" if output and output.key else one.name
        rows.append([name, *described, f"{one.max_abs_error:.2g}", f"{one.mismatched:,}", one.verdict])
    show_table(["Output", "Type", "Values", ">Max error", ">Mismatched", "Parity"], rows)


def _first_values(output: Output) -> str:
    data = output.data
    if data is None:
        return "(too many; see --outputs)"
    shown = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in data[:SHOWN_VALUES]]
    return " ".join(shown + ["..."] * (len(data) > SHOWN_VALUES))


def _show_worst(parity: Parity) -> None:
    rows = [
        [f"{one.name}{element.index}", str(element.eager), str(element.compiled), f"{element.allowed:.2g}"]
        for one in (*parity.outputs, *parity.state)
        if one.verdict != "pass" and one.summary and (one.mismatched or parity.relative_error is None)
        for element in one.summary.worst[:3]
        if element.mismatched
    ]
    if rows:
        show_table(["Worst elements", ">Eager", ">Compiled", ">Allowed error"], rows)


def _show_dataset(dataset: DatasetParity) -> None:
    rows = [[each.name, each.verdict, f"{each.relative_error:.2g}"] for each in dataset.worst]
    show_table(["Worst samples", "Parity", ">Relative error"], rows)
    error = dataset.relative_error
    say(
        f"\n{dataset.samples:,} samples: {dataset.failed:,} fail, {dataset.inconclusive:,} inconclusive",
        "bold",
    )
    say(f"Relative error: mean {error.mean:.2g}, p99 {error.p99:.2g}, max {error.max:.2g}")
    if cosine := dataset.cosine_similarity:
        say(f"Cosine similarity: mean {cosine.mean:.6f}, min {cosine.min:.6f}")
    if dataset.top1_agreement is not None:
        say(f"Top-1 agreement: {dataset.top1_agreement:.2%}")


def _show_timing(timing: Timing) -> None:
    if timing.compiled_ms and timing.eager_ms:
        rows = [
            [side, *map(milliseconds, (latency.median, latency.p05, latency.p95))]
            for side, latency in (("compiled", timing.compiled_ms), ("eager", timing.eager_ms))
        ]
        show_table(["Latency (ms)", ">Median", ">5%", ">95%"], rows)
        threads = f"{timing.threads} thread{'s' * (timing.threads != 1)}"
        doubt = " (uncertain: other work used the cores)" * timing.overlapped
        say(
            f"\nSpeed-up: {timing.speedup:.2f}x{doubt} on {threads}, from {timing.samples:,} calls a side",
            "bold",
        )
    say(f"Compiled in {timing.compile_s:.2f} s{' from the cache' * timing.cached}")


def show_profile(profile: Profile) -> None:
    rows = [
        [
            kernel.name,
            kernel.kind,
            milliseconds(kernel.ms),
            f"{kernel.share_of_time:.1%}",
            f"{kernel.gflops:.1f}",
            f"{kernel.gigabytes_per_second:.1f}",
            f"{kernel.share_of_peak:.0%} {kernel.bound}",
            _layers(kernel),
        ]
        for kernel in sorted(profile.kernels, key=lambda kernel: -kernel.ms)
    ]
    show_table(["Kernel", "Kind", ">ms", ">Time", ">GFLOP/s", ">GB/s", ">Of peak", "Layers"], rows)
    say(f"Measured peak: {profile.peak_gflops:.0f} GFLOP/s and {profile.peak_gigabytes_per_second:.0f} GB/s")


def _layers(kernel: KernelTime) -> str:
    """The path of the kernel's first layer, and how many more modules the kernel covers."""
    names = list(dict.fromkeys(layer.module or layer.node for layer in kernel.layers))
    return "".join(names[:1]) + (f" +{len(names) - 1}" if len(names) > 1 else "")

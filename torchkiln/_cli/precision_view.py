"""Print each layer's precision, and the candidates of a search."""

from collections import Counter
from collections.abc import Mapping

from torchkiln._cli.terminal import say, show_table
from torchkiln._schemas.precision import LayerPrecision, LayerReport
from torchkiln._schemas.report import Report


def show_precision(report: Report, every_layer: bool) -> None:
    """Without `every_layer`, only those that were kept wide are listed."""
    if not report.layers:
        return
    say(f"Layers: {_counted(Counter(layer.precision for layer in report.layers))}")
    if rows := [_row(layer) for layer in report.layers if every_layer or layer.reason]:
        header = ["Layer", "Precision", ">Error added", ">Saved (ms)", "Why it is kept wide"]
        columns = range(5) if report.candidates else (0, 1, 4)
        show_table([header[n] for n in columns], [[row[n] for n in columns] for row in rows])
    if report.candidates:
        rows = [
            [
                each.name,
                _counted(each.layers),
                f"{each.speedup:.2f}",
                f"{each.error:.2g}",
                f"{each.bound:.2g}",
                "chosen" if each.chosen else "slower" if each.within_budget else "over the budget",
            ]
            for each in report.candidates
        ]
        show_table(["Candidate", "Layers", ">Speed", ">Error", ">With margin", "Outcome"], rows)


def _counted(layers: Mapping[LayerPrecision, int]) -> str:
    return ", ".join(f"{count} {precision}" for precision, count in sorted(layers.items()))


def _row(layer: LayerReport) -> list[str]:
    precision = f"{layer.precision}, scaled by {layer.scales}" if layer.scales else layer.precision
    return [layer.name, precision, f"{layer.error or 0:.2g}", f"{layer.saved_ms or 0:.3g}", layer.reason]

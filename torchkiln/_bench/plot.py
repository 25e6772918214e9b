"""The benchmark as a bar chart."""

from pathlib import Path

from matplotlib.figure import Figure

from torchkiln._bench.results import Results

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = {
    "torchkiln": "#D55E00",
    "eager": "#999999",
    "onnxruntime": "#0072B2",
    "openvino": "#56B4E9",
    "inductor": "#009E73",
}


def save_plot(results: Results, path: Path) -> None:
    panels = results.by_threads()
    widest = max(map(len, panels.values()))
    figure = Figure(figsize=(max(7, 1.5 * widest), 3.6 * len(panels)), layout="constrained")
    width = 0.84 / len(results.sides)
    for row, (threads, models) in enumerate(panels.items()):
        axes = figure.add_subplot(len(panels), 1, row + 1)
        for position, side in enumerate(results.sides):
            speeds = [model.speed_over_eager(side) or 0.0 for model in models]
            places = [index - 0.42 + (position + 0.5) * width for index in range(len(models))]
            bars = axes.bar(places, speeds, width, color=COLOURS[side], label=side if row == 0 else None)
            axes.bar_label(bars, [f"{speed:.1f}" if speed else "" for speed in speeds], fontsize=7)
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set_xticks(range(len(models)), [model.model for model in models])
        axes.set_ylabel("Speed, with eager as 1")
        axes.set_title(f"{results.cpu}, {threads} thread{'s' * (threads != 1)}", loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(results.sides), frameon=False)
    figure.savefig(path, dpi=150)

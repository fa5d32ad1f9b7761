"""The manual's charts."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

COLORS = ("#1f6feb", "#57606a", "#8c959f", "#c4ccd4")  # qmoe's, then the peers'


def draw(rates: dict[str, dict[str, dict[str, float]]], caption: str, path: Path) -> None:
    """`rates` are tokens per second: by panel, then by row, then by engine."""
    rows = max(map(len, rates.values()))
    figure = Figure(figsize=(9, 1.2 + 0.7 * rows), layout="constrained")
    panels = figure.subplots(1, len(rates), squeeze=False, sharey=True)[0]
    legend = {}
    for panel, (title, schemes) in zip(panels, rates.items(), strict=True):
        for row, engines in enumerate(schemes.values()):
            height = 0.8 / len(engines)
            for i, (engine, rate) in enumerate(engines.items()):
                place, color = row - 0.4 + (i + 0.5) * height, COLORS[i % len(COLORS)]
                legend[engine] = panel.barh(place, rate, height * 0.9, color=color)
                panel.bar_label(legend[engine], fmt="%.0f", padding=3)
        panel.set_yticks(range(len(schemes)), list(schemes))
        panel.set(title=f"{title.capitalize()} (tokens/s)", xticks=[])
        panel.margins(x=0.1)
        panel.yaxis.set_inverted(True)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    figure.suptitle(caption, fontsize=10)
    save(figure, path)


def draw_losses(
    points: dict[str, list[tuple[str, float, float]]], caption: str, path: Path
) -> None:
    """`points` are by engine: a label, the megabytes and the KL divergence."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for color, (engine, own) in zip(COLORS, points.items(), strict=False):
        if not own:
            continue
        labels, sizes, losses = zip(*sorted(own, key=lambda point: point[1]), strict=True)
        axes.plot(sizes, losses, "o-", color=color, label=engine)
        for label, *place in zip(labels, sizes, losses, strict=True):
            axes.annotate(label, place, (6, 4), textcoords="offset points", color=color)
    axes.set(xlabel="Weights (MB)", ylabel="Mean KL divergence (lower is better)", yscale="log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.suptitle(caption, fontsize=10)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "qmoe"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)

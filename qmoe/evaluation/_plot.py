"""The per-layer report as a picture."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_PANELS = {
    "Error that each block adds": ("attention", "feed_forward"),
    "Error accumulated": ("accumulated",),
    "Tokens whose experts changed": ("routing_changed",),
}


def new_figure(path: str | os.PathLike[str]) -> Any:
    """An empty figure. It raises if that could not be saved to `path`, before work is lost."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("a plot needs matplotlib: install qmoe with its plot extra") from error
    figure, file = Figure((7, 7), layout="constrained"), Path(path).expanduser()
    if file.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"{path}: expected the name of an image, such as .png, .svg or .pdf")
    if file.is_dir() or not file.parent.is_dir():
        raise FileNotFoundError(f"{path}: expected a file in a folder that exists")
    return figure


def plot_layers(layers: Sequence[Any], path: str | os.PathLike[str]) -> None:
    """Draw each `LayerError`'s figures against the layer's number."""
    figure = new_figure(path)
    panels = figure.subplots(len(_PANELS), sharex=True)
    for axes, (title, fields) in zip(panels, _PANELS.items(), strict=True):
        for field in fields:
            values = [
                math.nan if (v := getattr(each, field)) is None else 100 * v for each in layers
            ]
            axes.plot(values, marker="o", markersize=4, label=field.replace("_", "-"))
        axes.set_title(title, loc="left")
        axes.set(ylabel="%", ylim=(0, None))
        axes.grid(alpha=0.3)
        if len(fields) > 1:
            axes.legend(frameon=False)
    panels[-1].set_xlabel("Layer")
    panels[-1].xaxis.get_major_locator().set_params(integer=True)
    figure.savefig(Path(path).expanduser())

"""What every picture shares: its axes, and labels that show names as they were typed."""

from collections.abc import Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes


def axes(ax: Axes | None, size: tuple[float, float] = (8, 4)) -> Axes:
    """The caller's axes, or those of a new pyplot figure of `size` inches."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=size, layout="constrained")[1]
    return ax


def inches(ax: Axes) -> np.ndarray:
    """The width and height of the axes."""
    return np.array(ax.bbox.size) / ax.figure.dpi


def plain(text: object) -> str:
    """A label that Matplotlib will not read as mathematics."""
    return str(text).replace("$", r"\$")


def legend(ax: Axes, entries: Sequence[tuple[Artist, str]]) -> None:
    """A legend above the axes, where it hides no data and needs no search through it for a free corner."""
    ax.legend(
        [artist for artist, _ in entries],
        [" " + plain(name) for _, name in entries],  # Matplotlib drops labels that start with an underscore
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=min(len(entries), 4),
        frameon=False,
        fontsize="small",
        borderaxespad=0,
        handletextpad=0.3,
    )

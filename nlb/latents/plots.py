"""Pictures of a recording's latent trajectories, and of a unit's rates over its raster."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from snn.errors import SnnError
from snn.nlb.latents.results import Latents
from snn.nlb.recordings.tables import listing
from snn.plot.canvas import axes, legend, plain

PICTURES = ("trajectories.png", "rates.png")
_MOST_TRIALS = 60  # More lines or rows than this hide each other.
_SHOWN_MS, _SHOWN_BINS = 30_000, 1500  # Of a long recording; whichever is longer.
_MOST_GROUPS = 10
_EXAMPLE_UNITS = 6
_END_LETTERS = 15


def plot_trajectories(
    result: Latents, color_by: str | None = None, *, latents: tuple[int, int] = (0, 1), ax: Axes | None = None
) -> Axes:
    """Draw one latent against another for up to 60 trials, with a dot where each starts.

    A column with up to ten values gets a legend, and a thick line for the mean of all trials with each value. Other
    numbers get a colour bar. A single trial, such as a continuous recording, is coloured by time.
    """
    count = result.latents.shape[2]
    if len(latents) != 2 or not all(0 <= index < count for index in latents):
        raise SnnError(f"latents: expected two positions from 0 to {count - 1}, got {latents}")
    ax, bins = axes(ax, (6, 5)), _shown_bins(result)
    paths = result.latents[:, bins][..., list(latents)]
    if len(paths) == 1 and color_by is None:
        steps = LineCollection(list(np.stack([paths[0, :-1], paths[0, 1:]], 1)), linewidths=0.8)
        steps.set_array(result.spikes.times_ms[bins][:-1] / 1000)
        ax.add_collection(steps)
        ax.autoscale_view()
        ax.figure.colorbar(steps, ax=ax, label="time (s)")
    else:
        _draw_trials(ax, paths, result, color_by, marker="o")
    ax.set(xlabel=_latent_label(result, latents[0]), ylabel=_latent_label(result, latents[1]))
    return ax


def plot_rates(result: Latents, unit: Any, sort_by: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw the rates of the unit with this id, in Hz, with a tick in each bin where it fired.

    There is a row for each of up to 60 trials, in the order of the column `sort_by`. A single trial is drawn as a line.
    """
    spikes = result.spikes
    if not len(found := np.flatnonzero(spikes.units.ids.astype(str) == str(unit))):
        raise SnnError(f"there is no unit {unit!r}; the ids are {listing(spikes.units.ids, most=20)}")
    ax, bins, rows = axes(ax, (6, 4)), _shown_bins(result), _shown_trials(result)
    if sort_by is not None:
        rows = rows[np.argsort(spikes.trials.column(sort_by)[rows], kind="stable")]
    times, hertz = spikes.times_ms[bins], result.rates[rows, bins, found[0]] * (1000 / spikes.bin_ms)
    row, fired = np.nonzero(spikes.counts[rows, bins, found[0]] > 0)
    if len(rows) == 1:
        ax.plot(times, hertz[0], linewidth=1)
        ax.plot(times[fired], np.zeros(len(fired)), "|", color="darkorange", markersize=8)
        ax.set_ylabel("rate (Hz)")
    else:
        extent = (times[0] - spikes.bin_ms / 2, times[-1] + spikes.bin_ms / 2, len(rows), 0)
        image = ax.imshow(hertz, aspect="auto", cmap="Blues", extent=extent, interpolation="nearest")
        ax.plot(times[fired], row + 0.5, "|", color="darkorange", markersize=2.5)
        ax.figure.colorbar(image, ax=ax, label="rate (Hz)")
        labels = spikes.trials.column(sort_by or "id")[rows]
        changes = np.sort(np.unique(labels, return_index=True)[1])
        ticks = changes[:: -(-len(changes) // _MOST_GROUPS)]
        ax.set_yticks(ticks + 0.5, [_label(value) for value in labels[ticks]])
        ax.set_ylabel("trial id" if sort_by is None else f"trials by {plain(sort_by)}")
    ax.set(title=f"unit {plain(unit)}", xlabel=_time_label(result))
    return ax


def write_pictures(result: Latents, folder: Path, color_by: str | None) -> None:
    """Write the leading latents against each other and against time, and the rates of the most active units."""
    count, bins = min(3, result.latents.shape[2]), _shown_bins(result)
    trajectories = Figure(figsize=(12, 5.5), layout="constrained")
    grid = trajectories.subplot_mosaic([[*(["plane"] if count > 1 else []), str(index)] for index in range(count)])
    if count > 1:
        plot_trajectories(result, color_by, ax=grid["plane"])
    for index in range(count):
        values = result.latents[:, bins, index]
        paths = np.stack([np.broadcast_to(result.spikes.times_ms[bins], values.shape), values], 2)
        _draw_trials(grid[str(index)], paths, result, color_by, key=count == 1)
        grid[str(index)].set(xlabel=_time_label(result) * (index == count - 1), ylabel=_latent_label(result, index))

    totals = np.sum(result.spikes.counts, (0, 1), where=~np.isnan(result.spikes.counts))
    units = result.spikes.units.ids[np.argsort(-totals, kind="stable")[:_EXAMPLE_UNITS]]
    rates = Figure(figsize=(13, 7), layout="constrained")
    for position, unit in enumerate(units.tolist()):
        plot_rates(result, unit, color_by, ax=rates.add_subplot(-(-len(units) // 3), min(3, len(units)), position + 1))
    for name, figure in zip(PICTURES, (trajectories, rates), strict=True):
        figure.savefig(folder / name, dpi=110)


def _draw_trials(
    ax: Axes, paths: np.ndarray, result: Latents, color_by: str | None, marker: str = "", key: bool = True
) -> None:
    """Draw (trial, bin, 2) paths in the colours of a column. `key` adds the legend or the colour bar."""
    values = np.zeros(len(paths)) if color_by is None else result.spikes.trials.column(color_by)
    groups, group_of = np.unique(values, return_inverse=True)
    has_means = len(groups) <= _MOST_GROUPS and len(groups) < len(paths)
    if len(groups) <= _MOST_GROUPS:
        colours = colormaps["tab10"](np.arange(len(groups)))
        if key and color_by is not None:
            entries = zip(colours, groups, strict=True)
            legend(ax, [(Line2D([], [], color=colour), f"{color_by} = {_text(value)}") for colour, value in entries])
    else:
        is_text = groups.dtype.kind == "U"
        numbers = np.arange(len(groups)) if is_text else np.where(np.isfinite(groups), groups, np.nan)
        palette = colormaps["viridis"].with_extremes(bad="grey")
        scale = ScalarMappable(Normalize(float(np.nanmin(numbers)), float(np.nanmax(numbers))), palette)
        colours = scale.to_rgba(numbers)
        if key:
            bar = ax.figure.colorbar(scale, ax=ax, label=plain(color_by))
            if is_text:
                ticks = numbers[:: -(-len(groups) // _MOST_GROUPS)]
                bar.set_ticks(ticks.tolist(), labels=[_label(value) for value in groups[ticks]])
    dots: dict[str, Any] = {"marker": marker, "markevery": [0], "markersize": 3}
    for trial in _shown_trials(result):
        ax.plot(*paths[trial].T, color=colours[group_of[trial]], linewidth=0.7, alpha=0.25 if has_means else 1, **dots)
    dots["markersize"] = 6
    for group in range(len(groups) if has_means else 0):
        own = np.ma.masked_invalid(paths[group_of == group])
        # The mean stops where fewer than half of the trials remain, since it would jump as each of them ends.
        mean = np.where(2 * own.count(0) >= len(own), own.mean(0).filled(np.nan), np.nan)
        ax.plot(*mean.T, color=colours[group], linewidth=2.2, **dots)


def _shown_trials(result: Latents) -> np.ndarray:
    total = len(result.latents)
    return np.linspace(0, total - 1, min(total, _MOST_TRIALS)).round().astype(int)


def _shown_bins(result: Latents) -> slice:
    """The first stretch of bins that has latents."""
    first = int((~np.isnan(result.latents[..., 0])).any(0).argmax())
    return slice(first, first + max(_SHOWN_BINS, round(_SHOWN_MS / result.spikes.bin_ms)))


def _text(value: Any) -> str:
    """A value of a column. A long text, such as a stimulus's path, keeps both its ends."""
    text = f"{value:.7g}" if isinstance(value, np.floating) else str(value)
    return text if len(text) <= 2 * _END_LETTERS else f"{text[:_END_LETTERS]}…{text[-_END_LETTERS:]}"


def _label(value: Any) -> str:
    return plain(_text(value))


def _latent_label(result: Latents, index: int) -> str:
    return f"latent {index} ({result.axes.explained_variance[index]:.0%})"


def _time_label(result: Latents) -> str:
    return "time (ms)" if result.spikes.align is None else f"ms from {plain(result.spikes.align)}"

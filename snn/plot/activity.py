"""Pictures of activity.

Each takes a mapping from names to (time, batch, cells) tensors or arrays, such as `run.recordings`, which need `dt_ms`.
Those that draw spikes also take `snn.SpikeTimes`, alone or in such a mapping, as in `run.spike_times`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.ticker import MaxNLocator

from snn.errors import SnnError
from snn.plot.canvas import axes, inches, legend, plain
from snn.plot.signals import Spikes, checked_step, is_spikes, sequences, spikes_in

_INK = 0.3  # the share of a population's band that its marks may cover before they shrink, then fade
_MOST_MARKS = 1_500_000  # more would take seconds to draw, and the faintest marks would still fill their band
_BINS_PER_INCH = 100  # about one for each pixel


def raster(recordings: Any, *, dt_ms: float | None = None, sample: int = 0, ax: Axes | None = None) -> Axes:
    """One mark a spike, with each population in its own band and colour. Other recordings are left out.

    Past 1.5 million spikes, each band is an image whose shade gives the number of spikes in a pixel.
    """
    populations = spikes_in(recordings, dt_ms, sample)
    ax = axes(ax)
    total = sum(spikes.shape[2] for spikes in populations.values())
    crowded = sum(len(spikes.steps) for spikes in populations.values()) > _MOST_MARKS
    first, keys = 0, []
    for i, (name, spikes) in enumerate(populations.items()):
        band = inches(ax) * (1, spikes.shape[2] / total)
        (_shade if crowded else _mark)(ax, spikes, first, band, f"C{i}", plain(name))
        keys.append((ax.fill([], [], color=f"C{i}")[0], name))
        first += spikes.shape[2]
    start = min(spikes.to_ms(-0.5) for spikes in populations.values())
    stop = max(spikes.to_ms(spikes.shape[0]) for spikes in populations.values())
    ax.set(xlim=(start, stop), ylim=(-0.5, total - 0.5), xlabel="Time (ms)", ylabel="Cell")
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    legend(ax, keys)
    return ax


def _mark(ax: Axes, spikes: Spikes, first: int, band: np.ndarray, color: str, label: str) -> None:
    """A mark for each spike, in a band of this width and height in inches, whose lowest row is `first`."""
    points = 72 * band
    room = _INK * points.prod() / max(len(spikes.steps), 1)  # square points for each spike
    size = float(np.clip(min(np.sqrt(room), max(points[1] / spikes.shape[2], 1.5)), 0.75, 6))
    ax.plot(
        spikes.to_ms(spikes.steps),
        spikes.cells + first,
        linestyle="none",
        marker="|" if size > 3 else "s",
        markersize=size,
        markeredgewidth=float(size > 3),
        color=color,
        alpha=float(np.clip(2 * room / size**2, 0.02, 1)),
        label=label,
        rasterized=len(spikes.steps) > 10_000,
    )


def _shade(ax: Axes, spikes: Spikes, first: int, band: np.ndarray, color: str, label: str) -> None:
    """The same band as an image of the density of spikes. A bin spans whole steps and cells, or stripes would show."""
    duration, _, size = spikes.shape
    wide, high = (int(n) for n in np.ceil((duration, size) / np.maximum(_BINS_PER_INCH * band, 1)))
    columns, rows = -(-duration // wide), -(-size // high)
    bins = (spikes.cells // high).astype(np.int64) * columns + spikes.steps // wide
    counts = np.bincount(bins, minlength=rows * columns).reshape(rows, columns)
    # The last row and the last column may be narrower than the others.
    heights, widths = (np.minimum(n - np.arange(0, n, span), span) for n, span in ((size, high), (duration, wide)))
    density = counts / np.outer(heights, widths)
    # One burst must not bleach the rest, and steady firing must not fill the band.
    darkest = max(np.quantile(density[counts > 0], 0.99), 2 * density.mean()) if counts.any() else 1
    pixels = np.dstack([np.broadcast_to(to_rgb(color), (rows, columns, 3)), np.minimum(density / darkest, 1)])
    extent = spikes.to_ms(-0.5), spikes.to_ms(columns * wide - 0.5), first - 0.5, first + size - 0.5
    ax.imshow(pixels, extent=extent, origin="lower", aspect="auto", label=label)


def voltage(
    recordings: Mapping[str, Any],
    *,
    dt_ms: float,
    sample: int = 0,
    cells: Sequence[int] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Voltage traces of the given cells of each population, by default the first three.

    Draws the recordings whose names end in "voltage" or, if none does, all that are not spikes.
    """
    checked_step(dt_ms)
    traces = sequences(recordings, sample)
    names = [name for name in traces if str(name).endswith("voltage")]
    names = names or [name for name, value in traces.items() if not is_spikes(name, value)]
    if not names:
        raise SnnError(f"no voltage among the recordings {list(recordings)}; expose one with net.expose(cells.voltage)")
    for name in names:
        if cells is not None and not (len(cells) and all(0 <= cell < traces[name].shape[2] for cell in cells)):
            raise SnnError(f"cells must lie in 0..{traces[name].shape[2] - 1} for {name!r}; got {list(cells)}")
    ax = axes(ax)
    lines = []
    for name in names:
        trace = traces[name][:, 0]
        for cell in range(min(3, trace.shape[1])) if cells is None else cells:
            lines.append((ax.plot(np.arange(len(trace)) * dt_ms, trace[:, cell], linewidth=1)[0], f"{name}[{cell}]"))
    ax.set(xlabel="Time (ms)", ylabel="Voltage (mV)", xmargin=0)
    legend(ax, lines)
    return ax


def population_rate(
    recordings: Any, *, dt_ms: float | None = None, sample: int = 0, smooth_ms: float = 1, ax: Axes | None = None
) -> Axes:
    """The mean rate of each population, smoothed by a Gaussian whose standard deviation is `smooth_ms`."""
    from scipy.ndimage import gaussian_filter1d

    populations = spikes_in(recordings, dt_ms, sample)
    ax = axes(ax)
    lines = []
    for i, (name, spikes) in enumerate(populations.items()):
        rate = spikes.rate_hz()[:, 0]
        smooth = gaussian_filter1d(rate, smooth_ms / spikes.dt_ms) if smooth_ms > 0 else rate
        times = spikes.to_ms(np.arange(len(rate)))
        line = ax.plot(times, smooth, color=f"C{i}", linewidth=1, zorder=2 - i / len(populations))[0]
        lines.append((line, f"{name} (mean {rate.mean():.1f} Hz)"))
    ax.set(xlabel="Time (ms)", ylabel="Population rate (Hz)", xmargin=0, ylim=(0, None))
    legend(ax, lines)
    return ax


def spectrum(recordings: Any, *, dt_ms: float | None = None, max_hz: float = 200, ax: Axes | None = None) -> Axes:
    """The power spectrum of each population's rate, averaged over samples."""
    populations = spikes_in(recordings, dt_ms, None)
    ax = axes(ax)
    lines = []
    for i, (name, spikes) in enumerate(populations.items()):
        frequencies, power = spikes.spectrum()
        shown = (frequencies > 0) & (frequencies <= max_hz) & (power > 0)
        line = ax.plot(frequencies[shown], power[shown], color=f"C{i}", linewidth=1)[0]
        lines.append((line, name if power.any() else f"{name} (flat)"))
    nyquist_hz = max(500 / spikes.dt_ms for spikes in populations.values())
    ax.set(xlabel="Frequency (Hz)", ylabel="Power of the rate (Hz²/Hz)", xlim=(0, min(max_hz, nyquist_hz)))
    ax.set_yscale("log" if any(np.size(line.get_xydata()) for line, _ in lines) else "linear")
    legend(ax, lines)
    return ax

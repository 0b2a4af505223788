"""Pictures of recordings: mappings from a name to (time, batch, cells) tensors or arrays, such as `run.recordings`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from snn.errors import SnnError
from snn.plot.canvas import axes, inches, legend, plain
from snn.plot.signals import check_step, is_spikes, rate_hz, rate_spectrum, sequences, spike_sequences

_INK = 0.3  # the share of a population's band that its marks may cover before they shrink, then fade


def raster(recordings: Mapping[str, Any], *, dt_ms: float, sample: int = 0, ax: Axes | None = None) -> Axes:
    """One mark a spike, with each population in its own band and colour. Other recordings are left out."""
    check_step(dt_ms)
    populations = spike_sequences(recordings, sample)
    ax = axes(ax)
    total = sum(spikes.shape[2] for spikes in populations.values())
    points = 72 * inches(ax)
    first, marks = 0, []
    for i, (name, spikes) in enumerate(populations.items()):
        steps, _, cells = np.nonzero(spikes)
        room = _INK * points.prod() * spikes.shape[2] / total / max(len(steps), 1)  # square points for each spike
        size = float(np.clip(min(np.sqrt(room), max(points[1] / total, 1.5)), 0.75, 6))
        ax.plot(
            steps * dt_ms,
            cells + first,
            linestyle="none",
            marker="|" if size > 3 else "s",
            markersize=size,
            markeredgewidth=float(size > 3),
            color=f"C{i}",
            alpha=float(np.clip(2 * room / size**2, 0.02, 1)),
            label=plain(name),
            rasterized=len(steps) > 10_000,
        )
        marks.append((ax.fill([], [], color=f"C{i}")[0], name))
        first += spikes.shape[2]
    duration = max(len(spikes) for spikes in populations.values()) * dt_ms
    ax.set(xlim=(-dt_ms / 2, duration), ylim=(-0.5, total - 0.5), xlabel="Time (ms)", ylabel="Cell")
    ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    legend(ax, marks)
    return ax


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
    check_step(dt_ms)
    traces = sequences(recordings, sample)
    names = [name for name in traces if str(name).endswith("voltage")]
    names = names or [name for name, value in traces.items() if not is_spikes(name, value)]
    if not names:
        raise SnnError(f"no voltage among the recordings {list(traces)}; expose one with net.expose(cells.voltage)")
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
    recordings: Mapping[str, Any], *, dt_ms: float, sample: int = 0, smooth_ms: float = 1, ax: Axes | None = None
) -> Axes:
    """The mean rate of each population, smoothed by a Gaussian whose standard deviation is `smooth_ms`."""
    from scipy.ndimage import gaussian_filter1d

    rates = {name: rate_hz(spikes, dt_ms)[:, 0] for name, spikes in spike_sequences(recordings, sample).items()}
    ax = axes(ax)
    lines = []
    for i, (name, rate) in enumerate(rates.items()):
        smooth = gaussian_filter1d(rate, smooth_ms / dt_ms) if smooth_ms > 0 else rate
        line = ax.plot(np.arange(len(rate)) * dt_ms, smooth, color=f"C{i}", linewidth=1, zorder=2 - i / len(rates))[0]
        lines.append((line, f"{name} (mean {rate.mean():.1f} Hz)"))
    ax.set(xlabel="Time (ms)", ylabel="Population rate (Hz)", xmargin=0, ylim=(0, None))
    legend(ax, lines)
    return ax


def spectrum(recordings: Mapping[str, Any], *, dt_ms: float, max_hz: float = 200, ax: Axes | None = None) -> Axes:
    """The power spectrum of each population's rate, averaged over samples."""
    spectra = {name: rate_spectrum(spikes, dt_ms=dt_ms) for name, spikes in spike_sequences(recordings, None).items()}
    ax = axes(ax)
    lines = []
    for i, (name, (frequencies, power)) in enumerate(spectra.items()):
        shown = (frequencies > 0) & (frequencies <= max_hz) & (power > 0)
        line = ax.plot(frequencies[shown], power[shown], color=f"C{i}", linewidth=1)[0]
        lines.append((line, name if power.any() else f"{name} (flat)"))
    ax.set(xlabel="Frequency (Hz)", ylabel="Power of the rate (Hz²/Hz)", xlim=(0, min(max_hz, 500 / dt_ms)))
    ax.set_yscale("log" if any(np.size(line.get_xydata()) for line, _ in lines) else "linear")
    legend(ax, lines)
    return ax

"""Pictures of a plastic projection's weights. Each takes one `snn.WeightSamples`, such as `run.weights["k.weight"]`."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes

from snn.errors import SnnError
from snn.plot.canvas import axes, legend, plain
from snn.plot.signals import as_array, check_sample
from snn.settings import whole_number

if TYPE_CHECKING:
    from snn.model import WeightSamples

_THOUSANDTH = {"uS": "nS", "nA": "pA"}


def weight_course(weights: "WeightSamples", *, sample: int = 0, lines: int = 20, ax: Axes | None = None) -> Axes:
    """The mean weight over time, the band from the 10th to the 90th percentile, and `lines` single connections."""
    times_ms, values, label = _existing(weights, sample)
    lines = min(whole_number(lines, "lines", low=0), values.shape[1])
    ax = axes(ax)
    if values.size:
        band = ax.fill_between(times_ms, *np.percentile(values, (10, 90), axis=1), color="C0", alpha=0.2, linewidth=0)
        spread_out = np.linspace(0, values.shape[1] - 1, lines, dtype=int)
        single = ax.plot(times_ms, values[:, spread_out], color="0.5", linewidth=0.5)
        marker = "o" if len(times_ms) == 1 else None  # a line through one point would not show
        mean = ax.plot(times_ms, values.mean(1, dtype=float), color="C0", linewidth=2, marker=marker)[0]
        legend(ax, [(mean, "mean"), (band, "10% to 90%"), *((line, "single connections") for line in single[:1])])
    ax.set(xlabel="Time (ms)", ylabel=label, xmargin=0)
    return ax


def weight_histogram(weights: "WeightSamples", *, sample: int = 0, bins: int = 30, ax: Axes | None = None) -> Axes:
    """The distribution of the weights at the last time that they were sampled."""
    times_ms, values, label = _existing(weights, sample)
    bins = whole_number(bins, "bins")
    ax = axes(ax)
    bars = ax.stairs(*np.histogram(values[-1].astype(float), bins), fill=True, color="C0")
    ax.set(xlabel=label, ylabel="Connections")
    ax.locator_params(axis="x", nbins=5)
    legend(ax, [(bars, f"at {times_ms[-1]:,g} ms")])
    return ax


def _existing(weights: "WeightSamples", sample: int) -> tuple[np.ndarray, np.ndarray, str]:
    """The times, one sample's weights as (times, connections), and the label of their axis.

    Places where a matrix has no connection are left out, and small weights are given in a smaller unit.
    """
    from snn.model import WeightSamples

    if not isinstance(weights, WeightSamples):
        raise SnnError(
            "expected the weights of one projection over time, such as run.weights['k.weight'] from a run with "
            f"weights_every=; got a {type(weights).__name__}"
        )
    if not len(weights.times_ms):
        raise SnnError("there are no weights to draw: the run was shorter than its weights_every")
    check_sample("weights", sample, weights.values.shape[1])
    values = as_array(weights.values[:, sample].flatten(1))
    existing = values if weights.connected is None else values[:, as_array(weights.connected).ravel()]
    unit = weights.unit
    if unit in _THOUSANDTH and np.abs(existing).max(initial=0) < 0.1:
        unit, existing = _THOUSANDTH[unit], 1000 * existing
    return as_array(weights.times_ms), existing, "Weight" if unit == "1" else f"Weight ({plain(unit)})"

"""Seconds to draw and save each picture of a million spikes: `python -m benchmarks.plots`."""

import io
from collections.abc import Callable
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from benchmarks.timing import time_calls
from snn import plot


def draw_and_save(draw: Callable[..., object], recordings: dict[str, np.ndarray]) -> None:
    figure = Figure((9, 4.5), layout="constrained")
    draw(recordings, dt_ms=0.1, ax=figure.subplots())
    figure.savefig(io.BytesIO(), format="png", dpi=150)


def main() -> None:
    rng = np.random.default_rng(0)
    recordings = {name: rng.random((5000, 1, n), dtype=np.float32) < 0.05 for name, n in (("E", 3200), ("I", 800))}
    print(f"{sum(spikes.sum() for spikes in recordings.values()):,} spikes, 4,000 cells, 5,000 steps")
    for draw in plot.raster, plot.population_rate, plot.spectrum:
        seconds = time_calls(partial(draw_and_save, draw, recordings), least=3)
        print(f"{draw.__name__}: {np.median(seconds):.2f} s")


if __name__ == "__main__":
    main()

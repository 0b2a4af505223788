"""Spike times as Neo objects, and what that export shares with the one to NWB. Both libraries are optional."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from snn import __version__
from snn.storage import check_size

if TYPE_CHECKING:
    from snn.model.spike_times import SpikeTimes

_NEO_TRAIN_BYTES = 2000
"""Roughly the memory of an empty `neo.SpikeTrain`."""


def optional_library(name: str, extra: str, what: str) -> Any:
    """Import a library, or say which extra of snnfuse installs it. `what` is the function that needs it."""
    if find_spec(name) is None:
        raise ModuleNotFoundError(f"{what} needs the {name} package: pip install 'snnfuse[{extra}]'", name=name)
    return import_module(name)


def grouped(values: np.ndarray, groups: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The values in order of group, and ascending within each; and where each of the `count` groups ends."""
    return values[np.lexsort((values, groups))], np.bincount(groups, minlength=count).cumsum()


def to_neo(spikes: "SpikeTimes") -> Any:
    """See `SpikeTimes.to_neo`."""
    neo, units = optional_library("neo", "neo", "to_neo"), import_module("quantities")
    count = spikes.batch * spikes.size
    check_size(f"to_neo: {count:,} spike trains, of which select() can keep fewer,", count * _NEO_TRAIN_BYTES)
    trains = spikes.samples.numpy().astype(np.int64) * spikes.size + spikes.cells.numpy()
    times, ends = grouped(spikes.times_ms.numpy(), trains, count)
    pieces = np.split(times, ends[:-1])
    common = {
        "units": units.ms,
        "t_start": spikes.first_step * spikes.dt_ms * units.ms,
        "t_stop": (spikes.first_step + spikes.duration_steps) * spikes.dt_ms * units.ms,
        "sampling_rate": 1000 / spikes.dt_ms * units.Hz,
    }
    segments = [neo.Segment(name=f"sample {sample}", index=sample) for sample in range(spikes.batch)]
    for sample, segment in enumerate(segments):
        own = pieces[sample * spikes.size : (sample + 1) * spikes.size]
        segment.spiketrains = [neo.SpikeTrain(x, cell=cell, sample=sample, **common) for cell, x in enumerate(own)]
    block = neo.Block(description=f"Simulated by snnfuse {__version__}")
    block.segments = segments
    return block

"""A recording: the spike times of each unit, with the tables that describe its units and trials."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from snn.errors import SnnError
from snn.nlb.recordings.tables import Table, listing

TIME_UNITS = ("s", "ms", "samples")


@dataclass(frozen=True)
class Recording:
    """What `read_recording` returns. Times are in seconds, and units keep the order of their source."""

    name: str
    """What messages call the recording."""
    units: Table
    spike_times: Sequence[np.ndarray] = field(repr=False)
    """The times of each unit."""
    observed: Sequence[np.ndarray | None] = field(repr=False)
    """The (interval, 2) starts and stops of each unit's observation, or None if it was observed throughout."""
    tables: Mapping[str, Table] = field(default_factory=dict, repr=False)
    """The interval tables, by name."""
    invalid: np.ndarray = field(default_factory=lambda: np.empty((0, 2)), repr=False)
    """The (interval, 2) starts and stops of the times at which no unit counts as observed."""
    sample_rate: float | None = None
    converted: bool = False
    """Whether the source gave its times in samples or ms, so that converting them to seconds has rounded them."""
    files: tuple[Path, ...] = ()
    """The files that it was read from."""
    span: tuple[float, float] = (0.0, 0.0)
    """When it starts and ends, as far as its spikes and observed intervals show."""
    notes: tuple[str, ...] = ()
    """What a user should know about the reading, such as units that were left out."""

    def take(self, rows: np.ndarray) -> "Recording":
        """The units in these rows of the table."""
        spike_times, observed = [self.spike_times[row] for row in rows], [self.observed[row] for row in rows]
        return replace(self, units=self.units.take(rows), spike_times=spike_times, observed=observed)

    def noting(self, note: str) -> "Recording":
        return replace(self, notes=(*self.notes, note))

    def table(self, name: str) -> Table:
        if name not in self.tables:
            raise SnnError(
                f"{self.name} has no interval table {name!r}, and there is no such CSV file; "
                f"its interval tables are: {listing(self.tables, most=50)}"
            )
        return self.tables[name]


def ticks_per_second(time_unit: str, sample_rate: float | None) -> float:
    """What a time in `time_unit` is divided by to give seconds."""
    if time_unit not in TIME_UNITS:
        raise SnnError(f"a time unit must be one of {', '.join(TIME_UNITS)}, got {time_unit!r}")
    if time_unit != "samples":
        return 1.0 if time_unit == "s" else 1000.0
    if sample_rate is None or not 0 < sample_rate < np.inf:
        raise SnnError(f"times in samples need a positive sample rate in Hz (--sample-rate), got {sample_rate}")
    return float(sample_rate)


def split_by_unit(times: np.ndarray, units: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """From a time and a unit for each spike, the ids in ascending order and the times of each."""
    if times.ndim != 1 or times.shape != units.shape:
        raise SnnError(f"expected one unit for each spike time, got {units.shape} units and {times.shape} times")
    order = np.argsort(units, kind="stable")
    ids, first = np.unique(units[order], return_index=True)
    return ids, np.split(times[order], first)[1:]

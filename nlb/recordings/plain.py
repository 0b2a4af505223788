"""Reads plain spike times: arrays in memory, or a time and a unit for each spike in a CSV or NPZ file."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from snn.errors import SnnError
from snn.nlb.recordings.recording import Recording, split_by_unit
from snn.nlb.recordings.tables import Table, as_ids, listing, plain_name
from snn.nlb.recordings.text import read_table
from snn.storage import array_names, read_arrays

_TIME_NAMES = ("time", "times", "time_s", "spike_time", "spike_times", "timestamp", "timestamps")
_UNIT_NAMES = ("unit", "units", "unit_id", "unit_ids", "cluster", "cluster_id", "spike_clusters", "neuron", "cell")
_SOURCE_NAMES = ("channel", "chan", "ch", "electrode", "tetrode", "shank", "probe", "session")
"""Many sorters number the units of each of these from the start."""
_TRIAL_NAMES = ("trial", "trial_id", "trial_number", "trial_index")
_MOST_OVERLAP = 2.5
"""On one clock, the trials together last no longer than the recording, nor does a label for the times between them."""


def from_spike_times(spikes: Mapping[Any, Any] | Sequence[Any]) -> Recording:
    """An array of times for each unit, by id or in a list; or columns with a time and a unit for each spike."""
    # A pandas Series has ids too, although it is no Mapping.
    by_id: dict[Any, Any] = dict(spikes.items() if hasattr(spikes, "items") else enumerate(spikes))
    if hasattr(spikes, "columns") or any(plain_name(str(key)) in _TIME_NAMES for key in by_id):
        return _from_table(Table.of("the spike times", by_id))
    units = Table.of("the table of units", {"id": list(by_id)})
    # Neo's spike trains carry their own unit of time.
    times = [np.asarray(each.rescale("s") if hasattr(each, "rescale") else each) for each in by_id.values()]
    return Recording("the spike times", units, times, [None] * len(units))


def read_plain(path: Path) -> Recording:
    if path.suffix.lower() == ".npz":
        names = array_names(path)
        checked = [name for name in names if plain_name(name) in (*_SOURCE_NAMES, *_TRIAL_NAMES)]
        time, unit = _time_and_unit(names, str(path))
        arrays = {key: array.ravel() for key, array in read_arrays(path, [time, unit, *checked]).items()}
        table = Table.of(str(path), {k: x for k, x in arrays.items() if k == unit or len(x) == len(arrays[time])})
    else:
        table = read_table(path)
    return replace(_from_table(table), files=(path,))


def _from_table(table: Table) -> Recording:
    """The units are in ascending order of id. Any other column that is constant for each unit describes the units."""
    time, unit = _time_and_unit(table.columns, table.name)
    times, labels = table.numbers(time), as_ids(table.column(unit))
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        raise SnnError(f"{table.name}: the spike at {times[np.isnan(labels)][0]} has no {unit!r}")
    ids, rows = split_by_unit(np.arange(len(table)), labels)
    first, owner = np.array([own[0] for own in rows], int), np.searchsorted(ids, labels)
    columns = {}
    for name, values in table.columns.items():
        expected = values[first][owner]
        differs = (values != expected) & (values == values)  # A missing value says nothing.
        if plain_name(name) in _TRIAL_NAMES:
            _check_one_clock(table, name, times)
        if differs.any() and plain_name(name) in _SOURCE_NAMES:
            raise SnnError(
                f"{table.name}: unit {labels[differs][0]} has more than one {name!r}. If each {name!r} numbers its own "
                "units, give every unit an id of its own. Otherwise remove that column"
            )
        if not differs.any() and name not in (time, "id"):
            columns[name] = values[first]
    units = Table(f"the table of units in {table.name}", ids, columns)
    return Recording(table.name, units, [times[own] for own in rows], [None] * len(ids))


def _check_one_clock(table: Table, trial: str, times: np.ndarray) -> None:
    """Refuse times that start again in each trial, since all trials would be added together."""
    _, by_trial = split_by_unit(times, table.column(trial))
    if sum(np.ptp(each) for each in by_trial) > _MOST_OVERLAP * np.ptp(times):
        raise SnnError(
            f"{table.name}: the spike times seem to start again in each {trial!r}. Put them on one clock, by adding "
            "a start time for each trial, and give those starts as the table of trials"
        )


def _time_and_unit(names: Collection[str], source: str) -> tuple[str, str]:
    times, units = ([name for name in names if plain_name(name) in known] for known in (_TIME_NAMES, _UNIT_NAMES))
    if len(times) != 1 or len(units) != 1:
        raise SnnError(f"{source}: plain spike times need one column 'time' and one 'unit'; found {listing(names, 30)}")
    return times[0], units[0]

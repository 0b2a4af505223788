"""Reads plain spike times: arrays in memory, or a time and a unit for each spike in a CSV or NPZ file."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from snn.errors import SnnError
from snn.nlb.data.files import naming
from snn.nlb.recordings.recording import Recording, split_by_unit
from snn.nlb.recordings.tables import Table, as_ids, listing, plain_name
from snn.nlb.recordings.text import read_table
from snn.storage import array_names, read_arrays

_TIME_NAMES = ("time", "times", "time_s", "spike_time", "spike_times", "timestamp", "timestamps")
_UNIT_NAMES = ("unit", "units", "unit_id", "unit_ids", "cluster", "cluster_id", "spike_clusters", "neuron", "cell")


def from_spike_times(spikes: Mapping[Any, Any] | Sequence[Any]) -> Recording:
    """An array of times for each unit, by id or in a list."""
    by_id = spikes if isinstance(spikes, Mapping) else dict(enumerate(spikes))
    units = Table.of("the table of units", {"id": list(by_id)})
    # Neo's spike trains carry their own unit of time.
    times = [np.asarray(each.rescale("s") if hasattr(each, "rescale") else each) for each in by_id.values()]
    return Recording("the spike times", units, times, [None] * len(units))


def read_plain(path: Path) -> Recording:
    """The units are in ascending order of id. Any other column that is constant for each unit describes the units."""
    if path.suffix.lower() == ".npz":
        keys = _time_and_unit(array_names(path), path)
        table = Table.of(str(path), {key: array.ravel() for key, array in read_arrays(path, keys).items()})
    else:
        table = read_table(path)
    time, unit = _time_and_unit(table.columns, path)
    times, labels = table.numbers(time), as_ids(table.column(unit))
    if labels.dtype.kind == "f" and np.isnan(labels).any():
        raise SnnError(f"{path}: the spike at {times[np.isnan(labels)][0]} has no {unit!r}")
    with naming(path):
        ids, rows = split_by_unit(np.arange(len(table)), labels)
    first = np.array([own[0] for own in rows], int)
    others = {name: values for name, values in table.columns.items() if name not in (time, "id")}
    owner = np.searchsorted(ids, labels)
    columns = {name: values[first] for name, values in others.items() if (values == values[first][owner]).all()}
    units = Table(f"the table of units in {path}", ids, columns)
    return Recording(str(path), units, [times[own] for own in rows], [None] * len(ids), files=(path,))


def _time_and_unit(names: Collection[str], path: Path) -> tuple[str, str]:
    times, units = ([name for name in names if plain_name(name) in known] for known in (_TIME_NAMES, _UNIT_NAMES))
    if len(times) != 1 or len(units) != 1:
        raise SnnError(f"{path}: plain spike times need one column 'time' and one 'unit'; found {listing(names, 30)}")
    return times[0], units[0]

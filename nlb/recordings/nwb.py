"""Reads the Units table and the interval tables of any NWB file, with h5py."""

from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np

from snn.errors import SnnError
from snn.nlb.data.files import load, naming, opened
from snn.nlb.recordings.recording import Recording
from snn.nlb.recordings.tables import Table, listing


def read_nwb(path: Path) -> Recording:
    with opened(path) as file, naming(path):
        group = _units_group(file)
        units = _table(group, "the Units table")
        units = replace(units, columns={**_electrode_columns(group, len(units)), **units.columns})
        observed: list[np.ndarray | None] = [None] * len(units)
        if "obs_intervals" in group:
            # A unit without intervals has none stated, which is not to say that it was never observed.
            observed = [each if len(each) else None for each in _ragged(group, "obs_intervals", len(units))]
        spike_times, tables = _ragged(group, "spike_times", len(units)), _interval_tables(file)
        recording = Recording(str(path), units, spike_times, observed, tables, files=(path,))
        if not np.array_equal(units.ids, units.column("id")):
            recording = recording.noting("Some units share an id, so the ids here are their row numbers, from 0.")
        return _with_invalid_times(recording)


def _with_invalid_times(recording: Recording) -> Recording:
    """NWB's table `invalid_times` lists what should be left out of any analysis. It is no table of trials."""
    tables = dict(recording.tables)
    if (table := tables.pop("invalid_times", None)) is None:
        return recording
    start, stop = table.numbers("start_time"), table.numbers("stop_time")
    if not (ordered := start <= stop).all():
        raise SnnError(f"{table.name}: the row with id {table.ids[~ordered][0]} needs a start, and a stop no earlier")
    recording = replace(recording, tables=tables, invalid=np.stack([start, stop], 1))
    spans = listing(f"{first:g} to {last:g} s" for first, last in recording.invalid)
    return recording.noting(f"Bins are NaN in the file's invalid_times: {spans}.") if len(table) else recording


def _interval_tables(file: h5py.File) -> dict[str, Table]:
    found = {**_processed(file, "start_time"), **file.get("intervals", {})}
    return {name: _table(group, f"the table {name!r}") for name, group in found.items() if "start_time" in group}


def _processed(file: h5py.File, column: str) -> dict[str, h5py.Group]:
    """The tables in the processing modules that have `column`, by name."""
    nodes = (item for module in file.get("processing", {}).values() for item in module.items())
    return {name: node for name, node in nodes if isinstance(node, h5py.Group) and column in node}


def _units_group(file: h5py.File) -> h5py.Group:
    """The file's main Units table or, without one, the only one in its processing modules."""
    if "units/spike_times" in file:
        return file["units"]
    others = list(_processed(file, "spike_times").values())
    if len(others) > 1:
        raise SnnError(f"there is no main Units table, but several others: {listing(each.name for each in others)}")
    if not others:
        found = f"its Units table has only {listing(file['units'])}" if "units" in file else "it has no Units table"
        raise SnnError(f"there are no units with spike_times: {found}. Sort the spikes first, or give another file")
    return others[0]


def _table(group: h5py.Group, name: str) -> Table:
    """The columns that have one number, text or reference in each row."""
    columns, rows = {}, len(load(group, "start_time" if "start_time" in group else "id"))
    for key, node in group.items():
        is_ragged = f"{key}_index" in group or (key.endswith("_index") and key.removesuffix("_index") in group)
        if is_ragged or not isinstance(node, h5py.Dataset) or node.shape != (rows,) or node.dtype.names:
            continue
        values = load(group, key)
        if h5py.check_ref_dtype(node.dtype):
            values = [Path(group.file[each].name).name if each else "" for each in values]
        columns[key] = values
    return Table.of(name, columns)


def _ragged(group: h5py.Group, column: str, rows: int) -> list[np.ndarray]:
    """A column with any number of values in each row, which NWB stores end to end with the position of each end."""
    values, ends = load(group, column), load(group, f"{column}_index").astype(np.int64)
    if len(ends) != rows or (np.diff(ends, prepend=0) < 0).any() or ends.max(initial=0) != len(values):
        raise SnnError(f"{group.name}/{column}_index does not divide {len(values)} values among {rows} units")
    return np.split(values, ends)[:-1]


def _electrode_columns(units: h5py.Group, rows: int) -> dict[str, np.ndarray]:
    """The columns of each unit's first electrode, such as its location, if every unit has one."""
    if "electrodes" not in units or "table" not in units["electrodes"].attrs:
        return {}
    electrodes = _table(units.file[units["electrodes"].attrs["table"]], "the electrodes table")
    own = _ragged(units, "electrodes", rows) if "electrodes_index" in units else load(units, "electrodes")[:, None]
    if not all(len(each) and 0 <= each[0] < len(electrodes) for each in own):
        return {}
    return dict(electrodes.take(np.array([each[0] for each in own], int)).columns)

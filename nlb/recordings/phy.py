"""Reads a folder that Kilosort wrote, with any curation from phy."""

import re
from pathlib import Path

import numpy as np

from snn.errors import SnnError
from snn.nlb.data.files import naming
from snn.nlb.recordings.recording import Recording, split_by_unit
from snn.nlb.recordings.tables import Table
from snn.nlb.recordings.text import read_table
from snn.storage import read_array

_SAMPLE_RATE = re.compile(rb"^sample_rate\s*=([^#\r\n]*)", re.MULTILINE)


def read_phy(folder: Path, sample_rate: float | None) -> Recording:
    """The clusters that have spikes, by ascending id, with their times in samples."""
    times, curated, params = folder / "spike_times.npy", folder / "spike_clusters.npy", folder / "params.py"
    clusters = curated if curated.exists() else folder / "spike_templates.npy"
    if not clusters.exists():
        raise SnnError(f"{folder} has no units: it lacks both spike_clusters.npy and spike_templates.npy")
    labels = sorted(folder.glob("cluster_*.[ct]sv"))
    with naming(folder):
        ids, spike_times = split_by_unit(read_array(times).ravel(), read_array(clusters).ravel())
    columns, notes = _labels(labels, ids, np.array([len(each) for each in spike_times]))
    units = Table(f"the cluster table of {folder}", ids.astype(np.int64), columns)
    rate = _sample_rate(params) if sample_rate is None else sample_rate
    files = (times, clusters, params, *labels)
    return Recording(str(folder), units, spike_times, [None] * len(ids), sample_rate=rate, files=files, notes=notes)


def _labels(files: list[Path], ids: np.ndarray, totals: np.ndarray) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """The columns that the files give the clusters, which have `totals` spikes, and a note on each file that is unused.

    phy saves a column in cluster_<column>.tsv, and that file decides. Next comes phy's summary, cluster_info.tsv. Any
    other file, which may be a backup, only adds columns.
    """
    found, notes = [], []
    for file in files:
        table = read_table(file)
        if not (keys := [key for key in ("id", "cluster_id") if key in table.columns]):
            notes.append(f"Left out {file.name}, which has no column 'cluster_id'.")
            continue
        own = _cluster_columns(table, keys[0], ids)
        # Kilosort does not remove phy's summary when it sorts again into the same folder, and it reuses the ids.
        if "n_spikes" in own and not np.array_equal(own["n_spikes"], totals):
            notes.append(f"Left out {file.name}: its n_spikes are not those of these clusters, so it is out of date.")
            continue
        for name, values in own.items():
            found.append(((file.name == f"cluster_{name}.tsv", file.name == "cluster_info.tsv"), name, values))
    return {name: values for _, name, values in sorted(found, key=lambda each: each[0])}, tuple(notes)


def _sample_rate(params: Path) -> float:
    """The number on the line `sample_rate = ...`. The file is Python source, but it is only ever searched as text."""
    found = _SAMPLE_RATE.findall(params.read_bytes()) if params.is_file() else []
    try:
        return float(found[-1])
    except (IndexError, ValueError):
        problem = "has no line like 'sample_rate = 30000.0', and it is never run" if params.exists() else "is missing"
        raise SnnError(f"{params} {problem}; give the sample rate in Hz with --sample-rate") from None


def _cluster_columns(table: Table, key: str, ids: np.ndarray) -> dict[str, np.ndarray]:
    """The table's columns for the clusters `ids`. A cluster that it does not list gets NaN or empty text."""
    row_of = {cluster: row for row, cluster in enumerate(table.numbers(key).tolist())}
    rows = np.array([row_of.get(cluster, len(table)) for cluster in ids.tolist()], int)
    columns = {}
    for name, values in table.columns.items():
        is_empty = values.dtype.kind != "U" and np.isnan(values).all()
        if name != key and not is_empty:
            columns[name] = np.append(values, "" if values.dtype.kind == "U" else np.nan)[rows]
    return columns

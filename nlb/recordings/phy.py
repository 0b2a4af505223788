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
    # phy exports a summary, cluster_info.tsv. It is read first, so that the files which hold the labels override it.
    labels = sorted(folder.glob("cluster_*.[ct]sv"), key=lambda file: (file.stem != "cluster_info", file.name))
    with naming(folder):
        ids, spike_times = split_by_unit(read_array(times).ravel(), read_array(clusters).ravel())
    columns: dict[str, np.ndarray] = {}
    for file in labels:
        columns |= _cluster_columns(read_table(file), ids)
    units = Table(f"the cluster table of {folder}", ids.astype(np.int64), columns)
    rate = _sample_rate(params) if sample_rate is None else sample_rate
    files = (times, clusters, params, *labels)
    return Recording(str(folder), units, spike_times, [None] * len(ids), sample_rate=rate, files=files)


def _sample_rate(params: Path) -> float:
    """The number on the line `sample_rate = ...`. The file is Python source, but it is only ever searched as text."""
    found = _SAMPLE_RATE.findall(params.read_bytes()) if params.is_file() else []
    try:
        return float(found[-1])
    except (IndexError, ValueError):
        problem = "has no line like 'sample_rate = 30000.0', and it is never run" if params.exists() else "is missing"
        raise SnnError(f"{params} {problem}; give the sample rate in Hz with --sample-rate") from None


def _cluster_columns(table: Table, ids: np.ndarray) -> dict[str, np.ndarray]:
    """The table's columns for the clusters `ids`. A cluster that it does not list gets NaN or empty text."""
    key = "id" if "id" in table.columns else "cluster_id"
    row_of = {cluster: row for row, cluster in enumerate(table.numbers(key).tolist())}
    rows = np.array([row_of.get(cluster, len(table)) for cluster in ids.tolist()], int)
    columns = {}
    for name, values in table.columns.items():
        is_empty = values.dtype.kind != "U" and np.isnan(values).all()
        if name != key and not is_empty:
            columns[name] = np.append(values, "" if values.dtype.kind == "U" else np.nan)[rows]
    return columns

"""Small recordings in the layouts that labs have."""

import h5py
import numpy as np


def poisson_times(units=6, seconds=60, hertz=15, seed=0):
    rng = np.random.default_rng(seed)
    return [np.sort(rng.uniform(0, seconds, rng.poisson(hertz * seconds))) for _ in range(units)]


def write_nwb(path, spike_times, tables=None, observed=None, **unit_columns):
    """The arrays of an NWB file, without its metadata. Index columns have a narrow type, as pynwb gives them."""
    with h5py.File(path, "w") as file:
        file["session_start_time"] = "2020-01-01T00:00:00"
        ragged = {"spike_times": spike_times, "obs_intervals": observed}
        for name, rows in ragged.items():
            if rows is not None:
                file[f"units/{name}"] = np.concatenate(rows)
                file[f"units/{name}_index"] = np.cumsum([len(row) for row in rows]).astype(np.uint16)
        if spike_times is not None:
            for name, values in {"id": np.arange(len(spike_times)), **unit_columns}.items():
                file[f"units/{name}"] = values
        for table, columns in (tables or {}).items():
            for name, values in {"id": np.arange(len(columns["start_time"])), **columns}.items():
                file[f"intervals/{table}/{name}"] = values
    return path


def write_phy(folder, by_cluster, params="sample_rate = 30000.\n", **tables):
    """`by_cluster` has each cluster's times in samples. `tables` has the text of each cluster_<name>.tsv."""
    folder.mkdir()
    times = np.concatenate(list(by_cluster.values()))
    clusters = np.repeat(list(by_cluster), [len(each) for each in by_cluster.values()])
    order = np.argsort(times, kind="stable")
    np.save(folder / "spike_times.npy", times[order, None].astype(np.uint64))
    np.save(folder / "spike_clusters.npy", clusters[order].astype(np.int32))
    (folder / "params.py").write_text(params)
    for name, text in tables.items():
        (folder / f"cluster_{name}.tsv").write_text(text)
    return folder


def histograms(spike_times, events, edges_ms):
    """(trial, bin, unit) counts by numpy.histogram."""
    counts = [[np.histogram(times, event + edges_ms / 1000)[0] for times in spike_times] for event in events]
    return np.swapaxes(counts, 1, 2)

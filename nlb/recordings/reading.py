"""Picks the reader for a recording, and checks what it returns."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from snn.errors import SnnError
from snn.nlb.data.files import naming
from snn.nlb.recordings.nwb import read_nwb
from snn.nlb.recordings.phy import read_phy
from snn.nlb.recordings.plain import from_spike_times, read_plain
from snn.nlb.recordings.recording import Recording, ticks_per_second
from snn.nlb.recordings.tables import Conditions, as_list, listing, parse_condition
from snn.storage.files import PathLike, existing_file

_SLOWEST_INTERVAL_S = 4.0
"""Neurons' median interval between spikes is below this in seconds, and above it in milliseconds."""
_ENOUGH_INTERVALS = 20
_SILENT_INTERVALS = 20
"""A population is almost never silent for this many of its mean intervals, unless the recording has ended."""


def read_recording(
    source: PathLike | Mapping[Any, Any] | Sequence[Any],
    *,
    units: Conditions = (),
    time_unit: str | None = None,
    sample_rate: float | None = None,
) -> Recording:
    """Read the spike times of sorted units.

    Args:
        source: An NWB file; a Kilosort or phy folder; a CSV file, an NPZ file or a data frame with a `time` and a
            `unit` for each spike; or an array of times for each unit, in a list or by id.
        units: Conditions on the columns of the table of units, such as "group=good". Clusters that phy labels as noise
            are left out, unless a condition names `group`.
        time_unit: "s", "ms" or "samples". The default is samples for Kilosort. Otherwise it is seconds, and times that
            do not look like seconds are refused.
        sample_rate: In Hz, for times in samples. The default for Kilosort is the rate in `params.py`.
    """
    conditions, is_phy = as_list(units), False
    if isinstance(source, str | os.PathLike):
        is_phy = Path(source).is_dir()
        recording = _read_folder(Path(source), sample_rate) if is_phy else _read_file(existing_file(source))
    else:
        recording = from_spike_times(source)
    with naming(recording.name):
        if time_unit is None and is_phy and not _are_whole(recording.spike_times):
            raise SnnError(
                "Kilosort's spike times are samples, but these are not whole numbers. "
                "Say what they are with --time-unit s, ms or samples"
            )
        rate = recording.sample_rate if sample_rate is None else sample_rate
        scale = ticks_per_second(time_unit or ("samples" if is_phy else "s"), rate)
        recording = _in_seconds(replace(recording, sample_rate=rate), scale)
        if time_unit is None and not is_phy:
            _check_seconds(recording.spike_times)
    if is_phy and all(parse_condition(each)[0] != "group" for each in conditions):
        recording = _without_noise(recording)
    return recording.take(recording.units.matching(conditions))


def _read_folder(folder: Path, sample_rate: float | None) -> Recording:
    if not (folder / "spike_times.npy").exists():
        inside = sorted([*folder.glob("*.nwb"), *(file.parent for file in folder.glob("*/spike_times.npy"))])
        advice = f"; give one of {listing(inside)}" if inside else ""
        raise SnnError(f"{folder} is not a Kilosort or phy folder: it has no spike_times.npy{advice}")
    return read_phy(folder, sample_rate)


def _read_file(file: Path) -> Recording:
    if file.suffix == ".npy" or file.name == "params.py":
        raise SnnError(f"{file} is not a whole recording; for Kilosort or phy, give the folder")
    return read_nwb(file) if file.suffix.lower() == ".nwb" or h5py.is_hdf5(file) else read_plain(file)


def _in_seconds(recording: Recording, scale: float) -> Recording:
    """The recording with checked and sorted times in seconds, and its span."""
    spike_times, observed = [], []
    for unit, times, intervals in zip(recording.units.ids, recording.spike_times, recording.observed, strict=True):
        if times.ndim != 1 or times.dtype.kind not in "iuf":
            raise SnnError(f"unit {unit}: expected a list of spike times, got {times.dtype} of shape {times.shape}")
        if not np.isfinite(times).all():
            raise SnnError(f"unit {unit} has a spike time of {times[~np.isfinite(times)][0]}")
        spike_times.append(np.sort(times.astype(float)) / scale)
        if intervals is not None and not (intervals.shape[1:] == (2,) and (np.diff(intervals) >= 0).all()):
            raise SnnError(f"unit {unit}: each of its obs_intervals must be a start, and a stop that is no earlier")
        observed.append(None if intervals is None else intervals.astype(float) / scale)
    if not any(map(len, spike_times)):
        raise SnnError("its units have no spikes" if spike_times else "there are no units")
    span = _span(spike_times, observed)
    return replace(recording, spike_times=spike_times, observed=observed, span=span, converted=scale != 1)


def _span(spike_times: list[np.ndarray], observed: list[np.ndarray | None]) -> tuple[float, float]:
    """Most files do not say when the recording ran. It then reaches a little beyond its first and last spikes."""
    first, last = min(t[0] for t in spike_times if len(t)), max(t[-1] for t in spike_times if len(t))
    margin = _SILENT_INTERVALS * (last - first) / sum(map(len, spike_times))
    # A recording whose spikes start near 0 s started then, although Kilosort 4 may put a few of them just before it.
    guess = np.array([min(first, 0.0) if abs(first) <= margin else first - margin, last + margin])
    limits = np.concatenate([guess if each is None else each.ravel() for each in observed])
    limits = np.where(np.isinf(limits), np.where(limits < 0, *guess), limits)
    return float(limits.min()), float(limits.max())


def _are_whole(spike_times: Sequence[np.ndarray]) -> bool:
    return all((times == np.round(times)).all() for times in spike_times)


def _check_seconds(spike_times: Sequence[np.ndarray]) -> None:
    intervals = np.concatenate([np.diff(times[:10_000]) for times in spike_times])
    if len(intervals) < _ENOUGH_INTERVALS:
        return
    if _are_whole(spike_times):
        evidence = "they are all whole numbers"
    elif (median := np.median(intervals)) > _SLOWEST_INTERVAL_S:
        evidence = f"the median interval between a unit's spikes is {median:.4g}"
    else:
        return
    raise SnnError(
        f"the spike times look like samples or milliseconds, not seconds: {evidence}. "
        "Say which with --time-unit samples (and --sample-rate), ms or s"
    )


def _without_noise(recording: Recording) -> Recording:
    if "group" not in recording.units.columns or "noise" not in (group := recording.units.column("group")).tolist():
        return recording
    note = f"Left out the clusters that are labelled as noise: {listing(recording.units.ids[group == 'noise'])}."
    return recording.take(recording.units.matching("group!=noise")).noting(note)

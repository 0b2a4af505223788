"""A benchmark session in NWB files, read with h5py. Spikes stay as times, one unit in memory at once."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from scipy.signal import decimate

from snn.errors import SnnError
from snn.nlb.data.files import PathLike, load, naming, opened

MAX_HOURS = 48
"""Behaviour is filtered on a grid of 1 ms, so a stray timestamp must not size it."""


def to_ms(seconds: np.ndarray) -> np.ndarray:
    """Rounded, so that a time on the millisecond grid is not a hair below it."""
    return np.round(1000 * np.asarray(seconds, dtype=float), 6)


@dataclass(frozen=True)
class Stretches:
    """Sorted, unbroken runs `[start, stop)` of observed milliseconds."""

    start: np.ndarray
    stop: np.ndarray

    @classmethod
    def merged(cls, intervals: np.ndarray) -> "Stretches":
        start, stop = intervals[np.argsort(intervals[:, 0])].T
        reach = np.maximum.accumulate(stop)
        opens = np.flatnonzero(np.append(True, start[1:] > reach[:-1]))
        return cls(start[opens], reach[np.append(opens[1:], 0) - 1])

    def index(self, ms: np.ndarray) -> np.ndarray:
        """The run that starts last at or before each time."""
        return np.searchsorted(self.start, ms, side="right") - 1

    def covers(self, ms: np.ndarray) -> np.ndarray:
        index = self.index(ms)
        return (index >= 0) & (ms < self.stop[index])


class _File:
    """One NWB file, `offset` ms into the recording."""

    def __init__(self, tree: Mapping[str, Any], offset: int) -> None:
        self.tree, self.offset = tree, offset
        self.rows = {int(unit): row for row, unit in enumerate(load(tree, "units/id"))}
        self.heldout = np.asarray(load(tree, "units/heldout"), bool)
        # Index columns are stored in the narrowest type that fits, in which sums would wrap.
        self.bounds = {
            column: np.append(0, load(tree, f"units/{column}_index").astype(np.int64))
            for column in ("spike_times", "obs_intervals")
        }
        self.trials = len(load(tree, "intervals/trials/split"))
        if "units/spike_times" not in tree:
            raise SnnError("the array 'units/spike_times' is missing")
        last = to_ms(load(tree, "units/obs_intervals")).max(initial=0)
        if not last <= MAX_HOURS * 3.6e6:
            raise SnnError(f"units/obs_intervals ends at {last / 1000} s, past the limit of {MAX_HOURS} hours")
        self.end = offset + round(last)

    def times(self, column: str, unit: int) -> np.ndarray:
        start, stop = self.bounds[column][self.rows[unit] : self.rows[unit] + 2]
        return to_ms(self.tree["units"][column][start:stop]) + self.offset

    def series(self, name: str) -> Any:
        """The time series called `name`, where one inside a container is `<container>_<series>`."""
        for place in (self.tree.get("acquisition", {}), *self.tree.get("processing", {}).values()):
            for outer, node in place.items():
                if isinstance(node, Mapping):
                    for label, found in ((outer, node), *((f"{outer}_{inner}", node[inner]) for inner in node)):
                        if label == name and isinstance(found, Mapping) and "data" in found:
                            return found
        return None


@dataclass(frozen=True)
class Units:
    """The held-in or the held-out units, by ascending id."""

    files: tuple[_File, ...]
    ids: tuple[int, ...]

    @cached_property
    def observed(self) -> Stretches:
        """When the first unit of the set was recorded, which stands for all of them."""
        found = [np.zeros((1, 2))]
        for file in self.files:
            if own := [unit for unit in self.ids if unit in file.rows]:
                if len(own) < len(self.ids):
                    raise SnnError("the NWB files hold different units; give the files of one session")
                found.append(file.times("obs_intervals", own[0]))
        start, stop = np.concatenate(found).T
        return Stretches.merged(np.stack([np.ceil(start), np.floor(stop)], 1).astype(np.int64))

    def spike_trains(self) -> Iterator[np.ndarray]:
        """Each unit's observed spikes, as sorted whole milliseconds."""
        for unit in self.ids:
            times = np.concatenate([file.times("spike_times", unit) for file in self.files if unit in file.rows])
            if not np.isfinite(times).all():
                raise SnnError(f"units/spike_times: unit {unit} has a time that is not finite")
            ms = np.sort(times).astype(np.int64)
            yield ms[self.observed.covers(ms)]

    def counts(self, first: np.ndarray, bins: int, bin_ms: int) -> np.ndarray:
        """(trial, bin, unit) counts from each trial's `first` bin on. A bin that starts unobserved is NaN."""
        edges = (first[:, None] + np.arange(bins + 1)) * bin_ms
        counts = np.empty((len(first), bins, len(self.ids)), np.float32)
        for column, ms in enumerate(self.spike_trains()):
            counts[..., column] = np.diff(np.searchsorted(ms, edges))
        counts[~self.observed.covers(edges[:, :-1])] = np.nan
        return counts


class Session:
    """The files of one session, laid end to end as the official tool lays them."""

    def __init__(self, files: tuple[_File, ...]) -> None:
        self.files = files
        is_heldout = {unit: file.heldout[row] for file in files for unit, row in file.rows.items()}
        self.heldin, self.heldout = (
            Units(files, tuple(sorted(unit for unit in is_heldout if is_heldout[unit] == wanted)))
            for wanted in (False, True)
        )
        self.split = np.concatenate([load(file.tree, "intervals/trials/split").astype(str) for file in files])

    def column(self, name: str) -> np.ndarray:
        """A numeric column of the trials table; NaN for the trials of a file that lacks it."""
        key = f"intervals/trials/{name}"
        if not any(key in file.tree for file in self.files):
            raise SnnError(f"the trials table has no column {name!r}; is this the dataset that you named?")
        parts = [load(file.tree, key) if key in file.tree else np.full(file.trials, np.nan) for file in self.files]
        return np.concatenate(parts, dtype=float)

    def times(self, name: str) -> np.ndarray:
        """A column of times, in ms from the start of the recording."""
        return to_ms(self.column(name)) + np.concatenate([np.full(file.trials, file.offset) for file in self.files])

    def behavior(self, name: str, bin_ms: int) -> np.ndarray:
        """A time series as (bin, channel) from time 0, low-passed and decimated; NaN where it was not sampled."""
        found = [(file, *_samples(series, name)) for file in self.files if (series := file.series(name)) is not None]
        if not found:
            raise SnnError(f"there is no time series {name!r}; is this the dataset that you named?")
        length, channels = self.files[-1].end, []
        for channel in range(found[0][2].shape[1]):
            grid = np.full(length, np.nan)
            for file, ms, values in found:
                inside = (ms >= 0) & (ms < file.end - file.offset)
                grid[ms[inside] + file.offset] = values[inside, channel]
            missing = np.isnan(grid)
            if missing.all():
                raise SnnError(f"the time series {name!r} has no sample within the recording")
            grid[missing] = np.interp(np.flatnonzero(missing), np.flatnonzero(~missing), grid[~missing])
            channels.append(np.where(missing[::bin_ms], np.nan, decimate(grid, bin_ms, n=500, ftype="fir")))
        return np.stack(channels, 1)


def _samples(series: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """The whole milliseconds of a series, and its values with the channels sorted by name."""
    values = load(series, "data")
    values = values.reshape(len(values), -1)
    if "timestamps" in series:
        ms = to_ms(load(series, "timestamps"))
    else:
        ms = to_ms(load(series, "starting_time") + np.arange(len(values)) / series["starting_time"].attrs["rate"])
    if len(ms) != len(values) or not (ms == np.round(ms)).all():
        raise SnnError(f"the time series {name!r} needs one timestamp a sample, each on a whole millisecond")
    if listed := re.search(r"columns=\[(.*?)\]", str(series.attrs.get("comments", ""))):
        labels = [label.strip() for label in listed[1].split(",")]
        if len(labels) != values.shape[1]:
            raise SnnError(f"the time series {name!r} names {len(labels)} columns, but has {values.shape[1]}")
        values = values[:, np.argsort(labels)]
    return ms.astype(np.int64), values


def session_files(path: PathLike) -> list[Path]:
    """An NWB file, or all those in or below a folder, in name order. Other recordings are sent to their own reader."""
    paths = sorted(Path(path).rglob("[!.]*.nwb")) if Path(path).is_dir() else [Path(path)]
    if Path(path, "spike_times.npy").exists() and not paths:
        raise _not_the_benchmark(path, "it is a Kilosort or phy folder", ["TABLE.csv"])
    if not paths:
        raise SnnError(f"{path} holds no .nwb file")
    for each in paths:
        with opened(each) as tree:
            if missing := [key for key in ("units/heldout", "intervals/trials/split") if key not in tree]:
                tables = list(tree.get("intervals", ())) or ["TABLE.csv"]
                raise _not_the_benchmark(each, f"it lacks {' and '.join(map(repr, missing))}", tables)
    return paths


def _not_the_benchmark(path: PathLike, reason: str, tables: list[str]) -> SnnError:
    return SnnError(
        f"{path} is not a file of the Neural Latents Benchmark: {reason}. For a recording of your own, use "
        f"`snn nlb latents {path} --trials {tables[0]} --out-dir DIR`, or nlb.read_recording in Python"
        + (f". Its interval tables are {', '.join(tables)}" if len(tables) > 1 else "")
    )


@contextmanager
def open_session(paths: list[Path]) -> Iterator[Session]:
    with ExitStack() as stack:
        files: list[_File] = []
        for each in paths:
            tree = stack.enter_context(opened(each))
            # A multiple of 100 ms keeps each file's bins in phase; the gap is at least 50 ms.
            offset = -(-(files[-1].end - 1 + 50) // 100) * 100 if files else 0
            with naming(each):
                files.append(_File(tree, offset))
        yield Session(tuple(files))

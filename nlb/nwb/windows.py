"""Which bins of a recording belong to each trial."""

from dataclasses import dataclass

import numpy as np

from snn.nlb.data.datasets import Dataset
from snn.nlb.nwb.session import Session


def first_bin(ms: np.ndarray, bin_ms: int) -> np.ndarray:
    """The first bin that starts at or after each time."""
    return np.ceil(np.round(ms, 6) / bin_ms).astype(np.int64)


@dataclass(frozen=True)
class Windows:
    """Each trial's bins `[first, stop)`, counted from the start of the recording."""

    first: np.ndarray
    stop: np.ndarray

    @classmethod
    def between(cls, start_ms: np.ndarray, stop_ms: np.ndarray, bin_ms: int, overlap: bool) -> "Windows":
        """The bins that start in each span. Without `overlap`, a span ends where the next trial's begins."""
        first, stop = first_bin(start_ms, bin_ms), first_bin(stop_ms, bin_ms)
        if not overlap:
            stop[:-1] = np.where(first[1:] >= first[:-1], np.minimum(stop[:-1], first[1:]), stop[:-1])
        return cls(first, stop)

    def outside(self, first: np.ndarray, bins: int) -> np.ndarray:
        """(trial, bin): which of the `bins` bins from `first` on are not in the trial's window."""
        index = first[:, None] + np.arange(bins)
        return (index < self.first[:, None]) | (index >= self.stop[:, None])


def scored_windows(session: Session, dataset: Dataset, rows: np.ndarray, bin_ms: int, overlap: bool) -> Windows:
    """The main window about the event or, in the timing task, Set to Go."""
    event = session.times(dataset.event)[rows]
    if dataset.timing:
        start = session.times("set_time")[rows]
        return Windows.between(np.where(np.isnan(start), event, start), event, bin_ms, overlap)
    return Windows.between(event + dataset.window[0], event + dataset.window[1], bin_ms, overlap)


def select(session: Session, dataset: Dataset, splits: tuple[str, ...], bin_ms: int) -> tuple[np.ndarray, ...]:
    """The table rows of these splits that have the alignment event, and the bins by which each is jittered."""
    rows = np.flatnonzero(np.isin(session.split, splits))
    jitter = np.zeros(len(rows), np.int64)
    if dataset.timing and (session.split[rows] != "test").any():
        room = np.floor(np.clip(1500 - session.column("tp")[rows], 0, 300) / bin_ms)
        room[np.isnan(room) | (session.split[rows] == "test")] = 0
        # The official tensors were drawn from NumPy's legacy generator with this seed.
        jitter = np.round(np.random.RandomState(0).random_sample(len(rows)) * room).astype(np.int64)
    aligned = np.isfinite(session.times(dataset.event)[rows])
    return rows[aligned], jitter[aligned]

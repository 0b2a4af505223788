"""The PSTH target: each condition's mean of spikes smoothed at 1 ms, computed from spike times."""

from collections.abc import Iterator

import numpy as np
from scipy.signal.windows import gaussian
from scipy.sparse import csr_array

from snn.nlb.data.datasets import Dataset
from snn.nlb.nwb.session import Session, Units
from snn.nlb.nwb.windows import Windows, first_bin, scored_windows

_SHORTEST = 0.8  # Of the condition's mean length.


def build_psth(
    session: Session, dataset: Dataset, rows: np.ndarray, bin_ms: int
) -> tuple[np.ndarray, list[np.ndarray]]:
    """(condition, bin, neuron) means over the table `rows`, and the rows that went into each."""
    if dataset.timing:
        rows = rows[session.column("is_outlier")[rows] != 1]
    labels = np.stack([session.column(name)[rows] for name in dataset.conditions], 1)
    bins = dataset.bins(bin_ms)
    conditions = np.unique(labels[~np.isnan(labels).any(1)], axis=0)
    members, firsts, inside, defined = [], [], [], np.zeros((len(conditions), bins), bool)
    for index, condition in enumerate(conditions):
        own = rows[(labels == condition).all(1)]
        windows = scored_windows(session, dataset, own, bin_ms, overlap=False)
        lengths = windows.stop - windows.first
        kept = lengths >= _SHORTEST * lengths.mean()
        members.append(own[kept])
        windows = Windows(windows.first[kept], windows.stop[kept])
        # Trials are aligned on the bin of their event. Unless the window starts a whole number of bins from the event,
        # some of them start a bin later than the others, and add nothing to the first bin of the mean.
        event = first_bin(session.times(dataset.event)[own[kept]], bin_ms)
        offset = (windows.stop - event).max() - bins if dataset.timing else (windows.first - event).min()
        firsts.append(event + offset)
        inside.append(~windows.outside(event + offset, bins))
        defined[index, :: -1 if dataset.timing else 1] = np.arange(bins) < lengths[kept].min()
    sets = session.heldin, session.heldout
    psth = np.full((len(conditions), bins, sum(len(units.ids) for units in sets)), np.nan, np.float32)
    if not members:
        return psth, members
    edges = (np.concatenate(firsts)[:, None] + np.arange(bins + 1)) * bin_ms
    by_condition = _summing(np.repeat(np.arange(len(members)), [len(own) for own in members]), len(members))
    column = 0
    for units in sets:
        observed = units.observed.covers(edges[:, :-1]) & np.concatenate(inside)
        trials = by_condition @ observed.astype(float)
        for smoothed in _smoothed(units, edges, dataset.psth_sigma):
            np.divide(by_condition @ (smoothed * observed), trials, out=psth[..., column], where=defined & (trials > 0))
            column += 1
    return psth, members


def _summing(owner: np.ndarray, owners: int) -> csr_array:
    """The matrix that adds up rows by their owner."""
    return csr_array((np.ones(len(owner)), (owner, np.arange(len(owner)))), shape=(owners, len(owner)))


def _smoothed(units: Units, edges: np.ndarray, sigma: int) -> Iterator[np.ndarray]:
    """Each unit's Gaussian-smoothed counts between (trial, bin + 1) `edges`, from the spikes near each trial.

    A spike gives a bin the part of its kernel that falls both in the bin and in the spike's own observed stretch.
    """
    kernel = gaussian(6 * sigma, sigma)
    mass_before = np.append(0, np.cumsum(kernel / kernel.sum()))
    centre = (len(kernel) - 1) // 2
    for ms in units.spike_trains():
        low, high = np.searchsorted(ms, [edges[:, 0] - len(kernel) // 2, edges[:, -1] + centre])
        trial = np.repeat(np.arange(len(edges)), high - low)
        near = ms[np.arange(len(trial)) + (high - np.cumsum(high - low))[trial]]
        stretch = units.observed.index(near)[:, None]
        reach = np.clip(edges[trial], units.observed.start[stretch], units.observed.stop[stretch])
        mass = mass_before.take(reach - near[:, None] + centre, mode="clip")
        yield _summing(trial, len(edges)) @ np.diff(mass)

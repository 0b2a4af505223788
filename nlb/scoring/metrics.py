"""The benchmark's metrics, as pure float64 functions of (trial, bin, neuron) arrays.

Each metric reduces its inputs to statistics per trial, whose `score` takes rows of trial weights. A row of ones gives
the metric itself, and rows of multinomial counts give its bootstrap. Velocity decoding is in `decoding.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from snn.errors import SnnError

RATE_FLOOR = 1e-9
"""Stands in for a rate of exactly zero."""

Parts = Sequence[np.ndarray]
"""Rates as arrays side by side along the neuron axis. Joining them up front would double the memory."""


class Statistics(Protocol):
    @property
    def trials(self) -> int: ...

    def score(self, weights: np.ndarray) -> np.ndarray:
        """The metric for each row of (resample, trial) weights; NaN where it is undefined."""


def unweighted(statistics: Statistics) -> float:
    return float(statistics.score(np.ones((1, statistics.trials)))[0])


def as_trials(values: ArrayLike, name: str) -> np.ndarray:
    """`values` as a non-empty (trial, bin, channel) array of numbers, without a copy."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise SnnError(f"{name}: trials differ in length; pad them with NaN") from error
    if array.dtype.kind not in "biuf" or array.ndim != 3 or not array.size:
        raise SnnError(f"{name}: expected numbers shaped (trial, bin, channel), got {array.dtype} {array.shape}")
    return array


def check_rates(rates: np.ndarray, name: str, padding: np.ndarray | bool = False) -> None:
    """Refuse NaN, infinite and negative rates, except where `padding` (which broadcasts) is true."""
    if rates.min() >= 0 and rates.max() < np.inf:
        return
    for problem, found in (("NaN or infinite", ~np.isfinite(rates)), ("negative", rates < 0)):
        found &= np.logical_not(padding)
        if count := np.count_nonzero(found):
            first = tuple(int(i) for i in np.unravel_index(found.argmax(), found.shape))
            logs = problem == "negative" and count > rates.size / 10
            hint = "; they look like logarithms, and rates are expected counts per bin" if logs else ""
            raise SnnError(f"{name}: {count} rates are {problem}, the first at (trial, bin, neuron) {first}{hint}")


def check_counts(spikes: np.ndarray, name: str) -> None:
    """Refuse anything but whole, non-negative counts and NaN padding."""
    for trial, counts in enumerate(spikes):
        if (wrong := (counts < 0) | np.isinf(counts) | (counts > np.floor(counts))).any():
            raise SnnError(f"{name}: expected spike counts or NaN padding, got {counts[wrong][0]} in trial {trial}")


def mean_r2(error: np.ndarray, spread: np.ndarray) -> np.ndarray:
    """`1 - error / spread`, averaged over the last axis. A constant column scores 1 if it is matched, else 0."""
    ratio = np.divide(error, spread, out=(error > 0).astype(float), where=spread > 0)
    return (1 - ratio).mean(-1)


@dataclass(frozen=True)
class Likelihood:
    """Per trial: the Poisson log-likelihood less its `ln n!` terms, and each neuron's spikes and observed bins."""

    log_likelihood: np.ndarray
    spikes: np.ndarray
    bins: np.ndarray

    @classmethod
    def of(cls, rates: Parts, spikes: Parts) -> "Likelihood":
        """Takes rates that have been checked."""
        rows = []
        for trial in range(len(spikes[0])):
            r, n = (np.concatenate([part[trial] for part in parts], -1, dtype=float) for parts in (rates, spikes))
            observed = ~np.isnan(n)
            r[r == 0] = RATE_FLOOR
            r[~observed] = n[~observed] = 0
            fired = n > 0
            rows.append((n[fired] @ np.log(r[fired]) - r.sum(), n.sum(0), observed.sum(0, dtype=float)))
        return cls(*map(np.array, zip(*rows, strict=True)))

    @classmethod
    def checked(cls, rates: ArrayLike, spikes: ArrayLike) -> "Likelihood":
        r, n = as_trials(rates, "rates"), as_trials(spikes, "spikes")
        if r.shape != n.shape:
            raise SnnError(f"rates are shaped {r.shape}, but spikes {n.shape}")
        check_counts(n, "spikes")
        check_rates(r, "rates", np.isnan(n))
        return cls.of([r], [n])

    @property
    def trials(self) -> int:
        return len(self.spikes)

    def score(self, weights: np.ndarray) -> np.ndarray:
        if not self.spikes.any():
            raise SnnError("there are no spikes, so bits per spike are undefined")
        spikes, bins = weights @ self.spikes, weights @ self.bins
        null_rate = np.divide(spikes, bins, out=np.full_like(spikes, RATE_FLOOR), where=spikes > 0)
        gain = weights @ self.log_likelihood - (spikes * np.log(null_rate) - bins * null_rate).sum(1)
        total = spikes.sum(1)
        return np.divide(gain, np.log(2) * total, out=np.full_like(gain, np.nan), where=total > 0)


def bits_per_spike(rates: ArrayLike, spikes: ArrayLike) -> float:
    """The gain in Poisson log-likelihood over each neuron's mean count, per spike: `co-bps` and `fp-bps`.

    Rates are expected counts per bin. Entries where `spikes` is NaN are ignored.

    >>> round(bits_per_spike([[[1.0], [0.0]]], [[[1], [0]]]), 6)
    1.0
    """
    return unweighted(Likelihood.checked(rates, spikes))


@dataclass(frozen=True)
class PsthMatch:
    """Rates with, for each condition that has trials, those trials and the bins where its PSTH is defined."""

    rates: Parts
    psth: np.ndarray
    jitter: np.ndarray
    conditions: tuple[tuple[int, np.ndarray, np.ndarray], ...]

    @classmethod
    def of(cls, rates: Parts, psth: ArrayLike, members: Sequence[ArrayLike], jitter: ArrayLike | None) -> "PsthMatch":
        count, bins, _ = rates[0].shape
        truth = as_trials(psth, "psth")
        expected = (len(members), bins, sum(part.shape[2] for part in rates))
        if truth.shape != expected:
            raise SnnError(f"psth is shaped {truth.shape}, but eval_cond_idx and the rates call for {expected}")
        shifts = np.zeros(count) if jitter is None else np.asarray(jitter)
        if shifts.shape != (count,) or (shifts != np.round(shifts)).any():
            raise SnnError(f"eval_jitter: expected {count} whole numbers of bins, got {shifts.dtype} {shifts.shape}")
        conditions = []
        for condition, listed in enumerate(map(np.asarray, members)):
            trials = np.flatnonzero(listed) if listed.dtype == bool else listed.astype(int)
            if (outside := (trials < 0) | (trials >= count)).any():
                raise SnnError(f"eval_cond_idx[{condition}] lists trial {trials[outside][0]}, but there are {count}")
            kept = np.flatnonzero(~np.isnan(truth[condition, :, 0]))
            if not (trials.size and kept.size):
                continue
            if kept[0] < shifts[trials].max() or kept[-1] >= bins + shifts[trials].min():
                raise SnnError(f"eval_jitter moves a trial of condition {condition} off bins where psth is defined")
            conditions.append((condition, trials, kept))
        if not conditions:
            raise SnnError("eval_cond_idx: no condition with a psth has a trial")
        return cls(rates, truth, shifts.astype(int), tuple(conditions))

    @property
    def trials(self) -> int:
        return len(self.jitter)

    def score(self, weights: np.ndarray) -> np.ndarray:
        error, total, squares = np.zeros((3, len(weights), self.psth.shape[2]))
        rows = np.zeros((len(weights), 1))
        # Measured from one of its own values, a constant column has a spread of exactly zero.
        origin = self.psth[self.conditions[0][0], self.conditions[0][2][0]].astype(float)
        for condition, trials, kept in self.conditions:
            index = trials[:, None], kept - self.jitter[trials, None]
            rates = np.concatenate([part[index] for part in self.rates], -1, dtype=float)
            truth = self.psth[condition, kept].astype(float)
            drawn = weights[:, trials].sum(1, keepdims=True)
            miss = np.tensordot(weights[:, trials] / np.maximum(drawn, 1), rates, 1) - truth
            if not np.isfinite(miss).all():
                raise SnnError(f"the rates or psth are not finite in a scored bin of condition {condition}")
            present = drawn > 0
            error += present * np.einsum("rtn,rtn->rn", miss, miss)
            total += present * (truth - origin).sum(0)
            squares += present * np.square(truth - origin).sum(0)
            rows += present * len(kept)
        return np.where(rows[:, 0] > 0, mean_r2(error, squares - total**2 / np.maximum(rows, 1)), np.nan)


def psth_r2(
    rates: ArrayLike, psth: ArrayLike, conditions: Sequence[ArrayLike], jitter: ArrayLike | None = None
) -> float:
    """R² between each condition's mean rates and its PSTH, (condition, bin, neuron), averaged over neurons.

    `conditions` lists each condition's trials. A trial's rates are first moved `jitter` bins later.

    >>> psth_r2([[[0.0], [2.0]], [[2.0], [4.0]]], [[[1.0], [3.0]]], [[0, 1]])
    1.0
    """
    return unweighted(PsthMatch.of([as_trials(rates, "rates")], psth, conditions, jitter))


@dataclass(frozen=True)
class Timing:
    """Per trial: the neural speed, and the columns is_eye, theta, is_short, ts and tp."""

    speed: np.ndarray
    behavior: np.ndarray

    @classmethod
    def of(cls, rates: Parts, spikes: np.ndarray, behavior: ArrayLike) -> "Timing":
        columns = np.asarray(behavior, dtype=float)
        if spikes.shape[:2] != rates[0].shape[:2]:
            raise SnnError(f"rates have (trials, bins) {rates[0].shape[:2]}, but spikes {spikes.shape[:2]}")
        if columns.shape != (len(spikes), 5):
            raise SnnError(f"eval_behavior: expected shape {(len(spikes), 5)}, got {columns.shape}")
        speed = np.zeros(len(spikes))
        for trial in np.flatnonzero(~np.isnan(columns).all(1)):
            valid = ~np.isnan(spikes[trial, :, 0])
            path = np.concatenate([part[trial, valid] for part in rates], -1, dtype=float)
            if len(path) < 2 or not (np.isfinite(path).all() and np.isfinite(columns[trial, [0, 1, 2, 4]]).all()):
                raise SnnError(f"trial {trial} needs finite rates and eval_behavior, and two bins of held-out spikes")
            speed[trial] = np.linalg.norm(np.diff(path, axis=0), axis=1).mean()
        return cls(speed, columns)

    @property
    def trials(self) -> int:
        return len(self.speed)

    def score(self, weights: np.ndarray) -> np.ndarray:
        task = self.behavior[:, :3]
        groups = np.unique(task[~np.isnan(task[:, 0])], axis=0)
        if not len(groups):
            raise SnnError("eval_behavior: every trial is an outlier")
        correlations = []
        for group in groups:
            members = (task == group).all(1)
            if members.sum() < 2:
                raise SnnError(f"eval_behavior: (is_eye, theta, is_short) = {group.tolist()} has only one trial")
            w = weights[:, members]
            with np.errstate(invalid="ignore", divide="ignore"):
                pair = self.speed[members], self.behavior[members, 4]
                x, y = (v - v[0] - (w @ (v - v[0]) / w.sum(1))[:, None] for v in pair)
                r = (w * x * y).sum(1) / np.sqrt((w * x * x).sum(1) * (w * y * y).sum(1))
            correlations.append(np.where(np.count_nonzero(w, axis=1) > 1, r, np.nan))
        return np.mean(correlations, axis=0)


def tp_correlation(rates: ArrayLike, spikes: ArrayLike, behavior: ArrayLike) -> float:
    """Pearson's r between neural speed and the produced interval, averaged over DMFC's task groups. Lower is better.

    Speed is the mean length of the rates' step between the bins where the first neuron of `spikes` is not NaN.
    `behavior` is (trial, 5): is_eye, theta, is_short, ts, tp. Rows of NaN are left out.
    """
    return unweighted(Timing.of([as_trials(rates, "rates")], as_trials(spikes, "spikes"), behavior))

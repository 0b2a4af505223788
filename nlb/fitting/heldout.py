"""Scoring a model that reads every unit: on trials that it did not train on, with each unit hidden in its turn."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from snn.nlb.models.baseline import UNTUNED, Smoothing
from snn.nlb.models.spiking import Ensemble
from snn.nlb.recordings.binning import overlaps
from snn.nlb.scoring.metrics import bits_per_spike

_ONE_IN = 5  # Of the trials, one in this many is held out.
_BLOCKS = 25  # A continuous recording is held out by the block.
_FEWEST_KEPT = 0.7  # Of the trials, the share that should remain for training.
_GROUPS = 4  # The units are hidden a quarter at a time.
# These two limits bound the time and the memory of scoring, and above all of the baseline's regressions.
_MOST_VALUES, _MOST_REGRESSIONS = 10**7, 40


@dataclass(frozen=True)
class Split:
    """The trials of `counts` to train on, and those to score on."""

    counts: np.ndarray
    train: np.ndarray
    heldout: np.ndarray
    continuous: bool
    """Whether the trials are consecutive windows of one recording, each overlapping its neighbours."""

    @classmethod
    def of(
        cls, counts: np.ndarray, trials: np.ndarray, continuous: bool, seed: int, spans: np.ndarray | None = None
    ) -> "Split":
        """Hold out a fifth of `trials`, or none of fewer than five. No training window overlaps a held-out one.

        Args:
            spans: The (trial, 2) start and stop of every trial of `counts`, in seconds. Trials that overlap hold the
                same spikes, which a network would remember and so seem to predict.
        """
        if len(trials) < _ONE_IN:
            return cls(counts, trials, trials[:0], continuous)
        if continuous:
            block = np.arange(len(trials)) // max(1, len(trials) // _BLOCKS)
            heldout = trials[block % _ONE_IN == _ONE_IN // 2]
            train = np.setdiff1d(trials, [heldout - 1, heldout, heldout + 1])
            return cls(counts, _apart(train, heldout, spans), heldout, continuous)
        chosen = np.random.default_rng(seed % 2**64).permutation(len(trials)) < len(trials) // _ONE_IN
        if spans is not None and len(_apart(trials[~chosen], trials[chosen], spans)) < _FEWEST_KEPT * len(trials):
            # Scattered trials overlap too many others, so the middle fifth of the recording is held out instead.
            rank = np.argsort(np.argsort(spans[trials, 0], kind="stable"))
            chosen = rank * _ONE_IN // len(trials) == _ONE_IN // 2
        return cls(counts, _apart(trials[~chosen], trials[chosen], spans), trials[chosen], continuous)

    @property
    def is_scorable(self) -> bool:
        return self.counts.shape[2] > 1 and bool(self._scored_units().any())

    def co_bps(self, ensemble: Ensemble, every_unit: bool = False) -> float:
        """Unless `every_unit`, it is scored on the same units as the baseline."""

        def rates(counts: np.ndarray, hidden: np.ndarray, scored: np.ndarray) -> np.ndarray:
            return ensemble.predict(counts, ~hidden / np.mean(~hidden)).main[..., scored]

        return self._score(rates, every_unit)

    def smoothing_co_bps(self, bin_ms: float, sigma_ms: float = UNTUNED[0], alpha: float = UNTUNED[1]) -> float:
        train = self._sample(self.train)

        def rates(counts: np.ndarray, hidden: np.ndarray, scored: np.ndarray) -> np.ndarray:
            baseline = Smoothing.of(train[..., ~hidden], train[..., scored], sigma_ms / bin_ms, alpha)
            return baseline(counts[..., ~hidden]).main[..., np.count_nonzero(~hidden) :]

        return self._score(rates, False)

    def _score(self, predict: Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray], every_unit: bool) -> float:
        if not self.is_scorable:
            return math.nan
        counts, scored = self._sample(self.heldout), self._scored_units(every_unit)
        # The scored units are dealt to the groups first, so that every group has its share of them.
        group = np.argsort(np.argsort(~scored, kind="stable")) % _GROUPS
        rates = np.empty((*counts.shape[:2], np.count_nonzero(scored)), np.float32)
        for hidden in (group == index for index in np.unique(group[scored])):
            rates[..., hidden[scored]] = predict(counts, hidden, hidden & scored)
        return bits_per_spike(rates, counts[..., scored])

    def _scored_units(self, every_unit: bool = False) -> np.ndarray:
        """A mask of the units that fire in both sets of trials, or of as many as the baseline can afford."""
        fires = [(self._sample(trials) > 0).any((0, 1)) for trials in (self.train, self.heldout)]
        units = np.flatnonzero(fires[0] & fires[1])
        return np.isin(np.arange(self.counts.shape[2]), units if every_unit else _spread(units, _MOST_REGRESSIONS))

    def _sample(self, trials: np.ndarray) -> np.ndarray:
        return self.counts[_spread(trials, max(1, _MOST_VALUES // self.counts[0].size))]


def _apart(train: np.ndarray, heldout: np.ndarray, spans: np.ndarray | None) -> np.ndarray:
    """The trials of `train` that share no time with a held-out one."""
    return train if spans is None else train[~overlaps(spans[train, 0], spans[train, 1], spans[heldout])]


def _spread(items: np.ndarray, most: int) -> np.ndarray:
    """All of `items`, or `most` of them at even intervals."""
    return items if len(items) <= most else items[np.linspace(0, len(items) - 1, most).round().astype(int)]

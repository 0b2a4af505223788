"""Cuts a continuous recording, or very long trials, into overlapping segments, and joins their rates again."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from snn.nlb.recordings.binning import BinnedSpikes

_SEGMENT_MS, _FEWEST_BINS = 4000, 20
_LONGEST_TRIAL_MS, _LONGEST_TRIAL_BINS = 20_000, 1000
_BINS_AT_ONCE = 20_000


def is_long(bins: int, bin_ms: float) -> bool:
    """Whether trials are too long to fit whole. The model sums narrow bins into steps, so both limits count."""
    return bins > _LONGEST_TRIAL_BINS and bins * bin_ms > _LONGEST_TRIAL_MS


def segment_bins(bin_ms: float) -> int:
    return max(round(_SEGMENT_MS / bin_ms), _FEWEST_BINS)


@dataclass(frozen=True)
class Segments:
    """Segments of (trial, bin, unit) counts. Each has `bins` bins, and shares a quarter of them with the next."""

    counts: np.ndarray
    bins: int
    starts: list[tuple[int, int]]
    """The trial and the first bin of each segment. Segments in which nothing was observed are not listed."""

    @classmethod
    def of(cls, counts: np.ndarray, bins: int | None) -> "Segments":
        """With `bins` None, each trial is one segment."""
        total = counts.shape[1]
        bins = total if bins is None else min(bins, total)
        overlap = bins // 4
        firsts = range(0, max(total - overlap, 1), bins - overlap)
        starts = [(trial, first) for trial in range(len(counts)) for first in firsts]
        return cls(counts, bins, [(t, b) for t, b in starts if not np.isnan(counts[t, b : b + bins]).all()])

    def cut(self, chosen: slice = slice(None)) -> np.ndarray:
        """The counts of the chosen segments, as (segment, bin, unit), with NaN after the end of a trial."""
        starts = self.starts[chosen]
        segments = np.full((len(starts), self.bins, self.counts.shape[2]), np.nan, np.float32)
        for segment, (trial, first) in zip(segments, starts, strict=True):
            part = self.counts[trial, first : first + self.bins]
            segment[: len(part)] = part
        return segments

    def spans(self, spikes: BinnedSpikes) -> np.ndarray:
        """The (segment, 2) start and stop of each segment on the recording's clock, in seconds."""
        trials, firsts = np.transpose(self.starts)
        bins = np.stack([firsts, np.minimum(firsts + self.bins, spikes.lengths[trials])], 1)
        return spikes.event_times_s[trials, None] + (spikes.times_ms[0] + (bins - 0.5) * spikes.bin_ms) / 1000

    def rates(self, predict: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Predict a few segments at a time, and join them. Bins in which no unit was observed are NaN.

        A model knows least at a segment's edges, so one segment fades out while the next fades in.
        """
        position = np.arange(self.bins, dtype=np.float32)
        fade = np.minimum(np.minimum(position, position[::-1]) + 1, self.bins // 4 + 1)
        rates, weights = np.zeros(self.counts.shape, np.float32), np.zeros(self.counts.shape[:2], np.float32)
        batch = max(1, _BINS_AT_ONCE // self.bins)
        for index in range(0, len(self.starts), batch):
            chosen = slice(index, index + batch)
            for predicted, (trial, first) in zip(predict(self.cut(chosen)), self.starts[chosen], strict=True):
                bins = min(self.bins, self.counts.shape[1] - first)
                rates[trial, first : first + bins] += fade[:bins, None] * predicted[:bins]
                weights[trial, first : first + bins] += fade[:bins]
        weights[np.isnan(self.counts).all(2)] = np.nan
        rates /= weights[..., None]
        return rates

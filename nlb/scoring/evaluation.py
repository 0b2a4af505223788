"""Scoring a submission against a target, in the official layouts."""

import math
import warnings
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from snn.errors import SnnError
from snn.nlb.data.datasets import BIN_WIDTHS_MS, DATASETS, BinnedDataset
from snn.nlb.data.files import Source, load, naming, opened
from snn.nlb.scoring.decoding import Decoding
from snn.nlb.scoring.metrics import (
    RATE_FLOOR,
    Likelihood,
    PsthMatch,
    Statistics,
    Timing,
    as_trials,
    check_counts,
    check_rates,
    unweighted,
)
from snn.nlb.scoring.scores import Report, Score

_SETS = ("heldin", "heldout")
_RESAMPLES_AT_ONCE = 50  # Bounds the (resample, bin, neuron) means that the PSTH bootstrap holds.


def evaluate(target: Source, submission: Source) -> list[dict[str, dict[str, float]]]:
    """Score a submission, and return what `nlb_tools.evaluation.evaluate` returns.

    Each argument is an HDF5 path or a nested mapping. A warning says what was left out or looks wrong.
    """
    result = report(target, submission, resamples=0)
    if result.notes:
        warnings.warn("\n".join(result.notes), stacklevel=2)
    return result.official()


def report(target: Source, submission: Source, *, resamples: int = 500, seed: int = 0) -> Report:
    """Score a submission, with standard errors from `resamples` bootstrap draws of the evaluation trials."""
    if resamples < 0 or resamples == 1:
        raise SnnError(f"resamples must be 0 or at least 2, got {resamples}")
    scores: dict[BinnedDataset, dict[str, Score]] = {}
    notes: list[str] = []
    with opened(target) as targets, opened(submission) as submissions:
        for pair in pairs(targets, submissions, notes):
            with naming(pair.dataset):
                scores[pair.dataset] = {name: _score(name, stats, resamples, seed) for name, stats in pair.statistics()}
            notes += [f"{pair.dataset}: {note}" for note in pair.notes]
    return Report(scores, tuple(notes))


def _score(metric: str, statistics: Statistics, resamples: int, seed: int) -> Score:
    with naming(metric):
        value, count = unweighted(statistics), statistics.trials
    rng, draws = np.random.default_rng(seed), []
    for start in range(0, resamples if count > 1 else 0, _RESAMPLES_AT_ONCE):
        weights = rng.multinomial(count, np.full(count, 1 / count), min(_RESAMPLES_AT_ONCE, resamples - start))
        draws += [draw for draw in statistics.score(weights.astype(float)) if math.isfinite(draw)]
    return Score(value, float(np.std(draws, ddof=1)) if len(draws) > 1 else math.nan)


def pairs(targets: Mapping[str, Any], submissions: Mapping[str, Any], notes: list[str]) -> Iterator["Pair"]:
    """Each submitted group with its target, in scoring order. Those without one are added to `notes`."""
    if not submissions:
        raise SnnError("the submission is empty")
    for name, entry in submissions.items():
        if not isinstance(entry, Mapping):
            raise SnnError(f"the submission has {name!r} at its top level; put the rates in a group named by dataset")
    groups = sorted((BinnedDataset.parse(str(name)) for name in submissions), key=lambda group: group.rank)
    if "eval_spikes_heldout" in targets:
        targets = {str(_input_file_group(targets, groups)): targets}
    found = [group for group in groups if isinstance(targets.get(str(group)), Mapping)]
    for group in groups:
        if group in found:
            yield Pair(group, targets[str(group)], submissions[str(group)])
            continue
        problem = f"the target has no group {str(group)!r}"
        for other in (BinnedDataset(group.name, width) for width in BIN_WIDTHS_MS):
            if str(other) in targets and other not in groups:
                raise SnnError(f"{problem}: its bin width for {group.name} is {other.bin_ms} ms, not {group.bin_ms}")
        if not found:
            raise SnnError(f"{problem} and no 'eval_spikes_heldout'; it holds {', '.join(map(str, targets))}")
        notes.append(f"{group}: left out, as {problem}")


def _input_file_group(inputs: Mapping[str, Any], groups: list[BinnedDataset]) -> BinnedDataset:
    """A validation input file has no groups, but holds the held-out spikes of one."""
    if len(groups) > 1:
        raise SnnError(f"the target has no groups, so it cannot tell {', '.join(map(str, groups))} apart")
    (group,) = groups
    bins = np.shape(inputs["eval_spikes_heldout"])[1:2]
    if group.name in DATASETS and bins != (expected := DATASETS[group.name].bins(group.bin_ms),):
        raise SnnError(f"{group} has {expected} bins at its bin width, but eval_spikes_heldout does not")
    return group


class Pair:
    """One group's target and submission. Arrays are read and checked when a metric first needs them."""

    def __init__(self, dataset: BinnedDataset, target: Mapping[str, Any], submission: Mapping[str, Any]) -> None:
        self.dataset, self.target, self.submission = dataset, target, submission
        self.notes: list[str] = []

    def statistics(self) -> Iterator[tuple[str, Statistics]]:
        """Each metric that the target has the inputs for, in the official order."""
        yield "co-bps", self._likelihood(self.rates[1:], [self.spikes], "eval_spikes_heldout")
        if behavior := (self.timing() if self.dataset.timing else self.decoding()):
            yield "tp corr" if self.dataset.timing else "vel R2", behavior
        if (self.dataset.name != "mc_rtt" or "psth" in self.target) and self._has("psth R2", "psth", "eval_cond_idx"):
            members = load(self.target, "eval_cond_idx")
            yield "psth R2", PsthMatch.of(self.rates, load(self.target, "psth"), members, self._optional("eval_jitter"))
        if forecast := self._forecast():
            yield "fp-bps", forecast

    @cached_property
    def spikes(self) -> np.ndarray:
        return self._spikes("eval_spikes_heldout")

    @cached_property
    def rates(self) -> list[np.ndarray]:
        """The evaluation trials' held-in and held-out rates."""
        padding = np.isnan(self.spikes)
        heldout = self._rates("eval_rates_heldout", "eval_spikes_heldout", self.spikes.shape, padding)
        unscored = padding.any(2, keepdims=True)
        if not self.dataset.timing and np.shape(self.target.get("eval_behavior", ()))[:2] == unscored.shape[:2]:
            unscored = unscored | self._undecoded("eval")
        return [self._rates("eval_rates_heldin", "eval_spikes_heldout", self.spikes.shape[:2], unscored), heldout]

    def timing(self) -> Timing | None:
        if not self._has("tp corr", "eval_behavior"):
            return None
        return Timing.of(self.rates, self.spikes, load(self.target, "eval_behavior"))

    def decoding(self) -> Decoding | None:
        keys = [f"train_rates_{name}" for name in _SETS]
        if not (self._has("vel R2", "train_behavior", "eval_behavior") and self._submitted("vel R2", keys)):
            return None
        padding = self._undecoded("train")
        train = [self._rates(key, "train_behavior", padding.shape[:2], padding) for key in keys]
        for name, fitted, scored in zip(_SETS, train, self.rates, strict=True):
            if fitted.shape[2] != scored.shape[2]:
                raise SnnError(f"train_rates_{name} has {fitted.shape[2]} neurons, eval_rates_{name} {scored.shape[2]}")
        known, truth = load(self.target, "train_behavior"), load(self.target, "eval_behavior")
        masks = self._optional("train_decode_mask"), self._optional("eval_decode_mask")
        return Decoding.of(train, known, self.rates, truth, *masks)

    def _forecast(self) -> Likelihood | None:
        rate_keys = [f"eval_rates_{name}_forward" for name in _SETS]
        spike_keys = [f"eval_spikes_{name}_forward" for name in _SETS]
        if not (self._submitted("fp-bps", rate_keys) and self._has("fp-bps", *spike_keys)):
            return None
        spikes = [self._spikes(key) for key in spike_keys]
        if spikes[0].shape[:2] != spikes[1].shape[:2]:
            raise SnnError(f"{' and '.join(spike_keys)} are shaped {spikes[0].shape} and {spikes[1].shape}")
        rates = [self._rates(r, s, n.shape, np.isnan(n)) for r, s, n in zip(rate_keys, spike_keys, spikes, strict=True)]
        return self._likelihood(rates, spikes, " and ".join(spike_keys))

    def _likelihood(self, rates: list[np.ndarray], spikes: list[np.ndarray], keys: str) -> Likelihood:
        if missed := sum(np.count_nonzero((r == 0) & (n > 0)) for r, n in zip(rates, spikes, strict=True)):
            self.notes.append(f"{missed} bins with spikes in {keys} have a rate of 0, scored as {RATE_FLOOR}")
        likelihood = Likelihood.of(rates, spikes)
        if not likelihood.spikes.any():
            raise SnnError(f"there are no spikes in {keys}, so bits per spike are undefined")
        return likelihood

    def _has(self, metric: str, *keys: str) -> bool:
        if missing := [key for key in keys if key not in self.target]:
            self.notes.append(f"{metric} is left out, as the target lacks {' and '.join(missing)}")
        return not missing

    def _submitted(self, metric: str, pair: list[str]) -> bool:
        missing = [key for key in pair if key not in self.submission]
        if len(missing) == 1:
            raise SnnError(f"the submission lacks {missing[0]!r}; {' and '.join(pair)} come as a pair")
        if missing:
            self.notes.append(f"{metric} is left out, as the submission lacks {' and '.join(pair)}")
        return not missing

    def _optional(self, key: str) -> Any:
        return load(self.target, key) if key in self.target else None

    def _undecoded(self, split: str) -> np.ndarray:
        """(trial, bin, 1): the bins that no decoder reads."""
        skipped = np.isnan(as_trials(load(self.target, f"{split}_behavior"), f"{split}_behavior")[..., :1])
        mask = self._optional(f"{split}_decode_mask")
        if np.ndim(mask) == 2 and len(mask) == len(skipped):
            skipped[~np.asarray(mask).any(1)] = True
        return skipped

    def _spikes(self, key: str) -> np.ndarray:
        with naming("target"):
            spikes = as_trials(load(self.target, key), key)
        check_counts(spikes, key)
        return spikes

    @cached_property
    def _mean_count(self) -> float:
        return float(np.nansum(self.spikes, dtype=float) / max(1, np.count_nonzero(~np.isnan(self.spikes))))

    def _rates(self, key: str, against: str, shape: tuple[int, ...], padding: np.ndarray) -> np.ndarray:
        """Rates whose leading axes are `shape`, like those of the target's key `against`."""
        with naming("submission"):
            rates = as_trials(load(self.submission, key), key)
        if rates.shape[: len(shape)] != shape:
            hint = "; the bin widths seem to differ" if rates.shape[1] / shape[1] in (4, 2, 0.5, 0.25) else ""
            raise SnnError(f"{key} is shaped {rates.shape}, but {against} calls for {shape}{hint}")
        check_rates(rates, key, padding)
        some = slice(None, None, max(1, len(rates) // 32))
        sample = rates[some][~np.broadcast_to(padding, rates.shape)[some]]
        # Hz are 1000 / bin_ms times too large. A quarter of that is still far beyond any difference between neurons.
        if sample.size and sample.mean(dtype=float) > max(4, 250 / self.dataset.bin_ms) * self._mean_count > 0:
            self.notes.append(
                f"{key} looks like Hz: its mean is {sample.mean(dtype=float):.3g}, and the mean held-out count is "
                f"{self._mean_count:.3g}. Rates are expected counts per bin: "
                f"multiply Hz by {self.dataset.bin_ms / 1000}"
            )
        return rates

"""Choosing the settings for a lab's own counts, by scoring short fits of one network on held-out training trials."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from snn.execution.spec import resolve_device
from snn.nlb.data.trials import Trials
from snn.nlb.fitting.ensembles import Options, assemble, train_members
from snn.nlb.fitting.examples import TrainingSet, bins_per_step
from snn.nlb.fitting.heldout import Split
from snn.nlb.fitting.member import Member, plan_ensemble
from snn.nlb.models.settings import Settings

Changes = Mapping[str, Any]

_START: Changes = {
    "step_ms": 20,
    "smooth_ms": 20.0,
    "latents": 16,
    "clock": 0,
    "updates": 300,
    "weight_decay": 1.0,
    "dropout": 0.3,
    "mask": 0.3,
    "members": 1,
    "template_members": 0,
}
# Each round tries its changes on the best settings so far.
_REGULARISATION = [{"weight_decay": 0.3, "dropout": 0.0}, {"weight_decay": 3.0, "dropout": 0.5}]
_SMOOTHING = [{"smooth_ms": 0.0}, {"step_ms": 40, "smooth_ms": 50.0}, {"step_ms": 100, "smooth_ms": 150.0}]
_LATENTS = [{"latents": 8}, {"latents": 40}]
_CLOCK = [{"clock": 12}, {"clock": 32}]
_LENGTHS = [{"updates": 150}, {"updates": 600}]

_MOST_UPDATES = 2400
_FEWEST_UPDATES = 50  # Shorter fits cannot tell settings apart.
_ENSEMBLE_UPDATES = 2400  # Short fits mean little data, where more members help most.
_LONGEST_EXCERPT, _BATCH_STEPS = 64, 800
_MOST_TEMPLATE_VALUES, _MOST_TEMPLATE_STEPS = 5 * 10**6, 500  # Templates pay where there is little data.


def training_set(counts: np.ndarray, bin_ms: float, step_ms: float) -> TrainingSet:
    """Every unit as an input, in excerpts.

    An excerpt is shorter than a trial, so that a network cannot tell the time from how long it has been running.
    """
    excerpt = _excerpt(counts.shape[1], bin_ms, step_ms)
    return TrainingSet.of(Trials(counts, counts[..., :0]), bin_ms, step_ms, excerpt)


def _excerpt(bins: int, bin_ms: float, step_ms: float) -> int:
    return min(math.ceil(0.8 * math.ceil(bins / bins_per_step(step_ms, bin_ms))), _LONGEST_EXCERPT)


def choose_settings(split: Split, bin_ms: float, fixed: Changes, options: Options, store: Path | None) -> Settings:
    """The best settings that a search finds, with those in `fixed` as they are given."""
    search = _Search(split, bin_ms, fixed, options, store)
    if split.is_scorable and fixed.get("updates", _FEWEST_UPDATES) >= _FEWEST_UPDATES:
        search.run()
    settings = search.settings({})
    size = min(max(_ENSEMBLE_UPDATES // settings.updates, 2), 6)
    drawn = size * 2 // 3 if search.best["template_members"] else 0
    return replace(settings, **{"members": size - drawn, "template_members": drawn, **fixed})


class _Search:
    """Tries a few values of one setting at a time."""

    def __init__(self, split: Split, bin_ms: float, fixed: Changes, options: Options, store: Path | None) -> None:
        self.best = dict(_START)
        self._split, self._bin_ms, self._fixed, self._options, self._store = split, bin_ms, fixed, options, store
        self._sets: dict[int, TrainingSet] = {}
        self._scores: dict[str, float] = {}

    def run(self) -> None:
        # The clock comes first. Where spikes depend only on the time, all settings without one would score alike.
        if not self._split.continuous:
            self._try("clock", _CLOCK)
        self._try("regularisation", _REGULARISATION)
        self._try("smoothing", _SMOOTHING)
        self._try("latents", _LATENTS)
        if not self._split.continuous:
            counts = self._data(self.settings({})).counts
            small = counts.size <= _MOST_TEMPLATE_VALUES and len(counts) <= _MOST_TEMPLATE_STEPS
            if small and "template_members" not in self._fixed:
                self._try("templates", [{"template_members": 1}])
        self._try("length", _LENGTHS)
        longest = _LENGTHS[-1]["updates"]
        while self.best["updates"] == longest < _MOST_UPDATES:
            longest *= 2
            self._try("length", [{"updates": longest}])

    def settings(self, changes: Changes) -> Settings:
        settings = Settings(**{**self.best, **changes, **self._fixed})
        excerpt = _excerpt(self._split.counts.shape[1], self._bin_ms, settings.step_ms)
        return replace(settings, batch_size=self._fixed.get("batch_size", min(_BATCH_STEPS // excerpt, 32)))

    def _try(self, what: str, candidates: Sequence[Changes]) -> None:
        """Keep the candidate that scores best, or none if the present settings do."""
        candidates = [{}, *candidates]
        members = [self._member(changes) for changes in candidates]
        if len({member.digest for member in members}) == 1:  # The user has fixed these settings.
            return
        new, options = [member for member in members if member.digest not in self._scores], self._options
        for member, trained in zip(new, train_members(new, options, self._store, f"choosing {what}"), strict=True):
            model = assemble([trained], self._bin_ms, options.backend)
            model.to(resolve_device(options.device, options.backend))
            self._scores[member.digest] = self._split.co_bps(model, every_unit=True)
        self.best |= candidates[int(np.argmax([self._scores[member.digest] for member in members]))]

    def _member(self, changes: Changes) -> Member:
        settings = self.settings(changes)
        if "updates" in self._fixed:
            settings = replace(settings, updates=min(settings.updates, _START["updates"]))
        first = plan_ensemble(self._data(settings), replace(settings, template_members=0), self._options.seed)[0]
        return replace(first, templates=bool({**self.best, **changes}["template_members"]))

    def _data(self, settings: Settings) -> TrainingSet:
        if (bins := bins_per_step(settings.step_ms, self._bin_ms)) not in self._sets:
            self._sets[bins] = training_set(self._split.counts[self._split.train], self._bin_ms, settings.step_ms)
        return self._sets[bins]

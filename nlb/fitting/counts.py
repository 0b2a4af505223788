"""Fitting a lab's own counts, with every unit as an input."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from snn.errors import SnnError
from snn.execution.spec import resolve_device
from snn.nlb.data.files import PathLike
from snn.nlb.data.rates import Rates
from snn.nlb.fitting.choosing import choose_settings, training_set
from snn.nlb.fitting.ensembles import (
    Checkpoint,
    Options,
    assemble,
    read_members,
    train_members,
    write_members,
)
from snn.nlb.fitting.heldout import Split
from snn.nlb.fitting.member import plan_ensemble
from snn.nlb.models.settings import Settings
from snn.nlb.models.spiking import Ensemble
from snn.nlb.scoring.metrics import as_trials, check_counts
from snn.storage import check_format, read_json, write_json

FORMAT = 1
_INDEX = "model.json"


@dataclass(frozen=True)
class CountsFit:
    """An ensemble that reads and predicts every unit.

    Its scores are of held-out trials and hidden units. They are NaN if there were too few of either.
    """

    FILES: ClassVar[tuple[str, ...]] = ("member-*/*", _INDEX)
    """What `save` writes."""

    checkpoints: list[Checkpoint] = field(repr=False)
    settings: Settings
    bin_ms: float
    co_bps: float
    smoothing_co_bps: float
    backend: str = "auto"

    @cached_property
    def ensemble(self) -> Ensemble:
        return assemble(self.checkpoints, self.bin_ms, self.backend)

    @property
    def units(self) -> int:
        return self.ensemble.layout.heldin

    def predict(self, counts: np.ndarray, device: torch.device | str = "cpu") -> Rates:
        """Expected counts and the members' latents for (trial, bin, unit) counts of any length.

        Each trial runs to its last observed bin, so its padding changes nothing. There, a unit gets its mean rate.
        """
        counts = _checked(counts)
        if counts.shape[2] != self.units:
            raise SnnError(f"the model was fitted on {self.units} units, but the counts are shaped {counts.shape}")
        ensemble, (trials, bins, _) = self.ensemble.to(device), counts.shape
        mean = ensemble.get_buffer("members.0.mean").cpu().numpy() * (self.bin_ms / ensemble.layout.step_ms)
        rates = np.tile(mean, (trials, bins, 1))
        latents = np.zeros((trials, bins, len(self.checkpoints) * self.settings.latents), np.float32)
        lengths = (~np.isnan(counts).all(2) * np.arange(1, bins + 1)).max(1)
        for length in np.unique(lengths[lengths > 0]):
            part = lengths == length, slice(length)
            found = ensemble.predict(counts[part])
            rates[part], latents[part] = found.main, found.latents
        return Rates(rates, latents=latents)

    def save(self, folder: PathLike) -> None:
        scores = {name: getattr(self, name) for name in ("co_bps", "smoothing_co_bps")}
        stored = {"format": FORMAT, "bin_ms": self.bin_ms, "settings": asdict(self.settings)}
        stored |= {name: None if math.isnan(score) else score for name, score in scores.items()}
        write_json(Path(folder, _INDEX), stored | {"members": write_members(self.checkpoints, folder, "member")})

    @classmethod
    def load(cls, folder: PathLike) -> "CountsFit":
        stored = read_json(path := Path(folder, _INDEX))
        check_format(path, stored.get("format") if isinstance(stored, dict) else None, FORMAT)
        if missing := {"members", "settings", "bin_ms", "co_bps", "smoothing_co_bps"} - stored.keys():
            raise SnnError(f"{path} is altered: it lacks {sorted(missing)}")
        ours, smoothing = (
            math.nan if stored[name] is None else stored[name] for name in ("co_bps", "smoothing_co_bps")
        )
        return cls(
            read_members(path, stored["members"]), Settings(**stored["settings"]), stored["bin_ms"], ours, smoothing
        )


def fit_counts(
    counts: np.ndarray,
    bin_ms: float,
    *,
    continuous: bool = False,
    spans: np.ndarray | None = None,
    fixed: Mapping[str, Any] | None = None,
    options: Options | None = None,
    store: Path | None = None,
) -> CountsFit:
    """Fit (trial, bin, unit) counts, with NaN where a unit is unobserved or a trial has ended.

    A fifth of the trials is set aside, and the others choose the settings. One ensemble then trains on those others and
    is scored on the fifth. A second, which is returned, trains on all trials.

    Args:
        continuous: The trials are consecutive windows of one recording, and overlap by at most half.
        spans: The (trial, 2) start and stop of each trial in seconds, if trials may overlap. No trial that overlaps a
            held-out one is then trained on for a score.
        fixed: Values for fields of `Settings`, which are then not chosen.
        store: A folder for the networks that have finished, from which a killed fit resumes.
    """
    counts, options = _checked(counts), options or Options()
    if not 0 < bin_ms < math.inf:
        raise SnnError(f"bin_ms must be positive, got {bin_ms}")
    if not any((trial > 0).any() for trial in counts):
        raise SnnError("there are no spikes in the counts")
    device = resolve_device(options.device, options.backend)
    outer = Split.of(counts, np.arange(len(counts)), continuous, options.seed, spans)
    inner = Split.of(counts, outer.train, continuous, options.seed, spans)
    settings = choose_settings(inner, bin_ms, fixed or {}, options, store)

    def train(trials: np.ndarray, label: str) -> list[Checkpoint]:
        members = plan_ensemble(training_set(trials, bin_ms, settings.step_ms), settings, options.seed)
        return train_members(members, options, store, label)

    checkpoints, score = train(counts, "members"), math.nan
    if outer.is_scorable:
        score = outer.co_bps(assemble(train(counts[outer.train], "scoring"), bin_ms, options.backend).to(device))
    return CountsFit(checkpoints, settings, float(bin_ms), score, outer.smoothing_co_bps(bin_ms), options.backend)


def _checked(counts: np.ndarray) -> np.ndarray:
    counts = as_trials(counts, "counts")
    check_counts(counts, "counts")
    return counts

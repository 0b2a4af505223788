"""Fitting a lab's own counts, with every unit as an input."""

import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from snn.nlb.data.files import PathLike
from snn.nlb.data.rates import Rates
from snn.nlb.data.trials import Trials, from_arrays
from snn.nlb.fitting.runs import Options, _train
from snn.nlb.models.baseline import Smoothing
from snn.nlb.models.settings import Settings
from snn.nlb.models.spiking import Ensemble, RateModel
from snn.nlb.scoring.metrics import bits_per_spike
from snn.storage import read_checkpoint, read_json, write_json

_BIN_MS = 20


@contextmanager
def finished_members(out_dir: PathLike) -> Iterator[Path]:
    """The folder in which a fit keeps the members that have finished. It is removed if the block succeeds."""
    store = Path(out_dir, "members.snnfuse-partial")
    yield store
    shutil.rmtree(store, ignore_errors=True)


@dataclass(frozen=True)
class CountsFit:
    """An ensemble that reads and predicts every unit, and how well it predicts units that are hidden from it."""

    FILES: ClassVar[tuple[str, ...]] = ("member-*/*", "model.json")

    checkpoints: list[dict[str, Any]]
    settings: Settings
    bin_ms: float
    units: int
    co_bps: float
    smoothing_co_bps: float

    def predict(self, counts: np.ndarray, device: torch.device | str = "cpu") -> Rates:
        """Expected counts and the members' latents for (trial, bin, unit) counts, with NaN where unobserved."""
        members = [RateModel.from_payload(stored["nlb"]) for stored in self.checkpoints]
        for member, stored in zip(members, self.checkpoints, strict=True):
            member.load_state_dict({k.removeprefix("model."): v for k, v in stored["state_dict"].items()})
        ensemble = Ensemble(members, _BIN_MS).to(device)
        (trials, bins, _), window = counts.shape, ensemble.layout.window_ms // _BIN_MS
        padded = np.pad(counts.astype(np.float32), ((0, 0), (0, -bins % window), (0, 0)), constant_values=np.nan)
        found = ensemble(padded.reshape(-1, window, self.units))
        rates, latents = (part.reshape(trials, -1, part.shape[2])[:, :bins] for part in (found.main, found.latents))
        return Rates(rates, latents=latents)

    def save(self, folder: PathLike) -> None:
        for index, stored in enumerate(self.checkpoints):
            Path(folder, f"member-{index}").mkdir()
            torch.save(stored, Path(folder, f"member-{index}", "last.ckpt"))
        facts = {**vars(self), "checkpoints": len(self.checkpoints), "settings": asdict(self.settings)}
        write_json(Path(folder, "model.json"), facts)

    @classmethod
    def load(cls, folder: PathLike) -> "CountsFit":
        facts = read_json(Path(folder, "model.json"))
        stored = [
            read_checkpoint(Path(folder, f"member-{index}", "last.ckpt")) for index in range(facts["checkpoints"])
        ]
        return cls(**facts | {"checkpoints": stored, "settings": Settings(**facts["settings"])})


def fit_counts(
    counts: np.ndarray,
    bin_ms: float,
    *,
    continuous: bool = False,
    fixed: Mapping[str, Any] | None = None,
    options: Options = Options(),
    store: Path | None = None,
) -> CountsFit:
    """Fit (trial, bin, unit) counts, with NaN where a unit is unobserved or a trial has ended."""
    settings = Settings(members=2, template_members=0, updates=300, clock=0 if continuous else 12)
    settings, data = replace(settings, **(fixed or {})), from_arrays(counts, _BIN_MS)
    with tempfile.TemporaryDirectory() as scratch:
        scored, _ = _train(data.training_trials(), _BIN_MS, Path(scratch), "scored", settings, options)
        _, names = _train(Trials(counts, counts[..., :0]), _BIN_MS, Path(scratch), "member", settings, options)
        checkpoints = [read_checkpoint(Path(scratch, name)) for name in names]
    heldin, heldout = data.eval.heldin, data.eval.heldout
    assert heldout is not None
    ours, smoothing = (
        bits_per_spike(model(heldin).main[..., heldin.shape[2] :], heldout) for model in (scored, Smoothing.fit(data))
    )
    return CountsFit(checkpoints, settings, bin_ms, counts.shape[2], ours, smoothing)

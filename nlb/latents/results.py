"""The latents and rates of a recording, and the two files that hold them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from snn.errors import SnnError
from snn.nlb.latents.axes import LatentAxes
from snn.nlb.recordings.binning import BinnedSpikes
from snn.nlb.recordings.tables import Table
from snn.storage import check_format, read_arrays, read_json, write_arrays, write_json
from snn.storage.files import PathLike

FORMAT = 1
ARRAYS_FILE, SUMMARY_FILE = "latents.npz", "latents.json"
_BINNED_ARRAYS = ("counts", "times_ms", "event_times_s", "lengths")
_AXES_ARRAYS = tuple(each.name for each in fields(LatentAxes))


@dataclass(frozen=True)
class Latents:
    """What `fit_latents` and `apply_latents` return. Trials and units are in the order of `spikes`."""

    spikes: BinnedSpikes
    rates: np.ndarray = field(repr=False)
    """(trial, bin, unit) expected counts per bin. A bin in which no unit was observed is NaN."""
    latents: np.ndarray = field(repr=False)
    """(trial, bin, latent), with NaN in the same bins."""
    axes: LatentAxes = field(repr=False)
    co_bps: float
    """The fit's bits per spike on held-out units of held-out trials, or NaN if there were too few."""
    smoothing_co_bps: float
    """The same score for the smoothing baseline."""

    @property
    def verdict(self) -> str:
        """Whether the held-out scores support using these latents, in words."""
        if math.isnan(self.co_bps) or math.isnan(self.smoothing_co_bps):
            return "These latents are unchecked: there were too few trials, units or spikes to hold some out."
        scores = f"Held-out co-bps: {self.co_bps:.4f}, against {self.smoothing_co_bps:.4f} for smoothing."
        if self.co_bps <= 0:
            return f"{scores} Do not trust these latents: they predict held-out units no better than mean rates do."
        if self.co_bps <= self.smoothing_co_bps:
            return f"{scores} Prefer smoothed spikes: these latents predict held-out units no better."
        return f"{scores} These latents predict held-out units better than smoothed spikes do."

    def write(self, folder: Path, facts: Mapping[str, Any]) -> None:
        """Write both files into a draft of an output folder. `facts` are added to the summary."""
        spikes = self.spikes
        arrays = {"latents": self.latents, "rates": self.rates, "trial_ids": spikes.trials.ids}
        arrays |= {"unit_ids": spikes.units.ids, **{name: getattr(spikes, name) for name in _BINNED_ARRAYS}}
        arrays |= vars(self.axes)
        for prefix, table in (("trials", spikes.trials), ("units", spikes.units)):
            arrays |= {f"{prefix}.{name}": values for name, values in table.columns.items()}
        write_arrays(folder / ARRAYS_FILE, arrays)
        scores = {"co-bps": self.co_bps, "smoothing co-bps": self.smoothing_co_bps}
        summary = {
            "format": FORMAT,
            **{name: None if math.isnan(score) else float(score) for name, score in scores.items()},
            "verdict": self.verdict,
            "notes": spikes.notes,
            "bin_ms": spikes.bin_ms,
            "align": spikes.align,
            "window": spikes.window,
            "end": spikes.end,
        }
        write_json(folder / SUMMARY_FILE, summary | dict(facts))

    @classmethod
    def load(cls, folder: PathLike) -> "Latents":
        """Read the results in a folder."""
        summary, arrays = read_summary(folder), read_arrays(Path(folder, ARRAYS_FILE))

        def table(prefix: str, ids: str) -> Table:
            own = {key.removeprefix(f"{prefix}."): arrays[key] for key in arrays if key.startswith(f"{prefix}.")}
            return Table(f"the table of {prefix}", arrays[ids], own)

        stored: dict[str, Any] = summary | arrays
        spikes = BinnedSpikes(
            **{name: stored[name] for name in (*_BINNED_ARRAYS, "bin_ms", "align", "end")},
            window=summary["window"] and tuple(summary["window"]),
            trials=table("trials", "trial_ids"),
            units=table("units", "unit_ids"),
            notes=tuple(summary["notes"]),
        )
        ours, smoothing = (math.nan if summary[key] is None else summary[key] for key in ("co-bps", "smoothing co-bps"))
        return cls(spikes, arrays["rates"], arrays["latents"], _axes(arrays), ours, smoothing)


def read_summary(folder: PathLike) -> dict[str, Any]:
    path = Path(folder, SUMMARY_FILE)
    if not path.is_file():
        raise SnnError(f"{folder} is not a finished run of `snn nlb latents`: it has no {SUMMARY_FILE}")
    summary = read_json(path)
    check_format(path, summary.get("format") if isinstance(summary, dict) else None, FORMAT)
    return summary


def read_axes(folder: PathLike) -> tuple[LatentAxes, np.ndarray]:
    """A run's axes and the ids of its units, without reading its rates."""
    arrays = read_arrays(Path(folder, ARRAYS_FILE), [*_AXES_ARRAYS, "unit_ids"])
    return _axes(arrays), arrays["unit_ids"]


def _axes(arrays: Mapping[str, np.ndarray]) -> LatentAxes:
    return LatentAxes(**{name: arrays[name] for name in _AXES_ARRAYS})

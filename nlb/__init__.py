"""Latents and rates from recorded spikes, and the Neural Latents Benchmark's data and metrics for any model's rates.

Names load on first use, so scoring imports neither PyTorch nor scikit-learn.
"""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "data.datasets": ("BinnedDataset", "DATASETS"),
    "data.files": ("write_h5",),
    "data.rates": ("Rates", "submission"),
    "data.reaching": ("generate_reaching",),
    "data.trials": ("Data", "Trials", "from_arrays", "read_data", "split_masks"),
    "fitting.counts": ("CountsFit", "fit_counts"),
    "fitting.runs": ("Options", "Run", "cross_validate", "fit"),
    "latents.plots": ("plot_rates", "plot_trajectories"),
    "latents.results": ("Latents",),
    "latents.runs": ("apply_latents", "fit_latents"),
    "models.baseline": ("Smoothing",),
    "models.bundles": ("BundleRates",),
    "models.settings": ("Settings",),
    "models.spiking": ("Ensemble", "RateModel"),
    "nwb.preparation": ("prepare",),
    "recordings.binning": ("BinnedSpikes", "bin_spikes"),
    "recordings.reading": ("read_recording",),
    "recordings.recording": ("Recording",),
    "scoring.accumulators": ("BitsPerSpike", "PsthR2", "TpCorrelation", "VelocityR2"),
    "scoring.decoding": ("velocity_r2",),
    "scoring.evaluation": ("evaluate", "report"),
    "scoring.metrics": ("bits_per_spike", "psth_r2", "tp_correlation"),
    "scoring.plots": ("plot_submission",),
    "scoring.scores": ("Report", "Score"),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'snn.nlb' has no attribute {name!r}")
    return getattr(import_module(f"snn.nlb.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

"""The Neural Latents Benchmark: its metrics and data for any model's rates, and spiking rate models.

Names load on first use, so scoring imports neither PyTorch nor scikit-learn.
"""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "accumulators": ("BitsPerSpike", "PsthR2", "TpCorrelation", "VelocityR2"),
    "baseline": ("Smoothing",),
    "bundles": ("BundleRates",),
    "data": ("Data", "Trials", "from_arrays", "read_data", "split_masks"),
    "datasets": ("DATASETS", "Group"),
    "decoding": ("velocity_r2",),
    "evaluation": ("evaluate", "report"),
    "files": ("write_h5",),
    "fitting": ("Options", "Run", "cross_validate", "fit"),
    "metrics": ("bits_per_spike", "psth_r2", "tp_correlation"),
    "models": ("Ensemble", "RateModel"),
    "plots": ("plot_submission",),
    "preparation": ("prepare",),
    "rates": ("Rates", "submission"),
    "reaching": ("generate_reaching",),
    "scores": ("Report", "Score"),
    "settings": ("Settings",),
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'snn.nlb' has no attribute {name!r}")
    return getattr(import_module(f"snn.nlb.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

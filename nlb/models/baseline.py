"""The benchmark's smoothing baseline."""

from dataclasses import dataclass

import numpy as np
from scipy.signal import convolve
from scipy.signal.windows import gaussian
from sklearn.linear_model import PoissonRegressor

from snn.errors import SnnError
from snn.nlb.data.rates import Rates
from snn.nlb.data.trials import Data
from snn.nlb.scoring.metrics import RATE_FLOOR

# The benchmark's (sigma in ms, penalty), which it tuned at 5 ms.
_TUNED = {
    "mc_maze": (50, 0.01),
    "mc_rtt": (30, 0.1),
    "area2_bump": (30, 0.01),
    "dmfc_rsg": (60, 0.001),
    "mc_maze_large": (40, 0.1),
}
UNTUNED = (60, 0.1)
"""For all other data."""
_LOG_OFFSET = 1e-4


def _smooth(spikes: np.ndarray, sigma_bins: float) -> np.ndarray:
    kernel = gaussian(max(1, int(6 * sigma_bins)), sigma_bins)
    smoothed = convolve(np.nan_to_num(spikes).astype(float), (kernel / kernel.sum())[None, :, None], "same", "fft")
    return np.maximum(smoothed, RATE_FLOOR)


@dataclass(frozen=True)
class Smoothing:
    """Held-in rates are Gaussian-smoothed counts. Each held-out neuron is a Poisson GLM on their logarithms."""

    sigma_bins: float
    weight: np.ndarray
    bias: np.ndarray

    @classmethod
    def fit(cls, data: Data, sigma_ms: float | None = None, alpha: float | None = None) -> "Smoothing":
        """Fit on the training trials. The defaults are the benchmark's for the dataset."""
        tuned_sigma, tuned_alpha = _TUNED.get(data.dataset.name, UNTUNED)
        sigma_bins = (tuned_sigma if sigma_ms is None else sigma_ms) / data.dataset.bin_ms
        if not sigma_bins > 0:
            raise SnnError(f"sigma_ms must be positive, got {sigma_ms}")
        return cls.of(*data.training_spikes(), sigma_bins, tuned_alpha if alpha is None else alpha)

    @classmethod
    def of(cls, heldin: np.ndarray, heldout: np.ndarray, sigma_bins: float, alpha: float) -> "Smoothing":
        """Fit on (trial, bin, neuron) counts, with the penalty `alpha`."""
        features = np.log(_smooth(heldin, sigma_bins) + _LOG_OFFSET)
        weight, bias = np.zeros((heldin.shape[2], heldout.shape[2])), np.full(heldout.shape[2], np.log(RATE_FLOOR))
        for neuron, counts in enumerate(np.moveaxis(heldout, 2, 0)):
            observed = ~np.isnan(counts)
            if counts[observed].any():
                glm = PoissonRegressor(alpha=alpha, max_iter=500)
                glm.fit(features[observed], counts[observed].astype(float))
                weight[:, neuron], bias[neuron] = glm.coef_, glm.intercept_
        return cls(sigma_bins, weight, bias)

    def __call__(self, heldin: np.ndarray) -> Rates:
        if heldin.shape[2] != len(self.weight):
            raise SnnError(f"the baseline was fitted on {len(self.weight)} held-in neurons, got {heldin.shape[2]}")
        smoothed = _smooth(heldin, self.sigma_bins)
        heldout = np.exp(np.log(smoothed + _LOG_OFFSET) @ self.weight + self.bias)
        return Rates(np.concatenate([smoothed, np.maximum(heldout, RATE_FLOOR)], 2))

"""The axes of the latents: principal components of the ensemble's log rates.

Each member of an ensemble has latents of its own, in an arbitrary basis. What they share is the units' log rates, which
are a linear map of each member's latents. A unit is weighted by the square root of its mean rate, as the precision of a
Poisson log rate is proportional to the rate. Otherwise nearly silent units would decide the axes.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

_ROWS_AT_ONCE = 10_000
_RATE_FLOOR = 1e-9


@dataclass(frozen=True)
class LatentAxes:
    """`latents = (log(rates) - offsets) @ projection`, and `log(rates)` is close to `offsets + latents @ loadings`."""

    offsets: np.ndarray
    projection: np.ndarray
    loadings: np.ndarray
    explained_variance: np.ndarray
    """The share of the weighted log rates' variance along each axis, in descending order."""

    @classmethod
    def fit(cls, rates: np.ndarray, count: int) -> "LatentAxes":
        """The first `count` axes of (trial, bin, unit) rates, which are NaN in bins that do not count."""
        units = rates.shape[2]
        rows, sums, totals, products = 0, np.zeros(units), np.zeros(units), np.zeros((units, units))
        for logs in _log_rates(rates):
            logs = logs[~np.isnan(logs[:, 0])]
            rows += len(logs)
            sums += logs.sum(0)
            totals += np.exp(logs).sum(0)
            products += logs.T @ logs
        offsets, weights = sums / rows, np.sqrt(totals / totals.mean())
        covariance = (products / rows - np.outer(offsets, offsets)) * np.outer(weights, weights)
        variances, vectors = np.linalg.eigh(covariance)
        variances, vectors = variances[::-1].clip(0), vectors[:, ::-1][:, :count]
        # An eigenvector's sign is arbitrary. Ours makes its largest entry positive.
        vectors = vectors * np.sign(vectors[np.abs(vectors).argmax(0), np.arange(count)])
        return cls(offsets, weights[:, None] * vectors, vectors.T / weights, variances[:count] / (variances.sum() or 1))

    def project(self, rates: np.ndarray) -> np.ndarray:
        """(trial, bin, latent) from (trial, bin, unit) rates."""
        parts = [((logs - self.offsets) @ self.projection).astype(np.float32) for logs in _log_rates(rates)]
        return np.concatenate(parts).reshape(*rates.shape[:2], -1)

    def for_units(self, order: np.ndarray) -> "LatentAxes":
        """The same axes, for the units in another order."""
        return LatentAxes(self.offsets[order], self.projection[order], self.loadings[:, order], self.explained_variance)


def _log_rates(rates: np.ndarray) -> Iterator[np.ndarray]:
    """A few bins at a time, as float64 (bin, unit)."""
    rows = rates.reshape(-1, rates.shape[2])
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield np.log(np.maximum(rows[start : start + _ROWS_AT_ONCE], _RATE_FLOOR), dtype=float)

"""Smooth rates for each training trial, pooled over trials that resemble it. Fresh spikes are drawn from them.

Networks trained on such trials err differently from those trained on recorded ones, so an ensemble has both. Each
neuron's log rate has a Gaussian-process prior over time and over trials, and a template is the posterior mode. Trials
are compared by their spikes alone: no behaviour and no condition label is used.
"""

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import minimize

# Chosen by cross-validation within MC_Maze_Small's training trials, where each lies on a broad plateau.
_COMPARE_SIGMA_MS = 60
_COMPARE_COMPONENTS = 8
_TIME_SCALE_MS = 200
_SHARED_VARIANCE = 0.5
_ITERATIONS = 20
MAX_STEPS = 2000
"""Of a trial, since the prior over time is a (step, step) matrix."""
_BLOCK_TRIALS = 1024  # The prior's factorisation is cubic in trials, so more are fitted in blocks.


def fit_templates(
    counts: np.ndarray, exposure: np.ndarray, step_ms: float, reach: float, variance: float
) -> np.ndarray:
    """Log expected counts, (trial, step, neuron), from counts and the observed share of each step.

    Args:
        reach: How far apart two trials may be and still share rates, as a share of the median distance between trials.
        variance: The prior variance of a trial's log rates around those that all trials share.
    """
    blocks = -(-len(counts) // _BLOCK_TRIALS)
    log_rates = np.empty(counts.shape, np.float32)
    steps = np.arange(counts.shape[1])
    in_time = _factor(_matern(np.abs(steps[:, None] - steps) * step_ms / _TIME_SCALE_MS))
    for block in (slice(first, None, blocks) for first in range(blocks)):
        own, seen = counts[block], exposure[block]
        mean = (own.sum((0, 1)) + 0.5) / (seen.sum((0, 1)) + 0.5)
        surprise = (own - seen * mean) / np.sqrt(mean + 0.01)
        distances = _distances(gaussian_filter1d(surprise, _COMPARE_SIGMA_MS / step_ms, axis=1))
        in_trials = _factor(_SHARED_VARIANCE + variance * _matern(distances / reach))
        log_rates[block] = _posterior_mode(own, seen, mean, in_trials, in_time)
    return log_rates


def _matern(distance: np.ndarray) -> np.ndarray:
    return (1 + np.sqrt(3) * distance) * np.exp(-np.sqrt(3) * distance)


def _factor(covariance: np.ndarray) -> np.ndarray:
    """Columns whose outer products sum to `covariance`, less its negligible directions."""
    variances, directions = np.linalg.eigh(covariance)
    kept = variances > 0.02
    return (directions[:, kept] * np.sqrt(variances[kept])).astype(np.float32)


def _distances(trials: np.ndarray) -> np.ndarray:
    """Between trials, in their leading principal components and in units of the median distance."""
    flat = (trials - trials.mean(0)).reshape(len(trials), -1)
    variances, components = np.linalg.eigh(flat @ flat.T)
    signal = np.maximum(variances - np.median(variances), 0)  # Most components hold spiking noise alone.
    points = (components * np.sqrt(signal))[:, -_COMPARE_COMPONENTS:]
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    return distances / (np.median(distances) or 1)


def _posterior_mode(
    counts: np.ndarray, exposure: np.ndarray, mean: np.ndarray, in_trials: np.ndarray, in_time: np.ndarray
) -> np.ndarray:
    """Maximises the Poisson likelihood under standard normal weights on the products of both factors' columns."""
    # Scaled by the curvature at the mean rate, the problem is nearly round and a few iterations solve it.
    scale = (1 + np.square(in_trials).sum(0)[:, None, None] * np.square(in_time).sum(0)[:, None] * mean) ** -0.5

    def weights(point: np.ndarray) -> np.ndarray:
        return point.reshape(scale.shape).astype(np.float32) * scale

    def log_rates(w: np.ndarray) -> np.ndarray:
        return np.log(mean) + in_time @ np.tensordot(in_trials, w, 1)

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        w = weights(point)
        logs = log_rates(w)
        expected = exposure * np.exp(np.minimum(logs, 20))
        gradient = np.tensordot(in_trials.T, in_time.T @ (expected - counts), 1) + w
        loss = (expected - counts * logs).sum(dtype=float) + np.square(w).sum(dtype=float) / 2
        return loss, (gradient * scale).ravel().astype(float)

    options = {"maxiter": _ITERATIONS, "maxcor": 5}
    found = minimize(loss_and_gradient, np.zeros(scale.size), jac=True, method="L-BFGS-B", options=options)
    return log_rates(weights(found.x))

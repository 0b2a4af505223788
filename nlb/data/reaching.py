"""A generated reaching task whose true rates are known."""

from dataclasses import replace

import numpy as np

from snn.nlb.data.files import ragged
from snn.nlb.data.rates import Rates
from snn.nlb.data.trials import Data, from_arrays, split_masks

_BIN_MS, _BINS, _FORWARD_BINS, _TARGETS = 20, 35, 10, 8


def generate_reaching(trials: int = 160, neurons: int = 64, seed: int = 0) -> tuple[Data, Rates]:
    """Centre-out reaches at 20 ms, with the true rates of the evaluation trials.

    Each neuron's log rate is linear in seven latents: the plan, the velocity and the position, each in two dimensions,
    and the speed. Reaches differ in target, onset and vigour. The target has behaviour, PSTHs and forward spikes.
    """
    rng = np.random.default_rng(seed)
    target = np.arange(trials) % _TARGETS
    angle = 2 * np.pi * target / _TARGETS
    direction = np.stack([np.cos(angle), np.sin(angle)], 1)[:, None]
    seconds = (np.arange(_BINS + _FORWARD_BINS) * _BIN_MS / 1000)[None, :, None]
    progress = 1 / (1 + np.exp(-(seconds - rng.normal(0.38, 0.03, (trials, 1, 1))) / 0.055))
    speed = 4 * progress * (1 - progress) * rng.normal(1, 0.12, (trials, 1, 1))
    velocity = speed * direction
    latents = np.concatenate([(1 - progress) * direction, 1.5 * velocity, progress * direction, speed], 2)
    resting_hz = rng.lognormal(np.log(8), 0.5, neurons)
    rates = resting_hz * _BIN_MS / 1000 * np.exp(latents @ rng.normal(0, 0.45, (latents.shape[2], neurons)))

    data = from_arrays(rng.poisson(rates).astype(np.float32), _BIN_MS, velocity, forward_bins=_FORWARD_BINS, seed=seed)
    evaluated, heldout = split_masks(trials, neurons, seed=seed)
    rates = rates[..., np.argsort(heldout, kind="stable")]
    psths = {
        "psth": np.stack([rates[target == each, :_BINS].mean(0) for each in np.unique(target)]),
        "eval_cond_idx": ragged(np.flatnonzero(target[evaluated] == each) for each in np.unique(target)),
    }
    truth = Rates(rates[evaluated, :_BINS], rates[evaluated, _BINS:], latents[evaluated, :_BINS])
    return replace(data, official_target={**data.target[str(data.dataset)], **psths}), truth

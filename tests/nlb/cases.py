"""Generated targets and submissions in the official layouts."""

import numpy as np

from snn.nlb.data.files import ragged

KEYS = ("heldin", "heldout")


def case(dataset="mc_maze", seed=0, train=23, trials=24, bins=20, heldin=7, heldout=4, forward=5, awkward=True):
    """One group's (target, submission). `awkward` adds NaN padding, silent neurons, zero rates and empty conditions."""
    rng = np.random.default_rng(seed)
    neurons, conditions = heldin + heldout, 4
    shapes = rng.normal(size=(conditions, bins + forward, 3)).cumsum(1) * 0.2
    condition = rng.integers(conditions - awkward, size=train + trials)
    latents = shapes[condition] + rng.normal(0, 0.2, (train + trials, bins + forward, 3))
    true = 0.3 * np.exp(latents @ rng.normal(0, 0.4, (3, neurons)))
    spikes = rng.poisson(true).astype(np.float32)
    rates = (true * rng.lognormal(0, 0.2, true.shape)).astype(np.float32)
    behavior = (50 + 100 * latents[:, :bins, :2] + rng.normal(0, 30, (train + trials, bins, 2))).astype(np.float32)
    psth = np.stack([true[condition == c % (conditions - awkward), :bins].mean(0) for c in range(conditions)])
    if awkward:
        spikes[..., -1] = psth[..., -1] = spikes[..., 0] = rates[:, ::3, -1] = 0
        spikes[train + 1, -2:] = spikes[train + 2, bins - 3 : bins] = np.nan
        behavior[::5, -4:] = psth[1, -5:] = np.nan
    sets = dict(zip(KEYS, (slice(heldin), slice(heldin, None)), strict=True))
    target = {
        "eval_spikes_heldout": spikes[train:, :bins, heldin:].copy(),
        "train_behavior": behavior[:train],
        "eval_behavior": behavior[train:],
        **{f"eval_spikes_{k}_forward": spikes[train:, bins:, s].copy() for k, s in sets.items()},
    }
    submission = {}
    for k, s in sets.items():
        submission[f"train_rates_{k}"] = rates[:train, :bins, s].copy()
        submission[f"eval_rates_{k}"] = rates[train:, :bins, s].copy()
        submission[f"eval_rates_{k}_forward"] = rates[train:, bins:, s].copy()
    if dataset != "mc_rtt":
        target["psth"] = psth.astype(np.float32)
        target["eval_cond_idx"] = ragged(np.flatnonzero(condition[train:] == c) for c in range(conditions))
    if dataset == "area2_bump":
        passive = rng.random(train + trials) < 0.4
        masks = np.stack([~passive, passive], 1)
        target |= {"train_decode_mask": masks[:train], "eval_decode_mask": masks[train:]}
    if dataset == "dmfc_rsg":
        order = np.arange(trials)
        columns = [order % 2, order // 2 % 2 * 180, np.ones(trials), rng.choice([480, 800], trials)]
        timing = np.stack([*columns, rng.uniform(400, 1200, trials)], 1).astype(np.float32)
        timing[5] = np.nan
        jitter = rng.integers(-2, 4, trials)
        target["psth"][:, :3] = target["psth"][:, -2:] = np.nan
        for trial in order:
            padded = np.r_[: rng.integers(8), bins - max(jitter[trial], 0) : bins]
            target["eval_spikes_heldout"][trial, padded] = np.nan
        target |= {"train_behavior": timing[:3], "eval_behavior": timing, "eval_jitter": jitter}
    return target, submission


def flat(result):
    """An official result as {(split, metric): value}, in order."""
    return {(split, k): v for entry in result for split, scores in entry.items() for k, v in scores.items()}
